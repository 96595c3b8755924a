"""Shapes from the caller's kernel, so that the terms lie in its function space."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from .._kernels.base import Kernel
from .._operators.api import gram
from .shapes import MAX_ABSOLUTE_VALUE, Shape
from .table import Table

_POINT_COUNT = 64
"""The size of every Gram matrix here, so that one program computes all."""

_COLUMN_SCALES = (1.0, 0.4, 2.5)
"""The kernel is applied to each column at these scales."""

_REFERENCE_VALUE = 0.25
"""The value of the other columns. At zero a product of columns would vanish."""

_MAX_EIGENFUNCTIONS = 6

_RELATIVE_TOLERANCE = 1e-5
"""A variance below this fraction of the kernel's largest value is rounding error."""


def generate_kernel_shapes(
    table: Table, kernel: Kernel
) -> Iterator[tuple[Int[np.ndarray, " _"], Shape]]:
    """The leading eigenfunctions of the centered kernel along each column."""
    for column in np.flatnonzero(table.is_usable):
        x = np.clip(table.X[:, column], -MAX_ABSOLUTE_VALUE, MAX_ABSOLUTE_VALUE)
        grid = np.quantile(x, np.linspace(0, 1, _POINT_COUNT), method="nearest")
        for scale in _COLUMN_SCALES:
            points = np.full((_POINT_COUNT, table.X.shape[1]), _REFERENCE_VALUE, np.float32)
            points[:, column] = scale * grid
            K = np.asarray(gram(kernel, points), np.float64)
            centered = K - K.mean(0) - K.mean(1, keepdims=True) + K.mean()
            variances, vectors = np.linalg.eigh(centered / _POINT_COUNT)
            for index in range(-1, -1 - _MAX_EIGENFUNCTIONS, -1):
                if variances[index] > _RELATIVE_TOLERANCE * np.abs(K).max():
                    values = np.interp(x, grid, vectors[:, index])
                    weight = np.sqrt(variances[index] / variances[-1])
                    yield column[None], Shape((values - values.mean())[None], weight, weight**2)


def is_additive(kernel: Kernel, column_count: int) -> bool:
    """Whether the kernel's functions are sums of functions of one column.

    If so, f(a) + f(b) is unchanged when the points a and b exchange some of their columns.
    """
    rng, shape = np.random.default_rng(0), (_POINT_COUNT // 4, column_count)
    a, b = rng.standard_normal((2, *shape)) / np.sqrt(column_count)
    is_exchanged = rng.random(shape) < 0.5
    points = np.vstack([a, b, np.where(is_exchanged, a, b), np.where(is_exchanged, b, a)])
    K = np.asarray(gram(kernel, np.float32(points)), np.float64)
    contrasts: Float[np.ndarray, "_ _"] = np.kron([1, 1, -1, -1], np.eye(len(a)))
    return np.abs(contrasts @ K @ contrasts.T).max() <= _RELATIVE_TOLERANCE * np.abs(K).max()
