"""Seeded generators of test problems."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ._checks import arrays

__all__ = ["PROBLEMS", "SelectionProblem", "make_dependent", "make_problem"]

_WITHIN_BLOCK_DEVIATION = 0.02
"""The standard deviation of the points of one block of `make_dependent`."""

_EXTRA_DEGREES, _GAUSSIAN_DEGREES = 0.1, 1e12
"""Student's t has finite moments below its degrees of freedom, and is Gaussian in the limit."""


class SelectionProblem(NamedTuple):
    """Points, noisy targets, and the columns that the targets depend on, in ascending order."""

    X: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, " n"]
    relevant: Int[np.ndarray, " k"]


class _Definition(NamedTuple):
    """A problem's default size, the range of each column, and y as a function of the relevant."""

    row_count: int
    column_count: int
    relevant_count: int
    bounds: tuple[float, float]
    function: Callable[[Float[np.ndarray, "k n"]], Float[np.ndarray, " n"]]


def _evaluate_radial(x: Float[np.ndarray, "k n"]) -> Float[np.ndarray, " n"]:
    r2 = x[0] ** 2 + x[1] ** 2
    return r2 * np.exp(-r2) / np.pi


def _evaluate_friedman(x: Float[np.ndarray, "k n"]) -> Float[np.ndarray, " n"]:
    return 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]


def _evaluate_two_way(x: Float[np.ndarray, "k n"]) -> Float[np.ndarray, " n"]:
    return np.sum([a * b for a, b in combinations(x, 2)], 0)


_PROBLEMS = {
    "additive": _Definition(100, 40, 4, (-2, 2), lambda x: (x**2).sum(0)),
    "two-way": _Definition(100, 40, 4, (-2, 2), _evaluate_two_way),
    "three-way": _Definition(100, 40, 3, (-2, 2), lambda x: x.prod(0) ** 2),
    "radial": _Definition(100, 20, 2, (-2, 2), _evaluate_radial),
    "friedman": _Definition(200, 50, 5, (0, 1), _evaluate_friedman),
    "xor": _Definition(150, 30, 2, (-2, 2), lambda x: np.tanh(3 * x[0] * x[1])),
}
PROBLEMS = tuple(_PROBLEMS)
"""The names that `make_problem` takes."""


def make_problem(
    name: str, *, n: int | None = None, d: int | None = None, snr: float = 15, seed: int = 0
) -> SelectionProblem:
    """A variable selection problem with uniform inputs, shuffled columns and Gaussian noise.

    "additive", "two-way", "three-way" and "radial" are from Rosasco et al. (JMLR 14, 2013).

    Args:
        name: One of `PROBLEMS`.
        n: The number of rows. Each problem has its own default.
        d: The number of columns. Each problem has its own default.
        snr: The signal's variance over the noise's.
        seed: The seed of the draw.

    Examples:
        >>> X, y, relevant = kj.datasets.make_problem("friedman")
        >>> X.shape, len(relevant)
        ((200, 50), 5)
    """
    if name not in _PROBLEMS:
        raise ValueError(f"name must be one of {PROBLEMS}, but is {name!r}.")
    if not snr > 0:
        raise ValueError(f"snr must be greater than zero, but is {snr!r}.")
    definition, rng = _PROBLEMS[name], np.random.default_rng(seed)
    n = arrays.check_integer("n", definition.row_count if n is None else n)
    d = definition.column_count if d is None else d
    d = arrays.check_integer("d", d, definition.relevant_count)
    X = rng.uniform(*definition.bounds, (n, d))
    relevant = rng.permutation(d)[: definition.relevant_count]
    signal = definition.function(X[:, relevant].T)
    y = signal + rng.normal(size=n) * signal.std() / np.sqrt(snr)
    return SelectionProblem(X, y, np.sort(relevant))


def _draw_block_indices(
    rng: np.random.Generator, m: int, mixing: str, rate: float
) -> Int[np.ndarray, " m"]:
    """The block of each time, in a stationary renewal process."""
    if mixing == "independent":
        return np.arange(m)
    if mixing == "geometric":
        return np.cumsum(rng.random(m) < -np.expm1(-rate))
    # Lengths have P(L = l) ∝ l^−(t+2). The block in progress at the start is biased by its length.
    lengths = np.minimum(rng.zipf(rate + 2, m), m)
    lengths[0] = min(int(rng.integers(rng.zipf(rate + 1))) + 1, m)
    return np.searchsorted(np.cumsum(lengths), np.arange(m), "right")


def make_dependent(
    m: int,
    function: Callable[[np.ndarray], np.ndarray] = lambda X: np.sin(2 * np.pi * X[:, 0]),
    *,
    d: int = 1,
    mixing: str = "geometric",
    rate: float = 0.5,
    drift: float = 0,
    moments: float = np.inf,
    noise: float = 0.3,
    seed: int = 0,
) -> tuple[Float[np.ndarray, "m d"], Float[np.ndarray, " m"]]:
    """An α-mixing sequence of points in [0, 1]^d, and `function` of them plus noise.

    Time is split into independent blocks. In one, points stay close and half of the noise's
    variance is shared. So αₗ is at most the probability that one block spans a gap of l.

    Args:
        m: The length.
        function: The regression function, of the whole array of points.
        d: The number of columns.
        mixing: "geometric" for αₗ ≤ exp(−rate·l), "polynomial" for αₗ = O(l^−rate), or
            "independent".
        rate: The rate of mixing.
        drift: From −1 to 1. Each column's density at time i is 1 + drift·(1 − i/m)(2x − 1).
        moments: p ≥ 2. The noise is Student's t with p + 0.1 degrees of freedom, so that moment p
            is finite and moment p + 0.1 is not. Infinity gives Gaussian noise.
        noise: The noise's standard deviation.
        seed: The seed of the draw.

    Examples:
        >>> X, y = kj.datasets.make_dependent(100, mixing="polynomial", rate=1, moments=3)
        >>> X.shape, y.shape
        ((100, 1), (100,))
    """
    for name, value, is_valid, expected in [
        (
            "mixing",
            mixing,
            mixing in ("independent", "geometric", "polynomial"),
            "'independent', 'geometric' or 'polynomial'",
        ),
        ("rate", rate, 0 < rate < np.inf, "finite and greater than zero"),
        ("drift", drift, abs(drift) <= 1, "from −1 to 1"),
        ("moments", moments, moments >= 2, "at least 2"),
        ("noise", noise, noise >= 0, "at least zero"),
    ]:
        if not is_valid:
            raise ValueError(f"{name} must be {expected}, but is {value!r}.")
    m, d, rng = (
        arrays.check_integer("m", m),
        arrays.check_integer("d", d),
        np.random.default_rng(seed),
    )
    block = _draw_block_indices(rng, m, mixing, rate)
    uniform = (
        rng.random((m + 1, d))[block] + _WITHIN_BLOCK_DEVIATION * rng.normal(size=(m, d))
    ) % 1
    slope = drift * (1 - np.arange(m) / m)[:, None]
    # The inverse of the distribution function of the linear density.
    X = 2 * uniform / (1 - slope + np.sqrt((1 - slope) ** 2 + 4 * slope * uniform))
    degrees = min(moments + _EXTRA_DEGREES, _GAUSSIAN_DEGREES)
    shared, independent = rng.standard_t(degrees, (2, m + 1)) * np.sqrt((1 - 2 / degrees) / 2)
    return X, np.asarray(function(X)) + noise * (shared[block] + independent[:m])
