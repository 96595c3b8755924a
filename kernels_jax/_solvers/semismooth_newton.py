"""Minimise ½‖A x − y‖² + P(x), for a convex P given by its proximal map.

Kernel matrices are so ill-conditioned that proximal gradient alone takes tens of thousands of
steps. Where a dense block fits, proximal-point steps come first, each solved by semismooth
Newton on its dual. Their iterates are outputs of the prox too, so zeros are exact.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array
from jaxtyping import Bool, Float, Int

from .._linalg import get_epsilon, safe_divide, tree_where
from .._module import Module
from .fista import Point, run_fista
from .progress import iterate
from .protocols import LinearOperator
from .termination import (
    Info,
    Stagnation,
    StoppingCriteria,
    compute_relative_gap,
    create_history,
    create_info,
    create_stagnation,
    record_error,
)

_PROX_NEWTON_STEPS = 16
"""The scalar Newton steps that evaluate the prox of |x|^q."""

_MAX_INNER_STEPS, _INNER_TOL, _INNER_ROUNDING_LEVEL = 12, 1e-4, 10
"""The Newton steps in a proximal-point step end at this count, or with a squared residual of this
fraction of ‖Δx‖²/s, or with a residual of this many ε·‖y‖."""

_BACKTRACKING_FACTOR, _LINE_SEARCH_POINTS, _MAX_OVERSHOOT = 0.6, 24, 1.1
"""The step sizes of the line search, and the largest accepted increase of the slope over its
initial magnitude."""

_PROX_ROUNDING_LEVEL = 8
"""The rounding error of the prox, in units of ε times its argument."""

_INITIAL_PROX_STEP, _MAX_PROX_STEP = 1e3, 0.3
"""The first proximal-point step s, in units of 1/‖A‖², and the largest, in units of 1/(ε‖A‖²)."""

_FAST_GROWTH, _SLOW_GROWTH, _FAILURE_DECREASE = 6, 1.5, 8
"""s grows by these factors after a solved and an unsolved step, and shrinks by this after NaN."""

_REQUIRED_REDUCTION, _MAX_STAGNANT_STEPS, _ACCEPTABLE_STEP_WEIGHT = 0.9, 24, 3
"""The run has stagnated if the gap does not fall by this factor in this many steps. Below
`stagnation_tol` each step counts several times."""

_MAX_SUPPORT_FRACTION = 0.95
"""A working set is too small once the support fills this fraction of it."""

_INACTIVE_PRIORITY, _PRIORITY_EXPONENT = 1e-3, 16
"""A column that satisfies its optimality condition is sampled with this weight, times the ratio
of its gradient to the threshold to this power."""

_POWER_STEPS, _MIN_CURVATURE = 4, 1e-20


class Penalty(Module):
    @abc.abstractmethod
    def prox(self, v: Float[Array, " n"], step: Array) -> Float[Array, " n"]:
        """The x that minimises step·P(x) + ½‖x − v‖²."""

    def compute_gap(self, x: Array, r: Array, u: Array, residual: Array, step: Array) -> Array:
        """Twice the suboptimality of x, given residual = y − A x and a dual r with u = Aᵀr.

        Without P's values this is an estimate, from the length of a proximal gradient step.
        """
        stepped = self.prox(x + step * u, step)
        slack = jnp.linalg.norm(stepped - x) / step * jnp.linalg.norm(stepped)
        return jnp.square(residual - r).sum() + 2 * slack

    def bound_objective(self, x: Array, residual: Array, y: Array) -> Array:
        """Twice the objective, or without P's values ‖y‖²."""
        return y @ y


class PowerPenalty(Penalty):
    """P(x) = Σ cⱼ|xⱼ|^q, for 1 ≤ q < 2."""

    c: Float[Array, " n"]
    q: float = eqx.field(static=True)

    def prox(self, v: Array, step: Array) -> Array:
        threshold, magnitude = step * self.c * self.q, jnp.abs(v)
        if self.q == 1:
            return jnp.where(magnitude > threshold, v - threshold * jnp.sign(v), 0)
        # In z = |x|^(q−1) the equation z^p + threshold·z = |v| is convex, so Newton is monotone.
        p, magnitude = 1 / (self.q - 1), jnp.where(v == 0, 1, magnitude)

        def take_newton_step(z: Array, magnitude: Array) -> Array:
            return z - (z**p + threshold * z - magnitude) / (p * z ** (p - 1) + threshold)

        # At the root, the derivative of one more Newton step is that of the root.
        constant = jax.lax.stop_gradient(magnitude)
        z = jnp.minimum(constant / threshold, constant ** (1 / p))
        z = jax.lax.fori_loop(0, _PROX_NEWTON_STEPS, lambda _, z: take_newton_step(z, constant), z)
        return jnp.sign(v) * take_newton_step(z, magnitude) ** p

    def _evaluate(self, x: Array) -> Array:
        return (self.c * jnp.abs(x) ** self.q).sum()

    def compute_gap(self, x: Array, r: Array, u: Array, residual: Array, step: Array) -> Array:
        """Twice the duality gap."""
        ratio = jnp.abs(u) / (self.q * self.c)
        exponent = 1 if self.q == 1 else self.q / (self.q - 1)

        def compute_scaled_gap(scale: Array | float) -> Array:
            conjugate = (self.q - 1) * (self.c * (scale * ratio) ** exponent).sum()
            slack = jnp.abs(self._evaluate(x) + conjugate - scale * u @ x)
            return jnp.square(residual - scale * r).sum() + 2 * slack

        feasible_gap = compute_scaled_gap(1 / jnp.maximum(1, ratio.max()))
        return feasible_gap if self.q == 1 else jnp.fmin(feasible_gap, compute_scaled_gap(1.0))

    def bound_objective(self, x: Array, residual: Array, y: Array) -> Array:
        return residual @ residual + 2 * self._evaluate(x)


