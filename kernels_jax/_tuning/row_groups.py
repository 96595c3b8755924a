"""Validation splits for rows that have group labels."""

from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from .._tables.labels import index_labels
from .dataset import Dataset
from .splits import CrossValidation, is_built_in, split_groups

_DEFAULT_FOLD_COUNT = 5


class RowGroups(NamedTuple):
    """The label of each row, or None, and the name of the argument that holds them."""

    labels: ArrayLike | None
    name: str


def _requires_groups(cv: Any) -> bool:
    """Whether `cv` is a splitter of scikit-learn that asks for `groups`."""
    request = (
        getattr(cv.get_metadata_routing(), "split", None)
        if hasattr(cv, "get_metadata_routing")
        else None
    )
    return getattr(request, "requests", {}).get("groups") is True


def split_by_groups(cv: Any, data: Dataset, row_groups: RowGroups) -> CrossValidation | None:
    """The splits that `cv` stands for if the rows have labels, and else `cv`."""
    groups, name = row_groups
    if groups is None:
        if _requires_groups(cv):
            raise ValueError(f"cv={cv!r:.60} needs a label for each row. Pass them as {name}.")
        return cv
    labels, indices = index_labels(name, groups, data.weights)
    if cv is not None and not is_built_in(cv):
        return list(cv.split(data.X, data.y, labels[indices])) if hasattr(cv, "split") else cv
    used, copies = np.flatnonzero(data.weights), data.find_first_copies()
    splits = []
    for train, test in split_groups(_DEFAULT_FOLD_COUNT if cv is None else cv, indices[used]):
        train, test = used[train], used[test]
        # A copy of a test row in another group is not trained on, unless no other row remains.
        is_distinct = ~np.isin(copies[train], copies[test])
        splits.append((train[is_distinct] if is_distinct.any() else train, test))
    return splits
