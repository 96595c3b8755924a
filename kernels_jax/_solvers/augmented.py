"""The augmented system of regularised least squares, for derivatives of its solution.

The unknowns are the coefficients x and the residuals ρ, stacked. With D = T², the matrix is

    J = [[I, D Aᵀw], [−A, I]]

Eliminating ρ gives the normal equations. Their rounding error, multiplied by the large mean of y,
can exceed a derivative. Iterative refinement on J removes it, and needs no higher precision.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from .._linalg import get_epsilon
from .._module import Module
from .least_squares import NormalEquations
from .termination import (
    Info,
    StoppingCriteria,
    StopReason,
    create_history,
    create_info,
)

_MAX_SOLVES, _MAX_CONTRACTION = 4, 0.5
"""Refinement ends after this many solves, or after one whose relative residual is larger."""

_CORRECTION_TOL = 1e-2
"""The relative residual that each later solve aims at."""

type _Pair = tuple[Float[Array, "m t"], Float[Array, "n t"]]


class _State(NamedTuple):
    """`info.error` is the product of the relative residuals of the solves."""

    solution: _Pair
    info: Info
    solve_count: Int[Array, ""]
    is_running: Bool[Array, ""]


def _refine(
    solve: Callable[[_Pair, StoppingCriteria], tuple[_Pair, Info]],
    multiply: Callable[[_Pair], _Pair],
    B: _Pair,
    criteria: StoppingCriteria,
) -> tuple[Array, Info]:
    tol = jnp.asarray(criteria.tol)
    target = jnp.maximum(tol * criteria.spread_ratio, get_epsilon(B[0]))

    def step(s: _State) -> _State:
        is_first = eqxi.unvmap_max(s.solve_count) == 0
        subtract_product = lambda: jax.tree.map(jnp.subtract, B, multiply(s.solution))
        residual = jax.lax.cond(is_first, lambda: B, subtract_product)
        inner_tol = jnp.where(is_first, tol, _CORRECTION_TOL)
        inner_criteria = StoppingCriteria(inner_tol, criteria.stagnation_tol, criteria.max_steps)
        correction, info = solve(residual, inner_criteria)
        solution = jax.tree.map(jnp.add, s.solution, correction)
        error, solve_count = s.info.error * info.error, s.solve_count + 1
        has_steps_left = info.stop_reason != int(StopReason.MAX_STEPS)
        can_improve = has_steps_left & (info.error < _MAX_CONTRACTION) & (solve_count < _MAX_SOLVES)
        steps = s.info.steps + info.steps
        info = create_info(criteria, steps, error, info.recorded_errors, has_steps_left)
        is_running = can_improve & (error > target)
        return _State(solution, info, solve_count, is_running)

    dtype = B[0].dtype
    info = create_info(criteria, 0, jnp.ones((), dtype), create_history(dtype), False)
    zero = jax.tree.map(jnp.zeros_like, B)
    start = _State(zero, info, jnp.int32(0), jnp.array(True))
    end = jax.lax.while_loop(lambda s: s.is_running, step, start)
    return jnp.concatenate(end.solution), end.info


class AugmentedSystem(Module):
    normal: NormalEquations

    def _split(self, B: Float[Array, "m+n t"]) -> _Pair:
        size = len(self.normal.T.diagonal)
        return B[:size], B[size:]

    def _apply_corner(self, rho: Float[Array, "n t"]) -> Float[Array, "m t"]:
        """D Aᵀw ρ."""
        T, A, w = self.normal.T, self.normal.A, self.normal.weights[:, None]
        return T(T(A.matmul_transposed(w * rho)))

    def _apply_corner_transposed(self, x: Float[Array, "m t"]) -> Float[Array, "n t"]:
        T, A, w = self.normal.T, self.normal.A, self.normal.weights[:, None]
        return w * A.matmul(T(T(x)))

    def solve_weighted(
        self, B: Float[Array, "m+n t"], criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Float[Array, "m+n t"], Info]:
        """Solve J z = b."""
        A = self.normal.A

        def solve(b: _Pair, criteria: StoppingCriteria) -> tuple[_Pair, Info]:
            rhs = b[0] - self._apply_corner(b[1])
            x, info = self.normal.solve_weighted(rhs, criteria, is_singular)
            return (x, b[1] + A.matmul(x)), info

        def multiply(z: _Pair) -> _Pair:
            return z[0] + self._apply_corner(z[1]), z[1] - A.matmul(z[0])

        return _refine(solve, multiply, self._split(B), criteria)

    def solve_weighted_transposed(
        self, B: Float[Array, "m+n t"], criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Float[Array, "m+n t"], Info]:
        """Solve Jᵀ z = b."""
        A = self.normal.A

        def solve(b: _Pair, criteria: StoppingCriteria) -> tuple[_Pair, Info]:
            rhs = b[0] + A.matmul_transposed(b[1])
            x, info = self.normal.solve_weighted_transposed(rhs, criteria, is_singular)
            return (x, b[1] - self._apply_corner_transposed(x)), info

        def multiply(z: _Pair) -> _Pair:
            top = z[0] - A.matmul_transposed(z[1])
            return top, z[1] + self._apply_corner_transposed(z[0])

        return _refine(solve, multiply, self._split(B), criteria)