class _ProximalStep(NamedTuple):
    x: Float[Array, " m"]
    r: Float[Array, " n"]
    newton_step_count: Int[Array, ""]
    is_solved: Bool[Array, ""]


def _take_proximal_step(
    A: Float[Array, "n m"], y: Array, prox: Callable[[Array], Array], x: Array, r: Array, s: Array
) -> _ProximalStep:
    """One proximal-point step from x, by solving r − y + A·prox(x + s·Aᵀr) = 0 for r."""
    eps = get_epsilon(A)

    def take_newton_step(state: _ProximalStep) -> _ProximalStep:
        r = state.r
        v = x + s * (r @ A)
        current, jacobian = jax.linearize(prox, v)
        gradient = r - y + A @ current
        hessian = s * jax.vmap(jacobian)(A) @ A.T + jnp.eye(len(A), dtype=A.dtype)
        factor = jax.lax.linalg.cholesky(hessian, symmetrize_input=False)
        d_r = -jsl.cho_solve((factor, True), gradient)
        d_u = d_r @ A
        # The dual is convex, so its slope along d_r increases. Stop about where it is zero.
        sizes = _BACKTRACKING_FACTOR ** jnp.arange(_LINE_SEARCH_POINTS, dtype=A.dtype)
        compute_increase = lambda t: t * d_r @ d_r + d_u @ (prox(v + t * s * d_u) - current)
        is_accepted = jax.vmap(compute_increase)(sizes) <= -_MAX_OVERSHOOT * (d_r @ gradient)
        step_size = jnp.where(is_accepted, sizes, sizes[-1]).max()
        tol = _INNER_TOL * jnp.square(current - x).sum() / s
        tol += (_INNER_ROUNDING_LEVEL * eps) ** 2 * (y @ y)
        # A long step amplifies the prox's rounding error, which its linearisation avoids.
        d_v = step_size * s * d_u
        exact, linearised = prox(v + d_v), current + jacobian(d_v)
        agrees = jnp.abs(linearised - exact) <= _PROX_ROUNDING_LEVEL * eps * jnp.abs(v)
        return _ProximalStep(
            jnp.where(agrees & (exact != 0), linearised, exact),
            r + step_size * d_r,
            state.newton_step_count + 1,
            gradient @ gradient <= tol,
        )

    start = _ProximalStep(x, r, jnp.int32(0), jnp.array(False))
    is_running = lambda s: ~s.is_solved & (s.newton_step_count < _MAX_INNER_STEPS)
    return iterate(is_running, take_newton_step, start)


class _State(NamedTuple):
    """r is the dual point, u = Aᵀr, and s is the proximal-point step."""

    x: Float[Array, " n"]
    r: Float[Array, " n"]
    u: Float[Array, " n"]
    s: Float[Array, ""]
    best: Float[Array, " n"]
    stagnation: Stagnation
    info: Info


