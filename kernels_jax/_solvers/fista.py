"""Accelerated proximal gradient (FISTA) for a convex quadratic plus any penalty with a prox."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PyTree

from .._linalg import safe_divide, tree_where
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

_CURVATURE_DECREASE, _CURVATURE_INCREASE, _MIN_CURVATURE = 0.96, 1.5, 1e-12
"""The factors on the Lipschitz estimate after an accepted and a rejected step, and its floor."""

_REQUIRED_REDUCTION, _MIN_STAGNANT_STEPS = 0.9, 50
"""A run has stagnated if its error has not fallen by this factor in the last half of its steps,
plus this many."""


class Point(NamedTuple):
    """`aux` is whatever else the oracle computed at x."""

    x: Array
    gradient: Array
    aux: PyTree[Array]


class _State(NamedTuple):
    point: Point
    previous: tuple[Array, Array]
    momentum: Float[Array, ""]
    curvature: Float[Array, ""]
    best: Point
    error: Float[Array, ""]
    stagnation: Stagnation
    steps: Int[Array, ""]
    history: Float[Array, " 128"]


def run_fista(
    oracle: Callable[[Array, PyTree[Array]], tuple[Array, PyTree[Array]]],
    prox: Callable[[Array, Array], Array],
    compute_error: Callable[[Point], Array],
    start: Array,
    aux: PyTree[Array],
    metric: Array,
    criteria: StoppingCriteria,
) -> tuple[Point, Info]:
    """FISTA with adaptive restarts and backtracking. It returns the point of least error.

    The gradient is affine, so at an extrapolated point it is a combination of known ones. One
    oracle call in each step thus serves the step, its line search and the termination test.

    Args:
        oracle: `oracle(x, aux)` is the quadratic's gradient, and a new `aux`.
        prox: `prox(v, step)` minimises penalty(x) + Σ (x − v)² / (2·step).
        compute_error: The measure of optimality that `criteria.tol` bounds.
        start: The first point.
        aux: The first `aux`.
        metric: The quadratic's relative curvature in each coordinate. Steps are its inverse.
        criteria: Stagnation ends the run only below `criteria.stagnation_tol`.
    """

    def step(s: _State) -> _State:
        is_first = s.steps < 0
        momentum = (1 + jnp.sqrt(1 + 4 * s.momentum**2)) / 2
        extrapolation_weight = (s.momentum - 1) / momentum
        current = s.point.x, s.point.gradient
        y, gradient = (
            a + extrapolation_weight * (a - b) for a, b in zip(current, s.previous, strict=True)
        )
        step_size = 1 / (s.curvature * metric)
        x = jnp.where(is_first, start, prox(y - step_size * gradient, step_size))
        point = Point(x, *oracle(x, s.point.aux))

        move = x - y
        observed_curvature = safe_divide(
            (move * (point.gradient - gradient)).sum(), (metric * move**2).sum()
        )
        is_accepted = is_first | (observed_curvature <= s.curvature)
        should_restart = is_first | ((metric * move * (x - s.point.x)).sum() < 0)
        increased = jnp.maximum(_CURVATURE_INCREASE * s.curvature, observed_curvature)
        curvature = jnp.where(is_accepted, _CURVATURE_DECREASE * s.curvature, increased)
        error, steps = compute_error(point), s.steps + 1
        is_best = is_first | (error < s.error)
        return _State(
            point=tree_where(is_accepted, point, s.point),
            previous=tree_where(is_accepted, current, s.previous),
            momentum=jnp.where(is_accepted, jnp.where(should_restart, 1, momentum), s.momentum),
            curvature=jnp.maximum(curvature, _MIN_CURVATURE),
            best=tree_where(is_best, point, s.best),
            error=jnp.where(is_best, error, s.error),
            stagnation=s.stagnation.update(error, _REQUIRED_REDUCTION),
            steps=steps,
            history=record_error(s.history, steps, error),
        )

    def get_info(s: _State) -> Info:
        has_stagnated = 2 * s.stagnation.step_count > s.steps + _MIN_STAGNANT_STEPS
        has_stagnated &= s.error <= criteria.stagnation_tol
        return create_info(criteria, s.steps, s.error, s.history, has_stagnated)

    def is_running(s: _State) -> Array:
        return ~get_info(s).converged & (s.steps < criteria.max_steps) & ~jnp.isnan(s.error)

    zero, one = jnp.zeros_like(start), jnp.ones((), start.dtype)
    point = Point(start, zero, aux)
    state = _State(
        point=point,
        previous=(start, zero),
        momentum=one,
        curvature=one,
        best=point,
        error=jnp.full_like(one, jnp.inf),
        stagnation=create_stagnation(one),
        steps=jnp.int32(-1),
        history=create_history(start.dtype),
    )
    end = iterate(is_running, step, state, lambda s: s.error)
    return end.best, get_info(end)
