"""Preconditioned conjugate gradients, which terminates on the true residual."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from .._linalg import get_epsilon, safe_divide, tree_where
from .progress import iterate
from .termination import (
    Info,
    Stagnation,
    StoppingCriteria,
    create_history,
    create_info,
    create_stagnation,
    record_error,
)

_TOL_MARGIN = 0.8
"""The recursive residual continues to this fraction of the tolerance, so the true one passes."""

_MAX_NOISE_FRACTION = 1 / 8
"""Whatever the rounding error, it continues to this fraction of `stagnation_tol`."""

_RESTART_REDUCTION = 0.5
"""A restart that does not reduce the true residual by this factor is the last."""

_MAX_WARM_START_RATIO = 100
"""The largest residual of a warm start, over that of zero. Large eigenvalues dominate it."""


class _State(NamedTuple):
    """With `is_verifying`, the next step computes the true residual and restarts from it."""

    x: Float[Array, "m t"]
    r: Float[Array, "n t"]
    r_increment: Float[Array, "n t"]
    p: Float[Array, "n t"]
    rz: Float[Array, " t"]
    error: Float[Array, " t"]
    stagnation: Stagnation
    is_verifying: Bool[Array, ""]
    is_terminated: Bool[Array, ""]
    reached_target: Bool[Array, " t"]
    steps: Int[Array, ""]
    history: Float[Array, " 128"]


def compute_column_norms(V: Float[Array, "n t"]) -> Float[Array, " t"]:
    return jnp.sqrt(jnp.square(V).sum(0))


def choose_start(
    rhs: Float[Array, "n t"], start: Array | None, compute_residual: Callable[[Array], Array]
) -> tuple[Float[Array, "n t"], Float[Array, "n t"]]:
    """The initial point and its residual: `start`, or zero where that is much better."""
    if start is None:
        return jnp.zeros_like(rhs), rhs
    residual = compute_residual(start)
    is_useful = compute_column_norms(residual) < _MAX_WARM_START_RATIO * compute_column_norms(rhs)
    return jnp.where(is_useful[None], start, 0), jnp.where(is_useful[None], residual, rhs)


def run_cg(
    residual_fn: Callable[[Array, Array], Array],
    rhs: Float[Array, "n t"],
    scale: Float[Array, " t"],
    precondition: Callable[[Array], Array],
    noise: Array | float,
    criteria: StoppingCriteria,
    output_map: Callable[[Array], Array] = lambda p: p,
    should_abandon: Callable[[Array], Array] | None = None,
) -> tuple[Float[Array, "m t"], Info]:
    """Solve H x = b for each column, starting from zero, for a positive definite H.

    Args:
        residual_fn: `residual_fn(v, c)` is H v − c·b, for c zero or one. Steps and verifications
            share one call, which halves what XLA compiles.
        rhs: b.
        scale: The denominator of each column's relative residual.
        precondition: An approximation to H⁻¹.
        noise: Rounding adds about noise·‖x‖ to a residual, so steps stop at that level.
        criteria: The tolerances and the step limit.
        output_map: A linear map that is applied to x and to the argument of `residual_fn`. It is
            applied to each step, not to their sum, so later steps correct its rounding error.
        should_abandon: Whether an x is of no use even if it converges. It then gets no restart.
    """
    tol, stagnation_tol = jnp.asarray(criteria.tol), criteria.stagnation_tol
    spread_tol = jnp.minimum(tol, jnp.maximum(tol * criteria.spread_ratio, get_epsilon(rhs)))
    # At rounding level, an error below this is not worth a restart.
    restart_tol = jnp.maximum(spread_tol, jnp.sqrt(tol * stagnation_tol) * criteria.spread_ratio)

    def compute_target(x: Array) -> Array:
        rounding_level = noise * safe_divide(compute_column_norms(x), scale)
        floor = jnp.minimum(rounding_level, _MAX_NOISE_FRACTION * stagnation_tol)
        return jnp.maximum(_TOL_MARGIN * spread_tol, floor)

    def step(s: _State) -> _State:
        z = precondition(s.r)
        rz = (s.r * z).sum(0)
        # The Polak–Ribière formula, which recovers if rounding error destroys conjugacy.
        p = z + jnp.maximum(safe_divide((s.r_increment * z).sum(0), s.rz), 0)[None] * s.p
        direction = output_map(p)
        Hv = residual_fn(jnp.where(s.is_verifying, s.x, direction), s.is_verifying.astype(p.dtype))
        curvature = (p * Hv).sum(0)
        reached_target = s.error <= compute_target(s.x)
        is_active = ~s.is_verifying & ~reached_target & (curvature > 0)
        step_size = jnp.where(is_active, safe_divide(rz, curvature), 0)[None]
        x = s.x + step_size * direction
        r = jnp.where(s.is_verifying, -Hv, s.r - step_size * Hv)
        error = safe_divide(compute_column_norms(r), scale)
        steps = s.steps + is_active.any().astype(s.steps.dtype)
        must_stop = (steps >= criteria.max_steps) | ~jnp.isfinite(error).all()
        # If the recursive residual reached its target, any excess in the true one is rounding.
        stagnation = s.stagnation.update(error, _RESTART_REDUCTION)
        is_accurate = error <= jnp.where(reached_target, restart_tol, spread_tol)
        is_finished = is_accurate | (stagnation.step_count > 0) | (error <= compute_target(x))
        if should_abandon is not None:
            is_finished |= should_abandon(x)
        is_inactive = ~is_active | (error <= compute_target(x))
        return _State(
            x=x,
            r=r,
            r_increment=r - s.r,
            p=p,
            rz=jnp.where(is_active, rz, 0),
            error=error,
            stagnation=tree_where(s.is_verifying, stagnation, s.stagnation),
            is_verifying=~s.is_verifying & (must_stop | is_inactive.all()),
            is_terminated=s.is_verifying & (must_stop | is_finished.all()),
            reached_target=reached_target,
            steps=steps,
            history=record_error(s.history, steps, error.max()),
        )

    zero, error = jnp.zeros_like(rhs), safe_divide(compute_column_norms(rhs), scale)
    start = _State(
        x=jnp.zeros_like(jax.eval_shape(output_map, zero)),
        r=rhs,
        r_increment=zero,
        p=zero,
        rz=jnp.zeros_like(error),
        error=error,
        stagnation=create_stagnation(error),
        is_verifying=jnp.array(False),
        is_terminated=jnp.array(False),
        reached_target=jnp.zeros(error.shape, bool),
        steps=jnp.int32(0),
        history=record_error(create_history(zero.dtype), 0, error.max()),
    )
    end = iterate(lambda s: ~s.is_terminated, step, start, lambda s: s.error.max())
    has_stagnated = end.is_terminated & (
        (end.steps < criteria.max_steps) | end.reached_target.all()
    )
    return end.x, create_info(criteria, end.steps, end.error.max(), end.history, has_stagnated)
