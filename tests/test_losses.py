"""General losses, against CVXPY, finite differences, float64 and scikit-learn."""

import functools
import itertools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernels_jax as kj

from .loss_reference import (
    CENTER_COUNT,
    DELTA,
    KERNEL,
    LENGTHSCALE,
    LEVEL,
    LOSSES,
    NU,
    PENALTIES,
    create_problem,
    evaluate_objective,
    fit_penalty,
    solve_with_cvxpy,
)
from .reference import assert_close, compute_gaussian

LAM = 1e-3
ALL_PAIRS = list(itertools.product(LOSSES, PENALTIES))
COVERING_PAIRS = [
    ("huber", "ridge"),
    ("quantile", "ridge"),
    ("softmax", "ridge_centers"),
    ("poisson", "l2"),
    ("logistic", "l1"),
    ("softmax", "derivative"),
]


def mark_slow(pairs, fast_pairs=()):
    return [pytest.param(*p, marks=() if p in fast_pairs else pytest.mark.slow) for p in pairs]


def assert_optimal(name, penalty, seed, lam, **options):
    X, y, weights = create_problem(name, seed=seed)
    f = fit_penalty(penalty, X, y, lam, loss=LOSSES[name], weights=weights, **options)
    expected = solve_with_cvxpy(name, penalty, X, y, weights, lam)
    actual = evaluate_objective(name, penalty, f, X, y, weights, lam)
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("name", "penalty"), mark_slow(ALL_PAIRS, COVERING_PAIRS))
def test_objective_matches_cvxpy(name, penalty):
    for seed, lam in enumerate([1e-1, LAM]):
        assert_optimal(name, penalty, seed, lam)


@given(st.sampled_from(["huber", "quantile"]), st.integers(0, 2**16), st.floats(-5, 0))
def test_random_ridge_problems_match_cvxpy(name, seed, log_lam):
    assert_optimal(name, "ridge", seed, 10**log_lam)


@pytest.mark.parametrize(("name", "penalty"), mark_slow(COVERING_PAIRS, [("quantile", "ridge")]))
@pytest.mark.slow
def test_matrix_free_objective_matches_cvxpy(name, penalty):
    assert_optimal(name, penalty, 0, LAM, solver="cg", memory=2**13)


def create_functional(name, penalty, dtype):
    """A number that depends on every differentiable argument of a fit, and those arguments."""
    X, y, weights = create_problem(name, dtype=dtype)
    Z, values = X[:7] + 0.1, [LENGTHSCALE, LAM, DELTA if name == "huber" else LEVEL, 0, 0, 0]
    waves = np.cos(np.arange(len(y)), dtype=dtype)
    has_real_targets = name in ("huber", "quantile", "poisson")

    def compute(p, **options):
        losses = {"huber": kj.losses.Huber, "quantile": kj.losses.Quantile}
        loss = losses[name](p[2]) if name in losses else LOSSES[name]
        targets = y * (1 + p[3] * waves) if has_real_targets else y
        options |= {"loss": loss, "weights": weights * (1 + p[4] * waves)}
        f = fit_penalty(
            penalty, X + p[5] * waves[:, None], targets, p[1], kj.Gaussian(p[0]), **options
        )
        return jnp.sin(f(Z)).sum()

    return compute, np.array(values, dtype), np.array([1, LAM, 1, 1, 1, 1])


GRADIENT_PAIRS = [
    *COVERING_PAIRS,
    ("softmax", "ridge"),
    ("quantile", "l2_centers"),
    ("huber", "l1.5"),
    ("quantile", "l1"),
    ("poisson", "prox"),
    ("quantile", "derivative"),
]


@pytest.mark.parametrize(("name", "penalty"), mark_slow(GRADIENT_PAIRS, [("huber", "ridge")]))
@pytest.mark.slow
def test_gradient_matches_finite_differences(name, penalty):
    compute, p, units = create_functional(name, penalty, np.float64)
    steps = 1e-4 * np.diag(units)
    # Differences amplify the solver's error, so these fits run until they stagnate.
    exact = lambda p: compute(p, tol=1e-16, throw=False)
    expected = np.array([exact(p + step) - exact(p - step) for step in steps]) / 2e-4
    assert_close(units * jax.jit(jax.grad(compute))(p), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "penalty"), [("quantile", "ridge"), ("softmax", "ridge_centers")])
def test_float32_gradient_matches_float64(name, penalty):
    compute, p, units = create_functional(name, penalty, np.float64)
    expected = units * np.asarray(jax.jit(jax.grad(compute))(p))
    with jax.enable_x64(False):
        compute, p, _ = create_functional(name, penalty, np.float32)
        assert_close(units * np.asarray(jax.jit(jax.grad(compute))(p)), expected, 0.05)


