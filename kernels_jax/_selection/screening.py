"""Screening of columns by the derivative penalty, which proposes starting points for the search.

It finds sets of columns that are significant together although no single atom is.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float
from scipy.linalg import lapack

from .dictionary import Atoms, create_atoms
from .shapes import ShapeLibrary

type Matrix = Float[np.ndarray, "n n"]
type Profile = Callable[[Matrix], tuple[Matrix, Matrix, Matrix | None]]
"""From the scaled inner products of rows to k, A and B, where ∂k(x, z)/∂x ∝ A·z − B·x."""

_MAX_ROWS, _ITERATION_COUNT = 400, 10

_RIDGE = 0.03
"""Added to the diagonal of the kernel matrix."""

_QUADRATIC_LINEAR_WEIGHT, _GAUSSIAN_WIDTH = 0.3, 0.7

_MAX_LINEAR_COLUMNS, _MAX_JOINT_COLUMNS = 40, 6
"""The columns of largest derivative norm that a start uses."""

_MIN_ROWS_PER_ATOM = 4


def _evaluate_linear(products: Matrix) -> tuple[Matrix, Matrix, None]:
    return products, np.ones((1, len(products))), None


def _evaluate_quadratic(products: Matrix) -> tuple[Matrix, Matrix, None]:
    shifted = products + _QUADRATIC_LINEAR_WEIGHT
    return products * shifted, products + shifted, None


def _evaluate_gaussian(products: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    halves = np.diagonal(products) / 2
    K = np.exp((products - halves - halves[:, None]) / _GAUSSIAN_WIDTH**2)
    return K, K, K


_JOINT_PROFILES = (_evaluate_quadratic, _evaluate_gaussian)


def compute_derivative_norms(
    X: Float[np.ndarray, "n d"], Y: Float[np.ndarray, "n t"], profile: Profile
) -> Float[np.ndarray, " d"]:
    """‖∂ₐf‖ₙ, up to a factor, under a sparsity penalty on those norms.

    Iteratively reweighted ridge: each fit scales a column by the square root of its last norm.
    With the linear kernel that converges to a lasso.
    """
    X, Y = X.astype(float), Y - Y.mean(0)
    norms = np.ones(X.shape[1])
    for _ in range(_ITERATION_COUNT):
        scales = norms / norms.sum()
        scaled = X * np.sqrt(scales)
        K, A, B = profile(scaled @ scaled.T)
        # The constant is an intercept.
        system = K + 1
        system.flat[:: len(K) + 1] += _RIDGE
        squares = np.zeros(X.shape[1])
        for alpha in lapack.dposv(system.T, Y, overwrite_a=True)[1].T:
            gradients = A @ (alpha[:, None] * X)
            gradients -= 0 if B is None else (B @ alpha)[:, None] * X
            squares += np.square(gradients).mean(0)
        norms = scales * np.sqrt(squares) + np.finfo(np.float32).eps
    return norms


def _rank_shapes(library: ShapeLibrary, Y: Float[np.ndarray, "n t"], profile: Profile) -> list[int]:
    """The linear shapes, in descending order of derivative norm."""
    shapes = np.flatnonzero(library.is_linear)
    # The rows may be sorted, so the sample is spread over all of them.
    rows = np.random.default_rng(0).permutation(len(Y))[:_MAX_ROWS]
    norms = compute_derivative_norms(library.values[np.ix_(shapes, rows)].T, Y[rows], profile)
    return shapes[np.argsort(-norms)].tolist()


def propose_linear_starts(
    library: ShapeLibrary, Y: Float[np.ndarray, "n t"]
) -> Iterator[tuple[Atoms, Atoms]]:
    """The active atoms of each start, and others for its dictionary."""
    count = min(len(Y) // _MIN_ROWS_PER_ATOM, _MAX_LINEAR_COLUMNS)
    atoms = create_atoms(np.array(_rank_shapes(library, Y, _evaluate_linear)[:count], int))
    yield atoms, atoms


def propose_joint_starts(
    library: ShapeLibrary, Y: Float[np.ndarray, "n t"]
) -> Iterator[tuple[Atoms, Atoms]]:
    """As `propose_linear_starts`, with the products of a few columns."""
    for profile in _JOINT_PROFILES:
        shapes = _rank_shapes(library, Y, profile)[:_MAX_JOINT_COLUMNS]
        products = [
            create_atoms(np.array(list(itertools.combinations(shapes, order))))
            for order in range(1, min(library.max_order, len(shapes)) + 1)
        ]
        yield np.vstack(products[:2])[: len(Y) // _MIN_ROWS_PER_ATOM], np.vstack(products)
