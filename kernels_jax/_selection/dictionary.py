"""Atoms, which are products of shapes, and the terms that they belong to."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from .shapes import MIN_MEAN_SQUARE, ShapeLibrary

MAX_ORDER = 4
"""The most factors in an atom."""

PADDING = -1

type Atoms = Int[np.ndarray, "atoms order"]
"""The indices of each atom's shapes in descending order, followed by `PADDING`."""

LINEAR, SMOOTH = 0, 1
"""The kinds of term in one group. The kind of a joint term is its number of groups."""

BLOCK_VALUES = 2**18
"""Atoms are evaluated in blocks of this many values, which stay in the cache."""


def _sort_descending(rows: Int[np.ndarray, "m k"]) -> Int[np.ndarray, "m k"]:
    return -np.sort(-rows)


def create_atoms(*factors: Int[np.ndarray, "..."]) -> Atoms:
    """The products of `factors`: vectors of shape indices, or arrays with one atom a row."""
    indices = np.column_stack([*factors, np.full((len(factors[0]), MAX_ORDER), PADDING)])
    return _sort_descending(indices)[:, :MAX_ORDER]


def index_rows(rows: Int[np.ndarray, "m k"]) -> tuple[Int[np.ndarray, " _"], Int[np.ndarray, " m"]]:
    """The first index of each distinct row, and for each row the number of its distinct row."""
    keys = np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}")[:, 0]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def remove_duplicates(atoms: Atoms) -> Atoms:
    return atoms[np.sort(index_rows(atoms)[0])]


def multiply_shapes(library: ShapeLibrary, atoms: Atoms) -> Float[np.ndarray, "atoms n"]:
    """The values of `atoms`. An atom without factors is one."""
    values = library.values[atoms[:, 0]]
    values[atoms[:, 0] == PADDING] = 1
    for factors in atoms.T[1:]:
        indices = np.flatnonzero(factors != PADDING)
        values[indices] *= library.values[factors[indices]]
    return values


@dataclasses.dataclass(frozen=True)
class Terms:
    """The terms of some atoms. A term is a set of groups with a kind.

    Attributes:
        index: The term of each atom.
        log_weights: The log prior weight of each atom within its term.
        members: The groups of each term, followed by `PADDING`.
        kinds: The kind of each term.
        sizes: The number of atoms that each term can have.
    """

    index: Int[np.ndarray, " atoms"]
    log_weights: Float[np.ndarray, " atoms"]
    members: Int[np.ndarray, "terms order"]
    kinds: Int[np.ndarray, " terms"]
    sizes: Float[np.ndarray, " terms"]

    @classmethod
    def from_atoms(cls, library: ShapeLibrary, atoms: Atoms) -> Self:
        is_padding: Bool[np.ndarray, "atoms order"] = atoms == PADDING
        is_main, leading = is_padding[:, 1], atoms[:, 0]
        members, factor_weights = library.groups[atoms], library.factor_weights[atoms]
        members[is_padding], factor_weights[is_padding] = PADDING, 1
        members = _sort_descending(members)
        members[:, 1:][np.diff(members) == 0] = PADDING
        members = _sort_descending(members)
        kinds: Int[np.ndarray, " _"] = np.count_nonzero(members != PADDING, axis=1)
        kinds[is_main & library.is_linear[leading]] = LINEAR
        weights: Float[np.ndarray, " atoms"] = factor_weights.prod(1)
        weights[is_main] = library.main_weights[leading[is_main]]
        first, index = index_rows(np.column_stack([members, kinds]))
        members, kinds = members[first], kinds[first]
        linear_counts = np.bincount(library.groups, library.is_linear)[members[:, 0]]
        counts = np.where(members != PADDING, np.bincount(library.groups)[members], 1.0).prod(1)
        sizes = np.where(kinds == LINEAR, linear_counts, counts)
        return cls(index, np.log(weights), members, kinds, sizes)


@dataclasses.dataclass(frozen=True)
class Dictionary:
    """The atoms that a chain may use.

    Attributes:
        features: Their values, with weighted mean zero and variance one, times √weights.
    """

    atoms: Atoms
    terms: Terms
    features: Float[np.ndarray, "atoms n"]

    @classmethod
    def from_atoms(
        cls, library: ShapeLibrary, atoms: Atoms, weights: Float[np.ndarray, " n"]
    ) -> Self:
        features, fractions = np.empty((len(atoms), len(weights))), weights / weights.sum()
        step = max(1, BLOCK_VALUES // len(weights))
        for start in range(0, len(atoms), step):
            block = features[start : start + step]
            block[:] = multiply_shapes(library, atoms[start : start + step])
            block -= (block @ fractions)[:, None]
            block *= np.sqrt(weights)
            variances = np.vecdot(block, block)[:, None] / weights.sum()
            block *= np.where(variances > MIN_MEAN_SQUARE, variances, np.inf) ** -0.5
        return cls(atoms, Terms.from_atoms(library, atoms), features)