@pytest.mark.slow
def test_second_derivative_matches_finite_differences():
    X, y, _ = create_problem("logistic")
    fit = lambda s: kj.fit_ridge(kj.Gaussian(s), X, y, LAM, loss=LOSSES["logistic"])(X[0])
    expected = (fit(1.51) - 2 * fit(1.5) + fit(1.49)) / 1e-4
    assert float(jax.jit(jax.hessian(fit))(1.5)) == pytest.approx(float(expected), 1e-3)


INVERSE_LINKS = {"logistic": jax.nn.sigmoid, "softmax": jax.nn.softmax, "poisson": np.exp}


@pytest.mark.parametrize(
    ("name", "penalty"),
    mark_slow(
        [*COVERING_PAIRS[:-1], ("logistic", "ridge_centers")], [("logistic", "ridge_centers")]
    ),
)
@pytest.mark.slow
def test_float32_is_within_one_percent_of_float64(name, penalty):
    link = INVERSE_LINKS.get(name, np.asarray)
    X, y, _ = create_problem(name, 200, dtype=np.float32)
    spread = np.std(np.eye(3)[y.astype(int)] if name == "softmax" else y)
    for lam in (1e-2, 1e-4):
        options = {"loss": LOSSES[name]}
        if penalty.endswith("centers"):
            options["centers"] = X[:30]
        exact = fit_penalty(penalty, np.float64(X), np.float64(y), lam, **options)(X)
        with jax.enable_x64(False), jax.numpy_dtype_promotion("strict"):
            actual = fit_penalty(penalty, X, y, lam, **options)(X)
        assert actual.dtype == np.float32
        assert np.sqrt(np.mean((link(actual) - link(exact)) ** 2)) < 0.01 * spread


def test_softmax_matches_scikit_learn():
    linear_model = pytest.importorskip("sklearn.linear_model")
    X, y, weights = create_problem("softmax")
    f = kj.fit_ridge(kj.Linear(), X, y.astype(int), LAM, loss=kj.losses.Softmax(), weights=weights)
    options = {"alpha": 2 * LAM * weights.sum(), "fit_intercept": False, "tol": 1e-12}
    model = linear_model.LogisticRegression(solver="newton-cg", **options).fit(X, y, weights)
    assert_close(jax.nn.softmax(f(X)), model.predict_proba(X), 1e-6)


@pytest.mark.parametrize("name", ["huber", "quantile"])
@pytest.mark.parametrize("scale", [0, 1e-8, 1e8])
def test_scaled_targets_give_the_scaled_fit(name, scale):
    X, y, weights = create_problem(name)
    expected = kj.fit_ridge(KERNEL, X, y, LAM, loss=LOSSES[name], weights=weights)(X)
    loss = kj.losses.Huber(DELTA * (scale or 1)) if name == "huber" else LOSSES[name]
    lam = LAM if name == "huber" else LAM / (scale or 1)
    actual = kj.fit_ridge(KERNEL, X, scale * y, lam, loss=loss, weights=weights)(X)
    assert_close(actual, scale * expected, 1e-6)


@pytest.mark.parametrize("name", ["huber", "quantile"])
@pytest.mark.slow
def test_size_of_an_outlier_does_not_matter(name, float32):
    X, y, _ = create_problem(name, dtype=np.float32)
    fit = lambda outlier: kj.fit_ridge(
        KERNEL, X, np.append(y[:-1], float32(outlier)), LAM, loss=LOSSES[name]
    )(X)
    assert_close(fit(1e8), fit(100), 1e-3)


@pytest.mark.slow
def test_derivative_penalty_path_takes_a_column_of_targets():
    X, y, _ = create_problem("logistic")
    options = {"nu": NU, "loss": LOSSES["logistic"]}
    fits = kj.path(kj.fit_derivative_penalty, KERNEL, X, y[:, None], tau=[0.1, 0.01], **options)
    expected = kj.fit_derivative_penalty(KERNEL, X, y, 0.01, **options)
    assert_close(fits[1](X)[:, 0], expected(X), 1e-4)


def test_each_output_is_a_separate_fit():
    X, y, weights = create_problem("huber")
    fit = lambda y, lam: kj.fit_ridge(KERNEL, X, y, lam, loss=LOSSES["huber"], weights=weights)(X)
    expected = np.stack([fit(y, 1e-2), fit(y**2, 1e-4)], 1)
    assert_close(fit(np.stack([y, y**2], 1), [1e-2, 1e-4]), expected, 1e-9)


