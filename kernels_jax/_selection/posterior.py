"""The posterior probability that y depends on each group of columns."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._checks.runtime import Checks
from .._kernels.base import Kernel
from .._kernels.properties import require_definite
from .dictionary import MAX_ORDER
from .estimator import Posterior, PosteriorEstimator
from .kernel_shapes import generate_kernel_shapes, is_additive
from .search import Search
from .shapes import ShapeLibrary, build_library, generate_default_shapes
from .table import Table

_MIN_ROWS = 3

_BURN_IN_SWEEPS, _RECORDED_SWEEPS = (10, 10, 10), (100, 100, 100)
"""The segments of the chain. Before each, the response is adapted and the dictionary renewed."""

_MAX_SEGMENT_EVALUATIONS = 900
"""A segment ends early after this many regressions."""


def is_informative(Y: Float[np.ndarray, "n t"]) -> bool:
    """Whether these targets can be evidence for any group."""
    return len(Y) >= _MIN_ROWS and bool(np.ptp(Y, axis=0).any())


def create_library(table: Table, kernel: Kernel | None) -> ShapeLibrary:
    if kernel is None:
        return build_library(table, generate_default_shapes(table), MAX_ORDER)
    require_definite("select_variables", kernel, jnp.asarray(table.X, jnp.float32), Checks())
    max_order = 1 if is_additive(kernel, table.X.shape[1]) else MAX_ORDER
    return build_library(table, generate_kernel_shapes(table, kernel), max_order)


def compute_posterior(
    table: Table, kernel: Kernel | None = None, progress_callback: Callable[[], object] = bool
) -> Posterior:
    """The posterior given all rows of `table`. `kernel` is None for the default function space."""
    estimator, library = PosteriorEstimator(table.group_count), create_library(table, kernel)
    if len(library.values) and is_informative(table.Y):
        search = Search(table, library)
        chain = search.create_initial_chain()
        for index, sweep_count in enumerate(_BURN_IN_SWEEPS + _RECORDED_SWEEPS):
            if index:
                chain.response.adapt(search.rng, chain.regression)
            chain = search.renew_dictionary(chain)
            chain.statistics.store_gram_matrix()
            for _ in range(sweep_count):
                progress_callback()
                flip_ratios = chain.run_sweep()
                if index >= len(_BURN_IN_SWEEPS):
                    estimator.record_state(chain, flip_ratios)
                if chain.evaluation_count > _MAX_SEGMENT_EVALUATIONS:
                    break
    return estimator.summarise(table.required_groups)
