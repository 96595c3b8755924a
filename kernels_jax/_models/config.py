"""The solver options that every fit takes, and the check of its outcome."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float

from .._checks import arrays
from .._checks.runtime import ConvergenceError
from .._kernels.properties import require_finite_derivatives
from .._module import Module, is_traced, is_under_jit
from .._operators.execution import ExecutionConfig
from .._operators.inputs import Inputs
from .._solvers import progress
from .._solvers.implicit import TangentSolveConfig
from .._solvers.linear import SolverName
from .._solvers.termination import Info, StoppingCriteria, StopReason, is_usable

type Tolerances = dict[int, tuple[float, float]]
"""`tol` and `stagnation_tol`, by the bytes in a float."""

RESIDUAL_TOLERANCES: Tolerances = {4: (1e-4, 2e-2), 8: (1e-10, 1e-4)}
GAP_TOLERANCES: Tolerances = {4: (2e-5, 5e-3), 8: (1e-11, 1e-6)}

MAX_LINEAR_STEPS, MAX_PROXIMAL_STEPS = 5000, 50_000
"""The defaults for `max_steps`."""

MAX_STEP_LIMIT = 2**30
"""Step counts are int32, so a larger `max_steps` is reduced to this."""

_MIN_SAMPLING_KEY = 1e-9
"""Added to exponential draws, which are divisors."""

_TILES_PER_POLL, _MIN_POLL_COUNT = 16, 128
"""A loop first polls the host after the work of this many tiles. A fit whose step limit allows
fewer than this many polls takes seconds at most, and is not monitored."""

_MIN_STEP_ENTRIES = 2**13
"""The fixed cost of a step, in kernel entries."""


def create_criteria(
    tol: float, stagnation_tol: float, steps: ArrayLike, dtype: DTypeLike
) -> StoppingCriteria:
    tolerances = np.array(tol, dtype), np.array(stagnation_tol, dtype)
    return StoppingCriteria(*tolerances, steps, np.ones((), dtype))


def create_linear_criteria(dtype: DTypeLike) -> StoppingCriteria:
    tolerances = RESIDUAL_TOLERANCES[np.dtype(dtype).itemsize]
    return create_criteria(*tolerances, np.int32(MAX_LINEAR_STEPS), dtype)


def draw_exponential_keys(key: Array | None, n: int) -> Float[Array, " n"]:
    """Exponential draws for sampling rows. With no key they are constants, so no RNG compiles."""
    if key is None:
        draws = np.random.default_rng(0).standard_exponential(n, np.float32) + _MIN_SAMPLING_KEY
        # XLA would otherwise sort them as it compiles, which takes minutes.
        return jax.lax.optimization_barrier(jnp.asarray(draws))
    return jax.random.exponential(key, (n,), np.float32) + _MIN_SAMPLING_KEY


class SolverConfig(Module):
    """The options, in the form that a jitted core takes.

    Attributes:
        criteria: For the fit.
        linear_criteria: For linear solves inside the fit and inside its derivatives.
        is_valid: Whether the checks of traced input pass.
        can_use_float64: Whether a float32 program includes the steps that run in float64.
    """

    criteria: StoppingCriteria
    linear_criteria: StoppingCriteria
    is_valid: Bool[ArrayLike, ""]
    key: Array | None
    solver: SolverName = eqx.field(static=True)
    throw: bool = eqx.field(static=True)
    can_use_float64: bool = eqx.field(static=True)

    def replace(self, **changes: Any) -> "SolverConfig":
        return dataclasses.replace(self, **changes)

    def draw_keys(self, n: int) -> Float[Array, " n"]:
        return draw_exponential_keys(self.key, n)

    def build_tangent_config(
        self,
        execution: ExecutionConfig,
        info: Info,
        *,
        is_singular: bool,
        spread_ratio: ArrayLike = 1.0,
    ) -> TangentSolveConfig:
        is_valid = is_usable(info, self.criteria) & self.is_valid
        criteria = self.linear_criteria._replace(spread_ratio=spread_ratio)
        return TangentSolveConfig(criteria, is_valid, is_singular, self.throw, execution)


def check_key(key: object) -> Array:
    if not isinstance(key, jax.Array):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), but is {key!r}.")
    return key


def build_solver_config(
    inputs: Inputs,
    tol: ArrayLike | None,
    max_steps: int | None,
    throw: bool,
    solver: SolverName,
    key: Array | None,
    *,
    uses_gap: bool = False,
) -> SolverConfig:
    """Call this after the other checks. With `uses_gap`, the tolerance is on a duality gap."""
    if solver not in ("auto", "direct", "cg"):
        raise ValueError(f"solver must be 'auto', 'direct' or 'cg', but is {solver!r}.")
    if key is not None:
        check_key(key)
    if throw:
        require_finite_derivatives(inputs.kernel, inputs.X, inputs.checks)
    dtype = inputs.dtype
    criteria = linear_criteria = create_linear_criteria(dtype)
    if uses_gap:
        step_limit = np.int32(MAX_PROXIMAL_STEPS)
        criteria = create_criteria(*GAP_TOLERANCES[dtype.itemsize], step_limit, dtype)
    if tol is not None:
        tol = arrays.cast_array(arrays.check_shape("tol", tol, ()), dtype)
        inputs.checks.require_positive("tol", tol, or_zero=True)
        criteria = criteria._replace(tol=tol, stagnation_tol=tol)
    if is_traced(max_steps):
        criteria = criteria._replace(max_steps=jnp.asarray(max_steps).astype(np.int32))
    elif max_steps is not None:
        step_limit = np.int32(min(arrays.check_integer("max_steps", max_steps), MAX_STEP_LIMIT))
        criteria = criteria._replace(max_steps=step_limit)
    return SolverConfig(
        criteria=criteria,
        linear_criteria=linear_criteria if uses_gap else criteria,
        is_valid=inputs.checks.is_satisfied,
        key=key,
        solver=solver,
        throw=bool(throw),
        can_use_float64=dtype.itemsize == 4 and (tol is None or not uses_gap),
    )


def run_interruptibly[T](
    caller: str,
    execution: ExecutionConfig,
    config: SolverConfig,
    entry_count: int,
    solve: Callable[[], T],
) -> T:
    """Call `solve`, which evaluates `entry_count` kernel entries in each step.

    Outside jit, a solve that could run long shows progress and stops on Ctrl-C.
    """
    max_steps: Any = config.criteria.max_steps
    # A small `max_steps` must select the same program as the default does.
    step_limit = max(MAX_LINEAR_STEPS, 0 if is_traced(max_steps) else int(max_steps))
    poll_entries = _TILES_PER_POLL * execution.profile.max_tile_entries
    steps_per_poll = poll_entries / max(entry_count, _MIN_STEP_ENTRIES)
    is_short = step_limit < _MIN_POLL_COUNT * steps_per_poll
    if is_short or is_under_jit() or not progress.can_monitor():
        return solve()
    axis_names = () if execution.mesh is None else execution.mesh.axis_names
    polling = progress.Polling(max(1, int(steps_per_poll)), axis_names)
    return progress.run_monitored(caller, polling, solve)


def _describe_failure(info: Info, criteria: StoppingCriteria) -> str:
    reason = StopReason(int(np.max(info.stop_reason)))
    status = (
        f"after {np.max(info.steps)} steps the relative residual or gap is "
        f"{np.max(info.error):.2g}, with tol={criteria.tol:.2g}"
    )
    if reason == StopReason.NON_FINITE:
        status = "the kernel returned NaN, or rounding error made a matrix singular"
    if reason == StopReason.INACCURATE:
        status = (
            "the rounding error of float32 predictions exceeds 1% of the standard deviation of y; "
            "if y has a large mean, subtract it"
        )
    return f" ({reason.name}): {status}"


def check_convergence[T](
    caller: str,
    regulariser: str,
    result: T,
    info: Info,
    inputs: Inputs,
    config: SolverConfig,
    execution: ExecutionConfig,
    hint: str = "",
) -> tuple[T, Info]:
    """Raise if the solve or a check of traced input failed. With `throw=False`, mark the result."""
    checks = inputs.checks
    if not config.throw:
        if not checks.pending:
            return result, info
        result = jax.tree.map(lambda x: jnp.where(config.is_valid, x, np.nan), result)
        return result, info.override(~jnp.asarray(config.is_valid), StopReason.INVALID_INPUT)

    has_converged = not is_traced(info.converged) and bool(np.asarray(info.converged).all())
    precision = "use float64 (jax_enable_x64), " if inputs.dtype.itemsize == 4 else ""
    checks.require(
        has_converged or is_usable(info, config.criteria).all(),
        f"{caller} did not converge{{}}. Use a larger {regulariser}, {precision}raise max_steps "
        f"or tol, or pass throw=False to get the last iterate.{hint}",
        lambda: _describe_failure(info, config.criteria),
        ConvergenceError,
    )
    return jax.tree.map(lambda x: checks.enforce(x, execution.mesh), result), info
