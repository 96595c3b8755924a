"""The search for a mode of the posterior, and for the dictionary of atoms around it."""

import itertools

import numpy as np

from . import candidates, screening
from .dictionary import LINEAR, Atoms, Dictionary, create_atoms, remove_duplicates
from .prior import StructurePrior
from .response import Response, create_continuous_response, create_response
from .sampler import INITIAL_SLAB, Chain
from .shapes import ShapeLibrary
from .table import Table

_DICTIONARY_SIZE = 300
"""The most probable proposals that a dictionary holds, besides the linear and the active atoms."""

_MAX_ROUNDS, _MIN_GAIN = 8, 2
"""The search alternates proposals and ascent, while a round gains this many nats."""

_SEPARATION_NOISE_FRACTION = 0.01
"""A discrete y is continuous if the mode leaves less of its variance. A probit likelihood is flat
under separation, so a null atom that enters would never leave."""

_DIFFUSE_SLAB = 1e6
"""The slab of that test, which makes it least squares."""

_PRIOR_POWER = 0.7
"""The ascent first raises the prior to this power, to cross the barrier around a set of atoms
that are significant only together."""


class Search:
    """Creates the chains of one table."""

    def __init__(self, table: Table, library: ShapeLibrary) -> None:
        self._table, self.library, self.rng = table, library, np.random.default_rng(0)
        self.response = create_response(table, library)
        self._prior = StructurePrior(table.group_count, table.required_groups)
        self.linear_atoms = create_atoms(np.flatnonzero(library.is_linear))

    def create_chain(
        self, response: Response, active: Atoms, others: Atoms, slab: float = INITIAL_SLAB
    ) -> Chain:
        atoms = remove_duplicates(np.vstack([active, others]))
        dictionary = Dictionary.from_atoms(self.library, atoms, response.weights)
        return Chain(dictionary, len(active), response, self._prior, slab, self.rng)

    def renew_dictionary(self, chain: Chain) -> Chain:
        """A chain in the same state, whose dictionary has the best proposals for its residuals."""
        response, active, slab = chain.response, chain.get_active_atoms(), chain.slab
        regression = self.create_chain(response, active, self.linear_atoms[:1], slab).regression
        proposals = candidates.propose_atoms(self.library, regression, active)
        trial = self.create_chain(
            response, active, np.vstack([chain.dictionary.atoms, proposals]), slab
        )
        # A substitute for an active atom adds nothing beside it, but shares its probability.
        scores = trial.compute_flip_ratios()
        for index in range(len(active)):
            scores = np.maximum(scores, trial.compute_swap_ratios(index))
        terms = trial.dictionary.terms
        scores[terms.kinds[terms.index] == LINEAR] = -np.inf
        best = trial.dictionary.atoms[np.argsort(-scores)[:_DICTIONARY_SIZE]]
        return self.create_chain(response, active, np.vstack([self.linear_atoms, best]), slab)

    def _ascend(self, chain: Chain) -> Chain:
        value = -np.inf
        for _ in range(_MAX_ROUNDS):
            chain = self.renew_dictionary(chain)
            chain.ascend(_PRIOR_POWER)
            previous, value = value, chain.compute_log_posterior()
            if value < previous + _MIN_GAIN or not chain.active:
                break
        chain.ascend()
        return chain

    def _find_mode(self, response: Response) -> Chain:
        # Linear atoms come first, or a product of indicators would stand in for two of them.
        best = self.create_chain(response, self.linear_atoms[:0], self.linear_atoms)
        best.ascend()
        best = self._ascend(best)
        for start, others in itertools.chain(
            screening.propose_linear_starts(self.library, response.targets),
            screening.propose_joint_starts(self.library, response.targets),
        ):
            chain = self.create_chain(response, start, np.vstack([self.linear_atoms, others]))
            chain.ascend(_PRIOR_POWER)
            chain.ascend()
            if chain.compute_log_posterior() > best.compute_log_posterior() + _MIN_GAIN:
                best = self._ascend(chain)
        return best

    def find_atoms(self) -> Atoms:
        """The atoms of the best mode, over the response's initial transformations."""
        weights, modes = self.response.weights, []
        for targets, log_jacobian in self.response.initial_transformations:
            chain = self._find_mode(Response(targets, weights))
            modes.append((chain.compute_log_posterior() + weights.mean() * log_jacobian, chain))
        return max(modes, key=lambda mode: mode[0])[1].get_active_atoms()

    def create_initial_chain(self) -> Chain:
        """A chain at the best mode, with a response that is adapted to it if it is not latent."""
        atoms = self.find_atoms()
        if self.response.is_latent:
            continuous = create_continuous_response(self._table, self.library)
            chain = self.create_chain(continuous, atoms, self.linear_atoms[:1], _DIFFUSE_SLAB)
            if chain.regression.compute_noise_fraction() > _SEPARATION_NOISE_FRACTION:
                return self.create_chain(self.response, atoms, self.linear_atoms)
            self.response = continuous
        chain = self.create_chain(self.response, atoms, self.linear_atoms)
        self.response.adapt(self.rng, chain.regression)
        return chain
