"""Collapsed Markov chain Monte Carlo over the sets of atoms of a dictionary."""

import numpy as np
from jaxtyping import Float

from .dictionary import Atoms, Dictionary
from .prior import PriorState, StructurePrior
from .regression import Regression, SufficientStatistics
from .response import Response

_SLAB_DEGREES = 4
"""A coefficient over the noise's deviation is Student's t with this many degrees of freedom."""

_SLAB_GRID = np.geomspace(2, 1e9, 60)
"""The values of the slab's squared scale times the row count: a typical squared z-score."""

_SLAB_PRIOR_SHAPE, _SLAB_PRIOR_SCALE = 0.5, 6.0
"""Its inverse gamma prior, which vanishes for effects too small to tell from zero."""

_LOG_SLAB_PRIOR = -_SLAB_PRIOR_SHAPE * np.log(_SLAB_GRID) - _SLAB_PRIOR_SCALE / _SLAB_GRID

INITIAL_SLAB = 30.0

_SWAPS_PER_SWEEP = 2

_MAX_ATOMS_PER_ROW = 0.5

_MAX_ASCENT_STEPS, _MIN_ASCENT_GAIN = 100, 0.1
"""The moves of one ascent, and the nats that each must gain."""

_MIN_LOG_RATE = -80.0
"""Smaller rates are raised to this, since subnormal numbers are slow."""


def _draw_index(rng: np.random.Generator, cumulative: Float[np.ndarray, " _"]) -> int:
    return int(cumulative.searchsorted(rng.random() * cumulative[-1]))


def _draw_from_logits(rng: np.random.Generator, logits: Float[np.ndarray, " _"]) -> int:
    return _draw_index(rng, np.exp(np.maximum(logits - logits.max(), _MIN_LOG_RATE)).cumsum())


