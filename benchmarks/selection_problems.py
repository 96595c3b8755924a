"""Selection problems beyond the six in `kernels_jax.datasets`."""

import numpy as np

import kernels_jax as kj


def draw_uniform(rng, n, d):
    return rng.uniform(-2, 2, (n, d))


def draw_normal(rng, n, d):
    return rng.normal(size=(n, d))


def draw_blocks(rng, n, d):
    """Blocks of ten columns, with correlation 0.6 inside each."""
    return 0.6**0.5 * draw_normal(rng, n, d // 10).repeat(10, 1) + 0.4**0.5 * draw_normal(rng, n, d)


def draw_chain(rng, n, d):
    """Correlation 0.8 between neighbours."""
    lag = np.abs(np.arange(d)[:, None] - np.arange(d))
    return draw_normal(rng, n, d) @ np.linalg.cholesky(0.8**lag).T


def draw_skewed(rng, n, d):
    return rng.lognormal(size=(n, d))


def draw_heavy_tailed(rng, n, d):
    return rng.standard_t(3, (n, d))


def draw_binary(rng, n, d):
    return rng.integers(0, 2, (n, d)).astype(float)


def evaluate_ishigami(x):
    a, b, c = x * np.pi / 2
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


# Rows, columns, relevant columns, inputs, function, and signal-to-noise ratio.
PROBLEMS = {
    "blocks": (150, 500, 4, draw_blocks, lambda x: x[0] + 1.5 * np.sin(2 * x[1]) + x[2] * x[3], 15),
    "chain": (200, 30, 3, draw_chain, lambda x: np.abs(x[0]) + np.tanh(2 * x[1]) * x[2], 8),
    "ishigami": (200, 25, 3, draw_uniform, evaluate_ishigami, 15),
    "wiggly": (150, 40, 4, draw_uniform, lambda x: np.sin(3 * x).sum(0), 10),
    "steps": (
        200,
        40,
        3,
        draw_uniform,
        lambda x: (x[0] > 0) * (1.0 + (x[1] > 0.5)) + (x[2] > -1),
        10,
    ),
    "linear": (120, 60, 10, draw_normal, lambda x: np.linspace(0.6, 1.5, 10) @ x, 15),
    "all matter": (200, 12, 12, draw_uniform, lambda x: (x + 0.4 * x**2).sum(0), 15),
    "parity": (200, 20, 3, draw_binary, lambda x: x.sum(0) % 2, 10),
    "skewed": (200, 30, 3, draw_skewed, lambda x: np.log(x[0]) + np.sqrt(x[1] * x[2]), 10),
    "heavy inputs": (
        200,
        30,
        3,
        draw_heavy_tailed,
        lambda x: x[0] / 2 + np.tanh(x[1]) + np.cos(x[2]),
        10,
    ),
    "maximum": (200, 40, 4, draw_normal, lambda x: x.max(0), 10),
    "checkers": (300, 20, 2, draw_uniform, lambda x: np.sin(2.5 * x[0]) * np.sin(2.5 * x[1]), 10),
    "noisy": (400, 50, 3, draw_normal, lambda x: x[0] + x[1] ** 2 / 1.5 + np.sin(2 * x[2]), 1),
    "ratio": (150, 30, 3, draw_uniform, lambda x: x[0] / (0.5 + (x[1] + x[2]) ** 2), 15),
    "heavy noise": (200, 30, 3, draw_uniform, lambda x: x[0] * x[1] + x[2] ** 2, 12),
    "binary y": (400, 30, 3, draw_normal, lambda x: 1.0 * (x[0] * x[1] + x[2] > 0), np.inf),
    "noise": (100, 40, 0, draw_uniform, None, 0),
}


def make_problem(name, seed):
    n, d, count, inputs, function, snr = PROBLEMS[name]
    rng = np.random.default_rng(seed)
    X, relevant = inputs(rng, n, d), rng.permutation(d)[:count]
    y = rng.standard_t(2, n) if name == "heavy noise" else rng.normal(size=n)
    if count:
        signal = function(X[:, relevant].T)
        y = signal + y * signal.std() / np.sqrt(snr)
    return X, y, np.sort(relevant)


def draw_autoregressive(correlation):
    def draw(rng, n, d):
        X = draw_normal(rng, n, d)
        for a in range(1, d):
            X[:, a] = correlation * X[:, a - 1] + (1 - correlation**2) ** 0.5 * X[:, a]
        return X

    return draw


def draw_equicorrelated(rng, n, d):
    """Correlation 0.5 between all columns."""
    return (draw_normal(rng, n, 1) + draw_normal(rng, n, d)) / 2**0.5


def draw_genotypes(rng, n, d):
    return rng.binomial(2, rng.uniform(0.1, 0.5, d), (n, d)).astype(float)


def draw_real(name):
    """Rows of one of scikit-learn's data sets, and its columns of largest variance."""

    def draw(rng, n, d):
        from sklearn import datasets

        X = getattr(datasets, f"load_{name}")().data
        X = rng.permutation(X)[:n, np.argsort(-X.std(0))[:d]]
        return (X - X.mean(0)) / X.std(0)

    return draw


def add_linear(x):
    """Equal effects with alternating signs."""
    return (-1.0) ** np.arange(len(x)) @ x


def add_smooth(x):
    """Effects of equal variance, monotone and not."""
    functions = [
        lambda t: np.sin(2 * t),
        np.square,
        np.tanh,
        lambda t: np.abs(t - 0.5),
        lambda t: t > 0.4,
        lambda t: np.exp(-2 * t**2),
        lambda t: np.cos(2.6 * t + 1),
    ]
    effects = [functions[a % len(functions)](t) for a, t in enumerate(x)]
    return sum(effect / effect.std() for effect in effects)


def add_noise(r2, draw=lambda rng, f, X: rng.normal(size=len(f))):
    """A target that is the standardised signal f plus noise, with this R²."""

    def observe(rng, f, X):
        noise = draw(rng, f, X)
        return r2**0.5 * f + (1 - r2) ** 0.5 * noise / noise.std()

    return observe


def draw_classes(slope, intercept=0):
    return lambda rng, f, X: 1.0 * (slope * f + intercept > rng.logistic(size=len(f)))


def draw_counts(slope, intercept, shape=1e9):
    """Negative binomial counts, which are Poisson at the default shape."""
    return lambda rng, f, X: rng.poisson(
        np.exp(slope * f + intercept) * rng.gamma(shape, 1 / shape, len(f))
    )


def draw_three_classes(rng, f, X):
    utilities = np.column_stack([1.5 * f, 1.5 * X[:, 0], 0 * f])
    return (utilities + rng.gumbel(size=utilities.shape)).argmax(1)


def draw_lognormal_target(rng, f, X):
    return np.exp(1.2 * add_noise(0.4)(rng, f, X))


def draw_heteroscedastic_noise(rng, f, X):
    return rng.normal(size=len(f)) * np.exp(0.8 * X[:, 0])


def draw_heavy_noise(rng, f, X):
    return rng.standard_t(2.5, len(f))


def draw_contaminated_target(rng, f, X):
    """A tenth of the rows have eight times the noise."""
    return f + rng.normal(0, np.where(rng.random(len(f)) < 0.1, 6.4, 0.8))


def draw_two_outputs(rng, f, X):
    noise = rng.normal(size=(len(f), 2)) @ [[1, 0.8], [0, 0.6]]
    return np.column_stack([0.6 * f, 0.3 * X[:, 0]]) + noise


# Rows, columns, relevant columns, inputs, function, and the target given the standardised signal
# and the columns, of which the relevant come first.
WEAK_PROBLEMS = {
    "sparse, R² 0.2": (300, 50, 3, draw_normal, add_linear, add_noise(0.2)),
    "10 linear, R² 0.3": (500, 100, 10, draw_normal, add_linear, add_noise(0.3)),
    "25 of 50": (400, 50, 25, draw_normal, add_linear, add_noise(0.5)),
    "30 of 200": (500, 200, 30, draw_normal, add_linear, add_noise(0.6)),
    "d = 20n": (100, 2000, 8, draw_normal, add_linear, add_noise(0.9)),
    "d = 10n": (100, 1000, 14, draw_normal, add_linear, add_noise(0.93)),
    "d = 5n, smooth": (200, 1000, 4, draw_normal, add_smooth, add_noise(0.6)),
    "decaying effects": (
        *(400, 60, 12, draw_normal),
        lambda x: 1 / np.arange(1, 13) ** 0.7 @ x,
        add_noise(0.6),
    ),
    "7 smooth, R² 0.3": (400, 50, 7, draw_normal, add_smooth, add_noise(0.3)),
    "14 smooth": (500, 60, 14, draw_uniform, add_smooth, add_noise(0.5)),
    "pure pair": (400, 50, 2, draw_normal, lambda x: x[0] * x[1], add_noise(0.2)),
    "pure triple": (400, 30, 3, draw_uniform, lambda x: x.prod(0), add_noise(0.3)),
    "pure quadruple": (400, 12, 4, draw_uniform, lambda x: x.prod(0), add_noise(0.6)),
    "mains and pairs": (
        *(400, 50, 6, draw_normal),
        lambda x: x[0] + x[1] + x[0] * x[2] + x[3] * x[4] + np.abs(x[5]) * 1.5,
        add_noise(0.4),
    ),
    "weak friedman": (
        *(300, 50, 5, lambda rng, n, d: rng.random((n, d))),
        lambda x: 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4],
        add_noise(0.5),
    ),
    "tree": (
        *(500, 40, 4, draw_uniform),
        lambda x: np.where(x[0] > 0.3, 2.0 * (x[1] > -0.5), 1.5 * (x[2] > 0) * (x[3] < 1)),
        add_noise(0.4),
    ),
    "norm of 5": (400, 40, 5, draw_normal, lambda x: np.exp(-(x**2).sum(0) / 4), add_noise(0.4)),
    "chain 0.8": (400, 60, 6, draw_autoregressive(0.8), add_linear, add_noise(0.4)),
    "chain 0.9, smooth": (400, 40, 4, draw_autoregressive(0.9), add_smooth, add_noise(0.5)),
    "equicorrelated": (300, 100, 8, draw_equicorrelated, add_linear, add_noise(0.5)),
    "genotypes": (600, 300, 8, draw_genotypes, add_linear, add_noise(0.3)),
    "lognormal inputs": (400, 40, 5, draw_skewed, lambda x: add_linear(np.sqrt(x)), add_noise(0.3)),
    "cancer inputs": (569, 30, 4, draw_real("breast_cancer"), add_linear, add_noise(0.5)),
    "digits inputs": (600, 44, 8, draw_real("digits"), add_smooth, add_noise(0.4)),
    "lognormal y": (300, 50, 5, draw_normal, add_linear, draw_lognormal_target),
    "t noise": (300, 50, 5, draw_normal, add_smooth, add_noise(0.25, draw_heavy_noise)),
    "outliers": (200, 50, 8, draw_normal, add_linear, draw_contaminated_target),
    "heteroscedastic": (
        *(400, 40, 5, draw_autoregressive(0.5), add_linear),
        add_noise(0.2, draw_heteroscedastic_noise),
    ),
    "poisson": (400, 50, 6, draw_normal, add_smooth, draw_counts(0.6, 0)),
    "negative binomial": (400, 50, 5, draw_normal, add_linear, draw_counts(0.7, 1, shape=1)),
    "binary": (500, 50, 6, draw_normal, add_smooth, draw_classes(1.8)),
    "rare class": (800, 50, 4, draw_normal, add_linear, draw_classes(1.5, -3.7)),
    "three classes": (400, 40, 5, draw_normal, add_linear, draw_three_classes),
    "two outputs": (300, 50, 6, draw_normal, add_linear, draw_two_outputs),
    "rare class, pair": (800, 30, 2, draw_uniform, lambda x: x[0] * x[1], draw_classes(1.5, -3.7)),
    "null": (200, 100, 0, draw_normal, None, add_noise(0)),
    "null, skewed": (300, 50, 0, draw_skewed, None, draw_lognormal_target),
    "null, rare class": (400, 50, 0, draw_normal, None, draw_classes(0, -3.2)),
    "null, counts": (300, 50, 0, draw_normal, None, draw_counts(0, 1, shape=0.5)),
    "null, heteroscedastic": (300, 5, 0, draw_normal, None, draw_heteroscedastic_noise),
}

FAMILIES = {"three classes": "multinomial"}
"""The problems whose family cannot be inferred from the values of y."""


def make_weak_problem(name, seed):
    n, d, count, inputs, function, observe = WEAK_PROBLEMS[name]
    rng = np.random.default_rng([seed, *name.encode()])
    X, order = inputs(rng, n, d), rng.permutation(d)
    signal = np.zeros(n)
    if count:
        signal = function(X[:, order[:count]].T)
        signal = (signal - signal.mean()) / signal.std()
    return X, observe(rng, signal, X[:, order]), np.sort(order[:count])


def make_any_problem(name, seed):
    if name in WEAK_PROBLEMS:
        return make_weak_problem(name, seed)
    return (make_problem if name in PROBLEMS else kj.datasets.make_problem)(name, seed=seed)
