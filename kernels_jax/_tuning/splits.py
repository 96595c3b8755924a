"""From `cv`, in any of its forms, to (train, test) row indices and to folds of equal size."""

import dataclasses
import numbers
from collections.abc import Iterable, Sized
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Int

from .._checks import arrays
from .._checks.arrays import NumericArray
from .._module import is_traced
from .duplicates import get_namespace

type Indices = Int[NumericArray, " _"]
type Splits = list[tuple[Indices, Indices]]


class Splitter(Protocol):
    """A cross-validation splitter, as in scikit-learn."""

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterable[tuple[Any, Any]]: ...


type CrossValidation = float | Literal["loo"] | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]


class Folds(NamedTuple):
    """Row indices, one fold a row. A mask is false at padding, and None if there is none."""

    train: Int[NumericArray, "folds train"]
    train_mask: Bool[np.ndarray, "folds train"] | None
    test: Int[NumericArray, "folds test"]
    test_mask: Bool[np.ndarray, "folds test"] | None


def is_leave_one_out(cv: object) -> bool:
    return isinstance(cv, str) and cv == "loo"


def is_built_in(cv: object) -> bool:
    """Whether `cv` leaves the choice of rows to this library: a count, a fraction or "loo"."""
    return isinstance(cv, numbers.Real) or is_leave_one_out(cv)


def split_shuffled(cv: float, is_used: Bool[NumericArray, " n"]) -> Splits:
    """`cv` shuffled folds, or one hold-out of the fraction `cv`.

    The rows in use are split as they would be without the others, so padding changes nothing.
    """
    xp, n = get_namespace(is_used), len(is_used)
    positions = np.arange(n)
    if 0 < cv < 1:
        # Every prefix of the positions holds out the fraction cv, rounded up.
        is_test = np.diff(np.ceil(np.round(cv * np.arange(n + 1), 9))) > 0
        masks = [(positions == 0) | (is_test & (positions != 1))]
    else:
        fold_count = min(arrays.check_integer("cv", cv, 2), n)
        masks = [positions % fold_count == fold for fold in range(fold_count)]
    if n < 2:
        raise ValueError(f"cv={cv} needs at least two distinct rows of nonzero weight, not {n}.")
    keys = xp.asarray(np.random.default_rng(0).random(n, np.float32))
    order = xp.argsort(xp.where(is_used, keys[xp.cumsum(is_used) - 1], np.inf), stable=True)
    return [(order[~mask], order[mask]) for mask in masks]


def split_groups(cv: float | Literal["loo"], groups: ArrayLike) -> Splits:
    """Shuffled splits in which rows of one group stay together. "loo" holds out each group."""
    labels, indices = np.unique(groups, return_inverse=True)
    count = len(labels)
    if count < 2:
        raise ValueError(f"cv={cv!r} needs at least two groups of rows, but there is {count}.")
    splits = split_shuffled(count if isinstance(cv, str) else cv, np.ones(count, bool))
    masks = [np.isin(indices, test) for _, test in splits]
    return [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]


def read_splits(cv: Any, n: int, y: NumericArray | None) -> Splits:
    """The checked splits of a splitter, or of an iterable of (train, test) pairs."""
    if hasattr(cv, "split") and not isinstance(cv, str):
        cv = cv.split(np.zeros((n, 1)), None if y is None or is_traced(y) else np.asarray(y))
    try:
        splits = [(_check_indices(train, n), _check_indices(test, n)) for train, test in cv]
    except (TypeError, ValueError) as error:
        raise ValueError(
            "cv must be a number of folds, a fraction to hold out, 'loo', an object with .split, "
            f"or a list of non-empty (train, test) pairs of row indices below {n}: {error}"
        ) from error
    if not splits:
        raise ValueError("cv holds no splits. A generator is exhausted by one call: pass a list.")
    return splits


def _check_indices(indices: Any, n: int) -> Indices:
    if is_traced(indices):
        return indices
    indices = np.asarray(indices)
    if indices.dtype == bool and indices.shape == (n,):
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or indices.size == 0 or indices.dtype.kind not in "iu":
        raise ValueError(f"found {indices.dtype} of shape {indices.shape}")
    if indices.min() < 0 or indices.max() >= n:
        raise ValueError(f"found indices {indices.min()} to {indices.max()}")
    return indices


def _stack_padded(parts: tuple[Indices, ...]) -> tuple[NumericArray, np.ndarray | None]:
    xp, sizes = get_namespace(parts), np.array([len(part) for part in parts])
    mask = np.arange(sizes.max()) < sizes[:, None]
    indices = xp.stack([xp.pad(part, (0, sizes.max() - len(part)), "edge") for part in parts])
    return indices, None if mask.all() else mask


def pad_splits(splits: Splits) -> Folds:
    """Pad the splits to one size, so that all share one compilation."""
    train, test = zip(*splits, strict=True)
    return Folds(*_stack_padded(train), *_stack_padded(test))


@dataclasses.dataclass(frozen=True)
class BlockedKFold:
    """Folds of consecutive rows, with `gap` rows on each side of a fold left out of training.

    It serves as `cv` here and in scikit-learn, whose `TimeSeriesSplit` gives forward chaining.

    Examples:
        >>> [train.tolist() for train, _ in kj.BlockedKFold(3, gap=1).split(range(6))]
        [[3, 4, 5], [0, 5], [0, 1, 2]]
    """

    n_splits: int = 5
    gap: int = 0

    def get_n_splits(self, X: object = None, y: object = None, groups: object = None) -> int:
        return arrays.check_integer("n_splits", self.n_splits, 2)

    def split(self, X: Sized, y: object = None, groups: object = None) -> Splits:
        rows, gap = np.arange(len(X)), arrays.check_integer("gap", self.gap, 0)
        tests = [test for test in np.array_split(rows, self.get_n_splits()) if len(test)]
        splits: Splits = [
            (rows[(rows < test[0] - gap) | (rows > test[-1] + gap)], test) for test in tests
        ]
        if len(splits) < self.n_splits or not all(len(train) for train, _ in splits):
            raise ValueError(f"{len(rows)} rows are too few for {self}. Lower n_splits or gap.")
        return splits
