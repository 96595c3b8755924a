"""Removal of the selected groups that do not lower the error on the caller's splits."""

import dataclasses

import numpy as np
from jaxtyping import Int

from .._kernels.base import Kernel
from .._tuning.splits import Splits
from .dictionary import PADDING, Dictionary
from .posterior import create_library, is_informative
from .search import Search
from .shapes import ShapeLibrary
from .table import Table

_MIN_STANDARD_ERRORS = 1.5
"""A term must lower the held-out error by this many standard errors across the splits."""

_RIDGE = 1.0
"""The penalty on the coefficient of an atom of unit variance, for weights of mean one."""


class _SplitModel:
    """Ridge on the atoms that a search of the training rows finds, among all groups.

    Atoms chosen on all rows would fit the held-out rows by construction.
    """

    def __init__(
        self,
        table: Table,
        library: ShapeLibrary,
        train: Int[np.ndarray, " _"],
        test: Int[np.ndarray, " _"],
    ) -> None:
        training = dataclasses.replace(
            table, X=table.X[train], Y=table.Y[train], weights=table.weights[train]
        )
        atoms = Search(training, library._replace(values=library.values[:, train])).find_atoms()
        dictionary = Dictionary.from_atoms(library, atoms, np.ones(len(table.X)))
        self.members = dictionary.terms.members[dictionary.terms.index]
        rows = np.column_stack([dictionary.features.T, table.Y])
        rows -= np.average(rows[train], 0, training.weights)
        self._train, self._test = ((rows[i].T * table.weights[i]) @ rows[i] for i in (train, test))
        self._test /= table.weights[test].sum()

    def compute_loss(self, groups: frozenset[int]) -> float:
        """The held-out squared error of the atoms within `groups`."""
        used = np.flatnonzero(np.isin(self.members, [*groups, PADDING]).all(1))
        outputs = np.arange(len(self.members), len(self._train))
        system = self._train[np.ix_(used, used)] + _RIDGE * np.eye(len(used))
        combinations = np.eye(len(self._train))[:, outputs]
        combinations[used] = -np.linalg.solve(system, self._train[np.ix_(used, outputs)])
        return float(np.vdot(combinations, self._test @ combinations))


def prune_by_validation(
    table: Table,
    groups: frozenset[int],
    splits: Splits,
    kernel: Kernel | None,
) -> frozenset[int]:
    """Forward selection among `groups`, while a term significantly lowers the error.

    A larger model would extrapolate so badly on dependent rows that its errors say little.
    `splits` index the rows of `table`.
    """
    if groups == table.required_groups:
        return groups
    library = create_library(table, kernel)
    models = []
    for split in splits:
        train, test = (rows[table.weights[rows] > 0] for rows in map(np.asarray, split))
        if len(test) and is_informative(table.Y[train]):
            models.append(_SplitModel(table, library, train, test))
    compute_losses = lambda subset: np.array([model.compute_loss(subset) for model in models])
    terms = {frozenset(row) - {PADDING} for model in models for row in model.members.tolist()}
    terms = {term for term in terms if term <= groups}
    kept = table.required_groups
    while subsets := sorted({kept | term for term in terms} - {kept}, key=sorted):
        gains = compute_losses(kept) - np.array(list(map(compute_losses, subsets)))
        standard_errors = gains.std(1) / np.sqrt(max(len(models) - 1, 1))
        margins = gains.mean(1) - _MIN_STANDARD_ERRORS * standard_errors
        if not margins.max() > 0:
            break
        kept = subsets[margins.argmax()]
    return kept
