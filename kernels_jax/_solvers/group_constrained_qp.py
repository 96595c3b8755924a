"""Minimise ½cᵀGc + ½σ‖α‖² − αᵀy over c = (α, β), subject to ‖βₐ‖ ≤ radius for each column a.

c is laid out as (n, 1 + d), with α first. Proximal steps on β are cheap and usually sufficient.
If G is nearly singular they converge slowly, and interior-point Newton steps follow.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._linalg import get_epsilon, safe_divide, safe_sqrt, tree_where
from .._module import Module
from .fista import Point, run_fista
from .linear import PreparedSystem
from .progress import iterate
from .protocols import BlockScaling, LinearOperator
from .termination import (
    Info,
    Stagnation,
    StoppingCriteria,
    compute_relative_gap,
    create_info,
    record_error,
)

_MAX_NEWTON_STEPS = 80

_REQUIRED_REDUCTION, _MAX_STAGNANT_STEPS = 0.7, 5
"""Newton steps have stagnated if the gap does not fall by this factor in this many steps."""

_NEGLIGIBLE_BARRIER = 1e-3
"""A step counts as stagnant only once the barrier term is this fraction of the gap."""

_MIN_CENTERING, _MAX_CENTERING = 0.05, 0.8
"""The range of the centering parameter, which is (1 − last step size)²."""

_BOUNDARY_FRACTION = 0.95
"""A step goes at most this fraction of the distance to the boundary."""

_INITIAL_SLACK, _INITIAL_STEP_SIZE = 0.5, 0.5

_MIN_MULTIPLIER_RATIO = 2
"""The smallest multiplier that is distinguishable from zero, in units of ε·trace."""


class JetOperator(LinearOperator, Protocol):
    def apply(self, c: Float[Array, "n 1+d"], /) -> Float[Array, "n 1+d"]:
        """G c."""

    def compute_values(self, beta: Float[Array, "n d"], /) -> Float[Array, " n"]:
        """The α part of G(0, β)."""


class _NewtonState(NamedTuple):
    c: Float[Array, "n 1+d"]
    mu: Float[Array, " d"]
    slack: Float[Array, " d"]
    step_size: Float[Array, ""]
    best: Float[Array, "n 1+d"]
    newton_step_count: Int[Array, ""]
    stagnation: Stagnation
    info: Info


def compute_group_norms(beta: Float[Array, "n d"]) -> Float[Array, " d"]:
    """The norm of each column, with derivative zero at zero."""
    return safe_sqrt(jnp.square(beta).sum(0))


def join_coefficients(alpha: Array, beta: Array) -> Array:
    return jnp.concatenate([alpha[..., None], beta], -1)


class GroupConstrainedQP(Module):
    """The problem.

    Attributes:
        squared_spread: The sum of squares of the centered targets.
        traces: About the trace of G's diagonal block, for each column of β.
    """

    G: JetOperator
    y: Float[Array, " n"]
    squared_spread: Float[Array, ""]
    sigma: Float[Array, ""]
    radius: Float[Array, ""]
    traces: Float[Array, " d"]

    @property
    def min_multipliers(self) -> Float[Array, " d"]:
        return _MIN_MULTIPLIER_RATIO * get_epsilon(self.y) * self.traces

    def project(self, beta: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return beta * (self.radius / jnp.maximum(compute_group_norms(beta), self.radius))[None]

    def compute_gap(self, c: Float[Array, "n 1+d"], g: Float[Array, "n 1+d"]) -> Float[Array, ""]:
        """The relative duality gap, for a feasible c with g = G c."""
        residual, penalty = self.y - g[:, 0], self.radius * compute_group_norms(g[:, 1:]).sum()
        primal = residual @ residual + self.sigma * (2 * penalty + jnp.maximum((c * g).sum(), 0))
        slack = jnp.abs(penalty + (c[:, 1:] * g[:, 1:]).sum())
        gap = jnp.square(residual - self.sigma * c[:, 0]).sum() + 2 * self.sigma * slack
        return compute_relative_gap(gap, primal, self.squared_spread)

    def bound_objective(self, c: Float[Array, "n 1+d"]) -> Float[Array, ""]:
        """At the solution the primal objective is between σαᵀy and twice that."""
        return 2 * self.sigma * jnp.abs(c[:, 0] @ self.y)

    def build_scaling(self, beta: Array, mu: Array, ratio: Array) -> BlockScaling:
        """T = B^(−1/2), where B is σ on α, μₐ orthogonal to βₐ and μₐ/ratioₐ² along it."""
        diagonal = join_coefficients(self.sigma, jnp.maximum(mu, self.min_multipliers))
        directions = beta * safe_divide(1, compute_group_norms(beta))[None]
        return BlockScaling(
            jnp.tile(jax.lax.rsqrt(diagonal), len(beta)),
            join_coefficients(jnp.zeros_like(self.y), directions),
            join_coefficients(jnp.ones_like(self.sigma), ratio),
        )

    def run_proximal_gradient(
        self,
        ridge: PreparedSystem,
        start: Float[Array, "n 1+d"],
        criteria: StoppingCriteria,
        linear_criteria: StoppingCriteria,
    ) -> tuple[Float[Array, "n 1+d"], Info]:
        """FISTA on β. α is eliminated with `ridge`, which is G's α block over σ, plus I."""

        def oracle(beta: Array, aux: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            target = (self.y - self.G.compute_values(beta)) / self.sigma
            alpha = ridge.solve(target[:, None], linear_criteria, aux[0][:, None])[0][:, 0]
            g = self.G.apply(join_coefficients(alpha, beta))
            return g[:, 1:], (alpha, g[:, 0])

        def compute_error(p: Point) -> Array:
            c, g = join_coefficients(p.aux[0], p.x), join_coefficients(p.aux[1], p.gradient)
            return self.compute_gap(c, g)

        beta, aux = self.project(start[:, 1:]), (start[:, 0], self.y)
        prox, metric = lambda v, _: self.project(v), self.traces[None] / len(self.y)
        best, info = run_fista(oracle, prox, compute_error, beta, aux, metric, criteria)
        return join_coefficients(best.aux[0], best.x), info

    def run_interior_point(
        self,
        system: PreparedSystem,
        c: Float[Array, "n 1+d"],
        info: Info,
        criteria: StoppingCriteria,
        linear_criteria: StoppingCriteria,
    ) -> tuple[Float[Array, "n 1+d"], Info]:
        """Primal-dual Newton steps from c, with `system` rescaled. It returns the best point."""
        R = self.radius

        def step(s: _NewtonState) -> _NewtonState:
            beta, mu, slack = s.c[:, 1:], s.mu, s.slack
            feasible = join_coefficients(s.c[:, 0], self.project(beta))
            g, g_feasible = jax.vmap(self.G.apply)(jnp.stack([s.c, feasible]))
            error = self.compute_gap(feasible, g_feasible)

            squared_norms = jnp.square(compute_group_norms(beta) / R)
            infeasibility = (squared_norms - 1) / 2 + slack
            centering = jnp.clip((1 - s.step_size) ** 2, _MIN_CENTERING, _MAX_CENTERING)
            complementarity = centering * (mu * slack).mean() - mu * slack
            multipliers = mu + (complementarity + mu * infeasibility) / slack
            rhs = join_coefficients(self.y - self.sigma * s.c[:, 0], -multipliers[None] * beta) - g
            floored_mu = jnp.maximum(mu, self.min_multipliers)
            ratio = jax.lax.rsqrt(1 + mu / floored_mu * squared_norms / slack)
            T = self.build_scaling(beta, mu, ratio)
            d_c, linear_info = system.rescale(T).solve(T(rhs.reshape(-1, 1)), linear_criteria)
            d_c = T(d_c).reshape(s.c.shape)
            d_slack = -infeasibility - (beta * d_c[:, 1:]).sum(0) / R**2
            d_mu = (complementarity - mu * d_slack) / slack
            max_decrease = jnp.maximum(-d_mu / mu, -d_slack / slack).max()
            step_size = 1 / jnp.maximum(1, max_decrease / _BOUNDARY_FRACTION)

            steps = s.info.steps + 1 + linear_info.steps
            best, least = tree_where(
                error < s.info.error, (feasible, error), (s.best, s.info.error)
            )
            barrier = self.sigma * R**2 * (mu * slack).sum() / self.squared_spread
            increment = (barrier < _NEGLIGIBLE_BARRIER * least).astype(steps.dtype)
            increment = jnp.where(jnp.isfinite(error), increment, _MAX_STAGNANT_STEPS)
            history = record_error(s.info.recorded_errors, steps, least)
            return _NewtonState(
                c=s.c + step_size * d_c,
                mu=mu + step_size * d_mu,
                slack=slack + step_size * d_slack,
                step_size=step_size,
                best=best,
                newton_step_count=s.newton_step_count + 1,
                stagnation=s.stagnation.update(error, _REQUIRED_REDUCTION, increment),
                info=create_info(criteria, steps, least, history, steps < criteria.max_steps),
            )

        def is_running(s: _NewtonState) -> Array:
            return (
                (s.info.error > criteria.tol)
                & (s.info.steps < criteria.max_steps)
                & (s.newton_step_count < _MAX_NEWTON_STEPS)
                & (s.stagnation.step_count < _MAX_STAGNANT_STEPS)
            )

        mu = compute_group_norms(self.G.apply(c)[:, 1:]) / R
        start = _NewtonState(
            c=c,
            mu=mu + mu.mean() + self.min_multipliers,
            slack=jnp.full_like(mu, _INITIAL_SLACK),
            step_size=jnp.full_like(R, _INITIAL_STEP_SIZE),
            best=c,
            newton_step_count=jnp.int32(0),
            stagnation=Stagnation(info.error, jnp.int32(0)),
            info=info,
        )
        end = iterate(is_running, step, start, lambda s: s.info.error, has_costly_steps=True)
        return end.best, end.info
