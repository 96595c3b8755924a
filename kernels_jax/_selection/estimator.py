"""Posterior probabilities from the states of a chain."""

import collections
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit

from .dictionary import PADDING, SMOOTH
from .sampler import Chain

_MIN_INTERACTION_PROBABILITY = 0.01

_LOW_NOISE_FRACTION = 0.1
_NEGLIGIBLE_NOISE_FRACTION, _NEGLIGIBLE_TOTAL_FRACTION = 0.1, 0.005
"""Where the noise is below the first fraction of the targets' variance, any effect is significant.
A group then does not count if it explains less than both these fractions of the two variances."""

_LOW_NOISE_ODDS = 0.2
"""There the odds of each group are also multiplied by this, as the residuals are partly the
error of the basis. The factor reaches one at twice that fraction of noise."""

_EPSILON = 1e-9
"""The lower bound on a frequency that is a divisor."""


class Posterior(NamedTuple):
    """A summary of the posterior, indexed by the groups of a `Table`.

    Attributes:
        probabilities: The inclusion probability of each group.
        interactions: For sorted tuples of two or more groups, the probability that one term
            contains them all, in descending order. Improbable tuples are omitted.
        main_variances: The variance of each group's main effect, over that of the noise.
        joint_variances: The same for the joint terms that contain each group.
    """

    probabilities: Float[np.ndarray, " groups"]
    interactions: dict[tuple[int, ...], float]
    main_variances: Float[np.ndarray, " groups"]
    joint_variances: Float[np.ndarray, " groups"]


class PosteriorEstimator:
    """Rao-Blackwellised averages over recorded states.

    The Gibbs probabilities of a group's entry and exit have equal means, so their difference is a
    control variate for its frequency. It gives a group that is never visited its probability too.
    """

    def __init__(self, group_count: int) -> None:
        self._sums, self._state_count = np.zeros((6, group_count + 1)), 0
        self._noise_fraction_sum = 0.0
        self._interactions: collections.Counter[tuple[int, ...]] = collections.Counter()

    def record_state(self, chain: Chain, flip_ratios: Float[np.ndarray, " atoms"]) -> None:
        terms, regression, sizes = chain.dictionary.terms, chain.regression, chain.prior.group_sizes
        members, active_terms = chain.prior.members % len(sizes), terms.index[regression.active]

        def sum_by_group(
            term_index: Int[np.ndarray, " m"], values: Float[np.ndarray, " m"]
        ) -> Float[np.ndarray, " _"]:
            by_term = np.bincount(term_index, values, len(terms.kinds))
            return np.bincount(members.ravel(), np.concat([by_term] * len(members)), len(sizes))

        flip_probabilities = expit(flip_ratios)
        noise_variance = regression.residual_squares / regression.statistics.row_count
        variances = np.vecdot(regression.coef, regression.coef) / noise_variance
        is_joint = terms.kinds[active_terms] > SMOOTH
        main, joint = (sum_by_group(active_terms, variances * m) for m in (~is_joint, is_joint))
        noise_fraction = regression.compute_noise_fraction()
        min_variance = (noise_fraction < _LOW_NOISE_FRACTION) * min(
            _NEGLIGIBLE_NOISE_FRACTION, _NEGLIGIBLE_TOTAL_FRACTION / noise_fraction
        )
        self._sums += [
            sizes > 0,
            (sizes == 0) * sum_by_group(terms.index, flip_probabilities),
            (sizes == 1) * sum_by_group(active_terms, flip_probabilities[regression.active]),
            (sizes > 0) & (main + joint < min_variance),
            main,
            joint,
        ]
        self._state_count += 1
        self._noise_fraction_sum += noise_fraction
        self._interactions.update(
            {
                groups
                for row in terms.members[active_terms[is_joint], ::-1].tolist()
                for order in range(2, len(row) + 1)
                for groups in itertools.combinations(row[row.count(PADDING) :], order)
            }
        )

    def summarise(self, required_groups: frozenset[int]) -> Posterior:
        means = self._sums[:, :-1] / max(self._state_count, 1)
        frequencies, entries, exits, negligible, main, joint = means
        rates = entries / (1 - frequencies + _EPSILON) + exits / (frequencies + _EPSILON)
        probabilities = np.clip(frequencies + (entries - exits) / np.maximum(rates, 1), 0, 1)
        noise_level = self._noise_fraction_sum / max(self._state_count, 1) / _LOW_NOISE_FRACTION
        factor = _LOW_NOISE_ODDS ** np.clip(2 - noise_level, 0, 1)
        probabilities = factor * probabilities / (1 - probabilities + factor * probabilities)
        probabilities *= 1 - negligible / (frequencies + _EPSILON)
        probabilities[list(required_groups)] = 1
        interactions = [
            (groups, float(min(count / self._state_count, *probabilities[list(groups)])))
            for groups, count in self._interactions.items()
        ]
        interactions.sort(key=lambda item: (-item[1], item[0]))
        probable = {groups: p for groups, p in interactions if p >= _MIN_INTERACTION_PROBABILITY}
        return Posterior(probabilities, probable, main, joint)
