"""What `tune` needs to maximise a marginal likelihood."""

import math

import optax
from jax import Array
from jaxtyping import Float

from .._models.gaussian_process.result import GaussianProcess
from .._operators.execution import ExecutionConfig
from .problem import Problem

STEP_COUNT = 16
"""The steps on all rows that follow those on batches."""

OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.3, STEP_COUNT, 0.1), b1=0.5, b2=0.9)
"""For those steps. They can change a parameter by a factor of about 15."""

_STEP_TOL = 3e-3
"""The residual at which the error of the mean is far below the noise of the trace estimate."""


def compute_loss(problem: Problem) -> Float[Array, ""]:
    """The negative log marginal likelihood for each target value."""
    gp = problem.solve()
    assert isinstance(gp, GaussianProcess)
    options = {k: v for k, v in problem.options.items() if k in ("memory", "mesh", "backend")}
    count = gp.row_weights.sum() * math.prod(gp.y.shape[1:])
    return -gp.compute_log_marginal_likelihood(**options) / count


def relax_solver(problem: Problem) -> Problem:
    """The problem with the defaults that give a gradient soonest. No variances are needed."""
    profile = ExecutionConfig.from_options(data=problem.rows["X"]).profile
    if len(problem) <= profile.max_direct_size or problem.options.get("solver") == "direct":
        return problem
    return problem.replace_options(solver="cg", tol=problem.options.get("tol", _STEP_TOL))
