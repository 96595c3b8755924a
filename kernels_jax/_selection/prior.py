"""The prior probability of a set of atoms, and its ratios for adding or removing one.

The prior has three levels: the included groups, the terms among those groups, and the atoms of
each term. The rates of the first two have beta priors, and are integrated out.
"""

import functools
import math

import numpy as np
from jaxtyping import Float, Int

from .dictionary import LINEAR, MAX_ORDER, SMOOTH, Terms

type Counts = tuple[int, ...]
"""The number of terms of each kind."""

_GROUP_RATE_SHAPE, _PRIOR_EXCLUDED_FRACTION = 5.0, 0.5
"""The rate at which d groups are included is Beta(the first, d times the second).

A slab that is centered on zero takes null groups for small effects, so under a flat prior the rate
of a dense model tends to one.
"""

_MAIN_RATES = {LINEAR: (1.0, 0.5), SMOOTH: (0.7, 0.7)}
"""The beta priors of the fraction of included groups that have a term of each kind."""

_JOINT_RATE_SHAPE = 0.5
"""The rate of terms of order r among k groups is Beta(this, (k/2)^(r−1)), so that their expected
number is proportional to k."""

_KIND_COUNT = MAX_ORDER + 1


def _compute_log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def _compute_log_subset_prior(size: int, total: int, a: float, b: float) -> float:
    """Of one subset of `total` items, each of which is included at a Beta(a, b) rate."""
    if not 0 <= size <= total:
        return -math.inf
    return _compute_log_beta(a + size, b + total - size) - _compute_log_beta(a, b)


@functools.lru_cache(2**16)
def _compute_log_term_prior(kind: int, term_count: int, group_count: int) -> float:
    if kind in _MAIN_RATES:
        return _compute_log_subset_prior(term_count, group_count, *_MAIN_RATES[kind])
    rate = _JOINT_RATE_SHAPE, max(group_count / 2, 1) ** (kind - 1)
    return _compute_log_subset_prior(term_count, math.comb(max(group_count, 0), kind), *rate)


def _compute_log_size_prior(size: int, max_size: float) -> float:
    """Of a term's `size` atoms, apart from their weights. P(size) ∝ 1/(size·(size + 1))."""
    if size <= 0:
        return 0
    max_size = max(max_size, size)
    log_subset_count = -math.log(max_size + 1) - _compute_log_beta(size + 1, max_size - size + 1)
    normaliser = size * (size + 1) * max_size / (max_size + 1)
    return size * math.log(max_size) - log_subset_count - math.log(normaliser)


@functools.lru_cache(2**12)
def _compute_log_size_ratios(size: int, max_size: float) -> tuple[float, float]:
    """For one atom fewer, and for one more."""
    smaller, current, larger = (_compute_log_size_prior(size + i, max_size) for i in (-1, 0, 1))
    return smaller - current, larger - current


class StructurePrior:
    """The prior of the included groups and terms, which depends only on their numbers."""

    def __init__(self, group_count: int, required_groups: frozenset[int]) -> None:
        self.group_count, self.required_groups = group_count, required_groups
        self.get_log_ratios = functools.cache(self._compute_log_ratios)
        self.get_log_probability = functools.cache(self._compute_log_probability)

    def _compute_log_probability(self, included_count: int, counts: Counts) -> float:
        required_count = len(self.required_groups)
        size, total = included_count - required_count, self.group_count - required_count
        rate = _GROUP_RATE_SHAPE, _PRIOR_EXCLUDED_FRACTION * self.group_count
        terms = (_compute_log_term_prior(*item, included_count) for item in enumerate(counts))
        return _compute_log_subset_prior(size, total, *rate) + sum(terms)

    def _compute_log_ratios(
        self, included_count: int, counts: Counts, sign: int
    ) -> Float[np.ndarray, " _"]:
        """For adding (`sign` 1) or removing (−1) a term, by its kind and the groups that change.

        The table is flat, and ends with a zero for moves that change no term.
        """
        ratios = np.zeros(_KIND_COUNT**2 + 1)
        current = self.get_log_probability(included_count, counts)
        for kind, count in enumerate(counts):
            changed = (*counts[:kind], count + sign, *counts[kind + 1 :])
            for change in range(max(kind, 1) + 1):
                value = self.get_log_probability(included_count + sign * change, changed)
                ratios[_KIND_COUNT * kind + change] = value - current
        return ratios


class PriorState:
    """The counts that the prior depends on, for a changing set of atoms.

    Attributes:
        group_sizes: The number of atoms in each group, plus one if it is required. The last entry
            stands for padding.
        term_sizes: The number of atoms in each term.
    """

    def __init__(self, prior: StructurePrior, terms: Terms) -> None:
        self._prior, self._terms = prior, terms
        self.members = np.ascontiguousarray(terms.members.T)
        self.group_sizes = np.zeros(prior.group_count + 1, int)
        self.group_sizes[list(prior.required_groups)], self.group_sizes[-1] = 1, 2
        self.term_sizes = np.zeros(len(terms.kinds), int)
        self._included_count, self._counts = len(prior.required_groups), [0] * _KIND_COUNT
        self._add_codes, self._remove_codes = (_KIND_COUNT * terms.kinds for _ in range(2))
        self._add_ratios = np.log((terms.sizes + 1) / (2 * terms.sizes))
        self._remove_ratios = np.zeros(len(terms.kinds))

    def update(self, atom: int, sign: int) -> None:
        """Add (`sign` 1) or remove (−1) `atom`."""
        terms, term = self._terms, self._terms.index[atom]
        kind, max_size = int(terms.kinds[term]), float(terms.sizes[term])
        for group in terms.members[term, : max(kind, 1)].tolist():
            size = self.group_sizes.item(group) + sign
            self.group_sizes[group] = size
            self._included_count += sign * (size == (sign > 0))
        size = int(self.term_sizes[term]) + sign
        self.term_sizes[term] = size
        self._counts[kind] += sign * (size == (sign > 0))
        self._remove_ratios[term], self._add_ratios[term] = _compute_log_size_ratios(size, max_size)
        self._add_codes[term] = _KIND_COUNT * (kind if size == 0 else _KIND_COUNT)
        self._remove_codes[term] = _KIND_COUNT * (kind if size <= 1 else _KIND_COUNT)

    def compute_log_probability(self, atoms: Int[np.ndarray, " k"]) -> float:
        """`atoms` are those that have been added."""
        terms = np.flatnonzero(self.term_sizes)
        sizes = map(_compute_log_size_prior, self.term_sizes[terms], self._terms.sizes[terms])
        structure = self._prior.get_log_probability(self._included_count, tuple(self._counts))
        return structure + sum(sizes) + self._terms.log_weights[atoms].sum()

    def compute_addition_ratios(self) -> Float[np.ndarray, " atoms"]:
        """The change in log prior from adding each atom."""
        table = self._prior.get_log_ratios(self._included_count, tuple(self._counts), 1)
        changes = (self.group_sizes == 0).take(self.members).sum(0)
        by_term = table[self._add_codes + changes] + self._add_ratios
        return by_term[self._terms.index] + self._terms.log_weights

    def compute_removal_ratios(self, atoms: Int[np.ndarray, " k"]) -> Float[np.ndarray, " k"]:
        """The change in log prior from removing each of `atoms`."""
        table = self._prior.get_log_ratios(self._included_count, tuple(self._counts), -1)
        terms = self._terms.index[atoms]
        changes = (self.group_sizes[self.members[:, terms]] == 1).sum(0)
        ratios = table[self._remove_codes[terms] + changes] + self._remove_ratios[terms]
        return ratios - self._terms.log_weights[atoms]