class PenalisedLeastSquares(Module):
    """The problem with A = diag(left)·K·diag(right).

    Attributes:
        squared_spread: The sum of squares of the centered targets.
    """

    K: LinearOperator
    left: Float[Array, " n"]
    right: Float[Array, " n"]
    y: Float[Array, " n"]
    squared_spread: Float[Array, ""]
    penalty: Penalty

    def multiply(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        return self.left * self.K.matmul((self.right * x)[:, None])[:, 0]

    def multiply_transposed(self, r: Float[Array, " n"]) -> Float[Array, " n"]:
        return self.right * self.K.matmul_transposed((self.left * r)[:, None])[:, 0]

    def estimate_curvature(self) -> Float[Array, ""]:
        """About ‖A‖², by power iteration."""

        def step(_: Array, v: Array) -> Array:
            return self.multiply_transposed(self.multiply(v * safe_divide(1, jnp.linalg.norm(v))))

        # Irregular and with a nonzero mean, so that it overlaps the leading singular vector.
        start = jnp.cos(jnp.arange(len(self.right), dtype=self.y.dtype) ** 2) + 0.5
        end = jax.lax.fori_loop(0, _POWER_STEPS, step, start)
        return jnp.maximum(jnp.linalg.norm(end), _MIN_CURVATURE)

    def _compute_error(self, x: Array, r: Array, u: Array, residual: Array, step: Array) -> Array:
        gap = self.penalty.compute_gap(x, r, u, residual, step)
        objective = self.penalty.bound_objective(x, residual, self.y)
        return compute_relative_gap(gap, objective, self.squared_spread)

    def _take_step(self, state: _State, width: int, sampling_keys: Array) -> _ProximalStep:
        x, r, s = state.x, state.r, state.s
        if width == len(x):
            A = self.left[:, None] * self.K.materialise() * self.right[None]
            return _take_proximal_step(A, self.y, lambda v: self.penalty.prox(v, s), x, r, s)
        # ℓ¹ only. The working set is the support and a random sample of the nearly active
        # columns, since the most nearly active ones are highly correlated.
        assert isinstance(self.penalty, PowerPenalty)
        ratio = jnp.abs(state.u) / self.penalty.c
        weight = jnp.where(ratio > 1, 1, _INACTIVE_PRIORITY * ratio**_PRIORITY_EXPONENT) * ratio
        priority = weight / jnp.roll(sampling_keys, state.info.steps)
        indices = jax.lax.top_k(jnp.where(x == 0, priority, jnp.inf), width)[1]
        columns = self.left[:, None] * self.K.get_columns(indices) * self.right[indices][None]
        Q, R = jnp.linalg.qr(columns)
        y, penalty = self.y @ Q, PowerPenalty(self.penalty.c[indices], 1)
        step = _take_proximal_step(R, y, lambda v: penalty.prox(v, s), x[indices], r @ Q, s)
        x = jnp.zeros_like(x).at[indices].set(step.x)
        return step._replace(x=x, r=self.y + Q @ (step.r - y))

    def run_proximal_point(
        self,
        start: Float[Array, " n"],
        width: int,
        curvature: Float[Array, ""],
        sampling_keys: Float[Array, " n"],
        criteria: StoppingCriteria,
    ) -> tuple[Float[Array, " n"], Info]:
        """Proximal-point steps on `width` columns at a time."""
        max_step = _MAX_PROX_STEP / (get_epsilon(start) * curvature)

        def step(state: _State) -> _State:
            x, r, newton_step_count, is_solved = self._take_step(state, width, sampling_keys)
            u, steps = self.multiply_transposed(r), state.info.steps + newton_step_count
            error = self._compute_error(x, r, u, self.y - self.multiply(x), state.s)
            is_best, failed = error < state.info.error, ~jnp.isfinite(error)
            best, least = tree_where(is_best, (x, error), (state.best, state.info.error))
            grown = jnp.where(is_solved, _FAST_GROWTH * state.s, _SLOW_GROWTH * state.s)
            s = jnp.where(failed, state.s / _FAILURE_DECREASE, jnp.minimum(grown, max_step))
            increment = jnp.where(least <= criteria.stagnation_tol, _ACCEPTABLE_STEP_WEIGHT, 1)
            stagnation = state.stagnation.update(error, _REQUIRED_REDUCTION, increment)
            history = record_error(state.info.recorded_errors, steps, least)
            has_stagnated = stagnation.step_count >= _MAX_STAGNANT_STEPS
            info = create_info(criteria, steps, least, history, has_stagnated)
            return _State(*tree_where(failed, state[:3], (x, r, u)), s, best, stagnation, info)

        def is_running(state: _State) -> Array:
            is_full = jnp.count_nonzero(state.x) > int(_MAX_SUPPORT_FRACTION * width)
            return (
                ~state.info.converged
                & (state.stagnation.step_count < _MAX_STAGNANT_STEPS)
                & (state.info.steps < criteria.max_steps)
                & (jnp.asarray(criteria.tol) > 0)
                & ~((width < len(start)) & is_full & (state.s >= max_step))
            )

        r, stagnation = self.y - self.multiply(start), create_stagnation(curvature)
        info = create_info(criteria, 0, stagnation.reference_error, create_history(r.dtype), False)
        s = _INITIAL_PROX_STEP / curvature
        state = _State(start, r, self.multiply_transposed(r), s, start, stagnation, info)
        end = iterate(is_running, step, state, lambda s: s.info.error, has_costly_steps=True)
        return end.best, end.info

    def run_proximal_gradient(
        self, start: Float[Array, " n"], curvature: Float[Array, ""], criteria: StoppingCriteria
    ) -> tuple[Float[Array, " n"], Info]:
        def oracle(x: Array, _: Array) -> tuple[Array, Array]:
            residual = self.y - self.multiply(x)
            return -self.multiply_transposed(residual), residual

        def compute_error(p: Point) -> Array:
            return self._compute_error(p.x, p.aux, -p.gradient, p.aux, 1 / curvature)

        prox = self.penalty.prox
        best, info = run_fista(oracle, prox, compute_error, start, self.y, curvature, criteria)
        return best.x, info
