"""Quadratic forms and the log determinant of B = T G T + I, by preconditioned CG.

Both are Gauss quadratures, whose error is of second order in the residual. So these iterations
stop on a bound of rᵀB⁻¹r, much earlier than a solve does.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from .._linalg import dot, safe_divide
from .linear import NystromSystem
from .progress import iterate

_SHIFTS = np.exp(np.arange(-20.0, 21.0))
"""The nodes s of the trapezoidal rule in log s for log λ = ∫ (1/(1 + s) − 1/(λ + s)) ds. Its error
is below 1e-5 for eigenvalues λ of the preconditioned matrix between 1e-3 and 1e3."""


class Quadrature(NamedTuple):
    """For each column b, with M = P^(−1/2) B P^(−1/2) and v = P^(−1/2) b.

    Attributes:
        solution: The iterate for B⁻¹b.
        preconditioned: P⁻¹b.
        log_form: The Lanczos estimate of vᵀ log(M) v.
        converged: Whether every column reached its tolerance.
    """

    solution: Float[Array, "n t"]
    preconditioned: Float[Array, "n t"]
    log_form: Float[Array, " t"]
    converged: Bool[Array, ""]


class _Resolvent(NamedTuple):
    """e₁ᵀ(L + s)⁻¹e₁ for the Lanczos matrix L and each shift s, by the stationary qd transform.

    It is updated from the CG coefficients, so L is never stored or diagonalised.
    """

    value: Float[Array, "shifts t"]
    offset: Float[Array, "shifts t"]
    numerator: Float[Array, "shifts t"]

    def update(self, step_size: Float[Array, " t"], beta: Float[Array, " t"]) -> "_Resolvent":
        ratio = 1 / (1 + step_size[None] * self.offset)
        return _Resolvent(
            self.value + self.numerator * step_size[None] * ratio,
            _SHIFTS.astype(beta.dtype)[:, None] + self.offset * beta[None] * ratio,
            self.numerator * beta[None] * jnp.square(ratio),
        )


class _State(NamedTuple):
    x: Float[Array, "n t"]
    r: Float[Array, "n t"]
    p: Float[Array, "n t"]
    rz: Float[Array, " t"]
    form: Float[Array, " t"]
    excess: Float[Array, " t"]
    resolvent: _Resolvent
    steps: Int[Array, ""]


def run_quadrature(
    system: NystromSystem,
    rhs: Float[Array, "n t"],
    get_max_error: Callable[[Float[Array, " t"]], Float[Array, " t"]],
    max_steps: ArrayLike,
) -> Quadrature:
    """Iterate until the estimate q of each bᵀB⁻¹b is within `get_max_error(q)` of it."""
    P = system.preconditioner
    D = 1 / P.inverse_D[:, None]

    def measure(r: Array, form: Array) -> tuple[Array, Array, Array]:
        z = P(r)
        rz = (r * z).sum(0)
        # B ⪰ T FᵀF T + I and r = Dz + T FᵀF T z, so rᵀB⁻¹r ≤ ‖Dz‖² + ‖F T z‖², which is this.
        bound = jnp.abs(rz) + (D * (D - 1) * jnp.square(z)).sum(0)
        return z, rz, safe_divide(bound, get_max_error(form))

    def step(s: _State) -> _State:
        Bp = system.matmul(s.p)
        step_size = jnp.where(s.excess > 1, safe_divide(s.rz, (s.p * Bp).sum(0)), 0)
        r, form = s.r - step_size[None] * Bp, s.form + step_size * s.rz
        z, rz, excess = measure(r, form)
        beta = jnp.where(s.excess > 1, jnp.maximum(safe_divide(rz, s.rz), 0), 0)
        x, p = s.x + step_size[None] * s.p, z + beta[None] * s.p
        return _State(x, r, p, rz, form, excess, s.resolvent.update(step_size, beta), s.steps + 1)

    zero = jnp.zeros_like(rhs[0])
    z, rz, excess = measure(rhs, zero)
    shifts = _SHIFTS.astype(rhs.dtype)[:, None] + zero[None]
    resolvent = _Resolvent(0 * shifts, shifts, jnp.ones_like(shifts))
    start = _State(jnp.zeros_like(rhs), rhs, z, rz, zero, excess, resolvent, jnp.int32(0))
    end = iterate(lambda s: (s.excess > 1).any() & (s.steps < max_steps), step, start)
    log_form = rz * (shifts * (1 / (1 + shifts) - end.resolvent.value)).sum(0)
    # A column that holds NaN gives NaN, and does not fail the others.
    return Quadrature(end.x, z, log_form, ~(end.excess > 1).any())


def draw_probes(system: NystromSystem, key: Array, count: int) -> Float[Array, "n count"]:
    """Random vectors whose covariance is the preconditioner."""
    P = system.preconditioner
    F = P.factor.blocks.reshape(len(P.cholesky), -1)
    signs = jax.random.rademacher(key, (sum(F.shape), count), F.dtype)
    low_rank = system.T(dot(signs[: len(F)].T, F).T)
    return low_rank + jax.lax.rsqrt(P.inverse_D)[:, None] * signs[len(F) :]


def estimate_logdet(
    system: NystromSystem, probes: Float[Array, "n t"], tol: ArrayLike, max_steps: ArrayLike
) -> tuple[Float[Array, ""], Quadrature]:
    """log det P plus stochastic Lanczos quadrature for log det P⁻¹B, from `draw_probes`.

    `tol` is the relative error of each zᵀB⁻¹z, and about that of the result for each row.
    """
    P, tiny = system.preconditioner, jnp.finfo(probes.dtype).tiny
    quadrature = run_quadrature(system, probes, lambda form: tol * form + tiny, max_steps)
    logdet = 2 * jnp.log(jnp.diagonal(P.cholesky)).sum() - jnp.log(P.inverse_D).sum()
    return logdet + quadrature.log_form.mean(), quadrature