def test_padding_may_hold_invalid_targets():
    X, y, weights = create_problem("softmax")
    options = {"weights": weights, "centers": X[:CENTER_COUNT]}
    expected = kj.fit_ridge(KERNEL, X, y, LAM, loss=LOSSES["softmax"], **options)(X)
    for padding in (-1, 7, np.nan):
        padded = np.where(weights > 0, y, padding)
        f = kj.fit_ridge(KERNEL, X, padded, LAM, loss=kj.losses.Softmax(), **options)
        assert_close(f(X), expected, 1e-9)


class AbsoluteError(kj.losses.Loss):
    scale: float

    def evaluate(self, prediction, target):
        return self.scale * jnp.abs(target - prediction)

    def prox(self, v, target, step):
        return jnp.clip(target, v - step * self.scale, v + step * self.scale)


@pytest.mark.slow
def test_custom_losses_match_built_in_ones(dtype):
    X, y, _ = create_problem("poisson", dtype=dtype)
    pairs = [(lambda f, y: jnp.exp(f) - y * f, kj.losses.Poisson())]
    for custom, built_in in pairs + [(AbsoluteError(0.5), kj.losses.Quantile())] * (
        dtype is np.float64
    ):
        actual, expected = (
            kj.fit_ridge(KERNEL, X, y, LAM, loss=loss) for loss in (custom, built_in)
        )
        assert_close(actual(X), expected(X), 1e-3)


@pytest.mark.slow
def test_function_loss_in_float32_with_a_nonsmooth_penalty(float32):
    X, y, _ = create_problem("huber", dtype=np.float32)

    def fit(scale, lam):
        loss = lambda f, y: scale * (f - y) ** 2
        return kj.fit_coefficient(KERNEL, X, y, lam, q=1, loss=loss)(X).sum()

    value, (by_scale, by_lam) = jax.jit(jax.value_and_grad(fit, (0, 1)))(2.0, 2e-2)
    assert float(value) == pytest.approx(
        float(kj.fit_coefficient(KERNEL, X, y, 1e-2, q=1)(X).sum()), 1e-2
    )
    assert float(2.0 * by_scale) == pytest.approx(float(-2e-2 * by_lam), 1e-2)


def test_squared_error_is_the_default():
    X, y, _ = create_problem("huber")
    f = kj.fit_ridge(KERNEL, X, y, LAM, loss=kj.losses.SquaredError())
    K = compute_gaussian(X, X, LENGTHSCALE)
    assert f.info.steps == 0
    assert_close(f.coef, np.linalg.solve(K + len(y) * LAM * np.eye(len(y)), y), 1e-9)


