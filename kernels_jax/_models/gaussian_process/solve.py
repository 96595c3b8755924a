"""The jitted core of a fit: the posterior's factor or preconditioner, and the mean."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from ..._operators.execution import ExecutionConfig, pad_rows
from ..._solvers.termination import Info, is_usable
from ..config import SolverConfig
from ..data import ValueData
from ..fit import as_columns, get_row_weights
from ..linear import run_linear_fit
from ..objective import FitArguments
from .exact import build_exact_posterior
from .model import Model, Posterior
from .sparse import build_sparse_posterior

type _Solution = tuple[Float[Array, "m *outputs"], Posterior, Float[Array, ""]]
"""The coefficients of the mean, the posterior, and `GaussianProcess.validity`."""

type _Previous = tuple[Posterior, Float[Array, "k ..."]] | None
"""The posterior of the first k rows, and any array of k rows."""


def build_posterior(model: Model, config: SolverConfig) -> Posterior:
    return (
        build_sparse_posterior(model) if model.is_sparse else build_exact_posterior(model, config)
    )


def _solve(
    execution: ExecutionConfig, arguments: FitArguments, previous: _Previous, config: SolverConfig
) -> tuple[_Solution, Info]:
    kernel, data, regularisers, centers, (start, *_) = arguments
    assert isinstance(data, ValueData)
    weights, noise_variance = get_row_weights(data.weights, data.X), regularisers["noise_variance"]
    fields = (
        data.X,
        as_columns(data.y),
        weights,
        noise_variance,
        data.X if centers is None else centers,
    )
    model = Model(kernel, *fields, centers is not None, execution)
    if previous is None:
        posterior = build_posterior(stop_gradient(model), config)
    elif count := len(weights) - len(previous[1]):
        posterior = previous[0].append_rows(stop_gradient(model), config, count)
    else:
        posterior = previous[0]
    start = None if start is None else pad_rows(as_columns(start), len(weights), "constant")
    coef, info = posterior.solve_mean(model, config, start)
    validity = jnp.where(is_usable(info, config.criteria), jnp.ones((), coef.dtype), np.nan)
    return (coef.reshape(len(coef), *data.output_shape), posterior, validity), info


def solve_posterior(
    caller: str,
    execution: ExecutionConfig,
    arguments: FitArguments,
    config: SolverConfig,
    previous: _Previous,
) -> tuple[_Solution, Info]:
    def resume_from(solution: _Solution) -> tuple[FitArguments, _Previous]:
        coef, posterior, _ = solution
        return arguments._replace(init=(coef, None)), (posterior, coef)

    options = {
        "entry_count": arguments.entry_count,
        "resume_from": resume_from if arguments.centers is None else None,
    }
    return run_linear_fit(caller, execution, config, _solve, arguments, previous, **options)  # type: ignore[arg-type]
