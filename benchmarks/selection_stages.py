"""Each stage of the selection, with a problem that it is for and a patch that disables it."""

from unittest import mock

import numpy as np

from kernels_jax._selection import candidates, response, screening, search
from kernels_jax._selection.dictionary import create_atoms

_PROFILES = screening._JOINT_PROFILES


def _disable_test(name):
    return mock.patch.object(candidates, name, lambda *_: create_atoms(np.zeros(0, int)))


STAGES = {
    "quadratic": ("two-way", mock.patch.object(screening, "_JOINT_PROFILES", _PROFILES[1:])),
    "gaussian": ("pure quadruple", mock.patch.object(screening, "_JOINT_PROFILES", _PROFILES[:1])),
    "linear": ("d = 10n", mock.patch.object(screening, "propose_linear_starts", lambda *_: [])),
    "pairs": ("checkers", _disable_test("propose_pairs")),
    "triples": ("pure triple", _disable_test("propose_triples")),
    "neighbours": ("three-way", _disable_test("propose_neighbours")),
    "tempering": ("three-way", mock.patch.object(search, "_PRIOR_POWER", 1)),
    "raw": ("three-way", mock.patch.object(response, "_MAX_DISTINCT_CORRELATION", 0)),
    "transform": (
        "null, skewed",
        mock.patch.object(response, "gaussianise", lambda y: response.Transformation(y[:, None])),
    ),
    "clipping": ("outliers", mock.patch.object(response, "_CLIPPING_FACTOR", 1e9)),
    "variance": (
        "heteroscedastic",
        mock.patch.object(response, "estimate_precisions", lambda _, r, f: np.ones(len(r))),
    ),
    "latent": (
        "null, rare class",
        mock.patch.object(search, "create_response", response.create_continuous_response),
    ),
}