@pytest.mark.slow
def test_vmap_and_mesh_give_the_same_fits(float32):
    name, penalty = "quantile", "ridge"
    X, y, weights = create_problem(name, dtype=np.float32)
    fit = lambda w, **options: fit_penalty(
        penalty, X, y, 1e-2, loss=LOSSES[name], weights=w, **options
    )
    stack = np.stack([weights, weights[::-1]])
    expected = np.stack([fit(w)(X) for w in stack])
    assert_close(jax.jit(jax.vmap(fit))(stack)(X), expected, 1e-2)
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    assert_close(fit(weights, mesh=mesh, solver="cg")(X), expected[0], 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_fits_lower_for_accelerators(platform, float32):
    for name, penalty in [("softmax", "ridge_centers"), ("quantile", "ridge")]:
        X, y, _ = create_problem(name, dtype=np.float32)
        fit = jax.jit(functools.partial(fit_penalty, penalty, loss=LOSSES[name], throw=False))
        text = fit.trace(X, y, LAM).lower(lowering_platforms=(platform,)).as_text()
        assert ("f64" in text) == (platform == "cuda")


def test_nonsmooth_function_points_to_prox():
    X, y, _ = create_problem("huber")
    with pytest.raises(kj.ConvergenceError, match="defines prox"):
        kj.fit_ridge(KERNEL, X, y, LAM, loss=lambda f, y: jnp.abs(f - y))


def test_fit_is_saved_and_warm_starts(tmp_path):
    X, y, weights = create_problem("softmax")
    fit = lambda **o: fit_penalty(
        "ridge_centers", X, y, LAM, loss=LOSSES["softmax"], weights=weights, **o
    )
    f = fit()
    kj.save(tmp_path / "fit.kj", f)
    for copy in (kj.load(tmp_path / "fit.kj"), pickle.loads(pickle.dumps(f))):
        assert_close(copy(X), f(X), 1e-14)
    assert fit(init=f).info.steps < f.info.steps / 2


def test_step_limit():
    X, y, weights = create_problem("huber")
    fit = lambda **o: kj.fit_ridge(KERNEL, X, y, LAM, loss=LOSSES["huber"], weights=weights, **o)
    with pytest.raises(kj.ConvergenceError, match="MAX_STEPS"):
        fit(max_steps=1)
    assert fit(max_steps=2, tol=0).info.steps == 2


@pytest.mark.slow
def test_validation_scores_with_the_loss_although_a_fold_lacks_a_class():
    X, y, _ = create_problem("logistic")
    y[-1], train, test, lams = 2, np.arange(30), np.arange(30, 40), [1e-1, LAM]
    options = {"loss": kj.losses.Softmax(), "lam": lams, "cv": [(train, test)]}
    fits = [kj.fit_ridge(KERNEL, X[train], y[train], lam, loss=LOSSES["softmax"]) for lam in lams]
    expected = [
        -np.log(jax.nn.softmax(f(X[test])))[range(10), y[test].astype(int)].mean() for f in fits
    ]
    assert_close(kj.validation_loss(kj.fit_ridge, KERNEL, X, y, **options), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["huber", "quantile", "logistic", "poisson"])
def test_default_path_contains_the_best_regulariser(name, float32):
    X, y, _ = create_problem(name, 400, dtype=np.float32)
    y = y * {"quantile": 1e3, "poisson": 100}.get(name, 1)
    fits = kj.path(kj.fit_ridge, KERNEL, X[:200], y[:200], loss=LOSSES[name])
    losses = [LOSSES[name].evaluate(values, y[200:]).mean() for values in fits(X[200:])]
    assert 2 < np.argmin(losses) < len(losses) - 1


@pytest.mark.slow
def test_tune_reduces_a_negative_loss():
    X, y, _ = create_problem("poisson", 100)
    options = {"loss": kj.losses.Poisson(), "cv": 3}
    tuned = kj.tune(kj.fit_ridge, kj.Gaussian(0.2), X, y, steps=25, progress=False, **options)
    lam = tuned.model.regularisers["lam"]
    actual = kj.validation_loss(kj.fit_ridge, tuned.model.kernel, X, y, lam=lam, **options)
    assert tuned.history.min() == pytest.approx(float(actual), 1e-6)
    assert actual < min(0, tuned.history[0] - 0.5)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (kj.losses.Logistic(), [1, -1, 0], "labels 0 and 1.*row 1 holds -1"),
        (kj.losses.Poisson(), [1, 0, -2], "at least zero, but row 2 holds -2"),
        (kj.losses.Softmax(), [0, 1.5, 1], "integer labels.*row 1 holds 1.5"),
        (kj.losses.Softmax(2), [0, 1, 2], "class_count.*row 2 holds 2"),
        (kj.losses.Softmax(), np.eye(3), "argmax"),
        (kj.losses.Huber, [0, 1, 2], "must be an instance"),
        ("huber", [0, 1, 2], "must be an instance"),
        (lambda f, y: jnp.stack([f, y]), [0, 1, 2], "one number"),
        (eqx.tree_at(lambda h: h.delta, kj.losses.Huber(), -1.0), [0, 1, 2], "delta must be"),
    ],
)
def test_invalid_loss_or_targets(loss, y, message):
    for function in (kj.fit_ridge, lambda *a, **o: kj.validation_loss(kj.fit_ridge, *a, **o)):
        with pytest.raises((ValueError, TypeError), match=message):
            function(KERNEL, [0.0, 1.0, 2.0], y, lam=LAM, loss=loss)


def test_invalid_options():
    X, y, _ = create_problem("logistic")
    loss = LOSSES["huber"]
    for call, message in [
        (lambda: kj.losses.Huber(0), "delta must be finite and greater than zero"),
        (lambda: kj.losses.Quantile(90), "level must be strictly between 0 and 1, but is 90"),
        (lambda: kj.losses.Softmax(1), "class_count"),
        (lambda: kj.fit_ridge(KERNEL, X, y, LAM, loss=loss, gradients=X), "squared error only"),
        (lambda: fit_penalty("derivative", X, y, LAM, loss=loss, centers=5), "Omit centers"),
        (
            lambda: kj.validation_loss(kj.fit_ridge, KERNEL, X, y, lam=1, loss=loss, cv="loo"),
            "folds",
        ),
        (
            lambda: jax.jit(lambda y: kj.fit_ridge(KERNEL, X, y, 1, loss=kj.losses.Softmax()))(y),
            "class_count",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