class Chain:
    """A chain that starts at the first `active_count` atoms of `dictionary`.

    Attributes:
        slab: The current value from `_SLAB_GRID`.
        evaluation_count: The number of regressions so far, as a measure of the work.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        active_count: int,
        response: Response,
        prior: StructurePrior,
        slab: float,
        rng: np.random.Generator,
    ) -> None:
        self.dictionary, self.response, self.slab, self._rng = dictionary, response, slab, rng
        self.statistics = SufficientStatistics(dictionary.features, response.weights)
        self.statistics.set_targets(response.targets)
        self.penalties = np.full(len(dictionary.atoms), self.statistics.row_count / slab)
        self.prior = PriorState(prior, dictionary.terms)
        self.active, self.evaluation_count = list(range(active_count)), 0
        for atom in self.active:
            self.prior.update(atom, 1)
        self._update_regression()

    def _update_regression(self) -> None:
        self.regression = Regression(self.statistics, np.array(self.active, int), self.penalties)
        self.evaluation_count += 1

    def get_active_atoms(self) -> Atoms:
        return self.dictionary.atoms[self.active]

    def compute_log_posterior(self) -> float:
        log_prior = self.prior.compute_log_probability(self.regression.active)
        return self.regression.compute_log_likelihood() + log_prior

    def compute_flip_ratios(self, prior_power: float = 1) -> Float[np.ndarray, " atoms"]:
        """The change in log posterior from adding or removing each atom."""
        regression, active = self.regression, self.regression.active
        ratios = regression.compute_addition_ratios()
        ratios += prior_power * self.prior.compute_addition_ratios()
        if len(active) + 1 > _MAX_ATOMS_PER_ROW * self.statistics.row_count:
            ratios[:] = -np.inf
        ratios[active] = regression.compute_removal_ratios()
        ratios[active] += prior_power * self.prior.compute_removal_ratios(active)
        return ratios

    def compute_swap_ratios(
        self, index: int, prior_power: float = 1
    ) -> Float[np.ndarray, " atoms"]:
        """The change in log posterior from replacing the active atom at `index` by each atom."""
        atom = self.active[index]
        self.prior.update(atom, -1)
        ratios = prior_power * self.prior.compute_addition_ratios()
        self.prior.update(atom, 1)
        ratios += self.regression.compute_replacement_ratios(index)
        ratios -= ratios[atom]
        ratios[self.regression.active], ratios[atom] = -np.inf, 0
        return ratios

    def _flip_atom(self, atom: int) -> None:
        if atom in self.active:
            self.active.remove(atom)
            self.prior.update(atom, -1)
        else:
            self.active.append(atom)
            self.prior.update(atom, 1)

    def _sample_parameters(self) -> None:
        """Draw the coefficients and the noise variance, and given them the slab and the latents."""
        rng, regression, row_count = self._rng, self.regression, self.statistics.row_count
        output_count = regression.coef.shape[1]
        deviation = np.sqrt(regression.residual_squares / rng.chisquare(row_count * output_count))
        noise = regression.inverse_factor.T @ rng.standard_normal(regression.coef.shape)
        coef = regression.coef + deviation * noise
        squares = row_count * np.vecdot(coef, coef) / deviation**2
        degrees = _SLAB_DEGREES + output_count
        log_tails = np.log1p(squares[:, None] / (_SLAB_DEGREES * _SLAB_GRID)).sum(0)
        log_likelihoods = -(coef.size * np.log(_SLAB_GRID) + degrees * log_tails) / 2
        self.slab = _SLAB_GRID[_draw_from_logits(rng, _LOG_SLAB_PRIOR + log_likelihoods)]
        scale = _SLAB_DEGREES * self.slab
        precisions = rng.chisquare(_SLAB_DEGREES, len(self.penalties)) / scale
        precisions[regression.active] = rng.chisquare(degrees, len(coef)) / (scale + squares)
        self.penalties = row_count * precisions
        if self.response.is_latent:
            intercept = deviation * rng.standard_normal(output_count) / np.sqrt(row_count)
            self.response.sample_targets(rng, regression.predict(coef) + intercept, deviation)
            self.statistics.set_targets(self.response.targets)
        self._update_regression()

    def run_sweep(self) -> Float[np.ndarray, " atoms"]:
        """Update every variable once on average, and return the final `compute_flip_ratios`.

        Each atom flips at its Metropolis rate, for one unit of continuous time. All rates come
        from one factorisation, so no work is spent on rejected moves.
        """
        self._sample_parameters()
        for _ in range(_SWAPS_PER_SWEEP if self.active else 0):
            index = int(self._rng.integers(len(self.active)))
            atom = _draw_from_logits(self._rng, self.compute_swap_ratios(index))
            if atom not in self.active:
                self._flip_atom(self.active[index])
                self._flip_atom(atom)
                self._update_regression()
        remaining_time = 1.0
        while True:
            ratios = self.compute_flip_ratios()
            cumulative = np.exp(ratios.clip(_MIN_LOG_RATE, 0)).cumsum()
            remaining_time -= self._rng.standard_exponential() / cumulative[-1]
            if not remaining_time > 0:
                return ratios
            self._flip_atom(_draw_index(self._rng, cumulative))
            self._update_regression()

    def _find_best_move(self, prior_power: float) -> list[int]:
        """The atoms of the best flip, or else of a swap, that raises the posterior, if any."""
        ratios = self.compute_flip_ratios(prior_power)
        if ratios.max() > _MIN_ASCENT_GAIN:
            return [int(ratios.argmax())]
        for index, atom in enumerate(self.active):
            if (ratios := self.compute_swap_ratios(index, prior_power)).max() > _MIN_ASCENT_GAIN:
                return [atom, int(ratios.argmax())]
        return []

    def ascend(self, prior_power: float = 1) -> None:
        """Move to a local maximum of the posterior, and then estimate the slab's scale."""
        limit = self.evaluation_count + _MAX_ASCENT_STEPS
        while self.evaluation_count < limit and (move := self._find_best_move(prior_power)):
            for atom in move:
                self._flip_atom(atom)
            self._update_regression()
        if self.active:
            regression, row_count = self.regression, self.statistics.row_count
            noise_variance = regression.residual_squares / regression.coef.shape[1] / row_count
            self.slab = max(INITIAL_SLAB, row_count * np.mean(regression.coef**2) / noise_variance)
            self.penalties[:] = row_count / self.slab
            self._update_regression()
