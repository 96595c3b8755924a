"""Each penalty with a general loss, as a `Formulation` for the Newton solver."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from .._linalg import compute_max_abs, safe_divide, safe_sqrt
from .._operators.execution import ExecutionConfig
from .._operators.gram import Gram, JetGram
from .._operators.jets import Coefficients, compute_mixed_diagonal
from .._solvers.convex_terms import ColumnPenalty, GroupNorm
from .._solvers.dual_newton import DualFormulation, KroneckerOperator
from .._solvers.newton import Formulation
from .._solvers.primal_newton import CenterFormulation, CoefficientFormulation
from .._solvers.protocols import LinearOperator
from .._solvers.semismooth_newton import Penalty, PowerPenalty
from .._solvers.sketching import compute_graded_basis, whiten_matrix
from .config import SolverConfig
from .fit import get_row_weights
from .linear import estimate_entry_scales
from .loss_data import PromotableClosure
from .loss_fit import SCALE_SAMPLE_SIZE, LossFit

_STEP_CANDIDATES = np.logspace(-6, 20, 27)
"""The first step of a coefficient penalty's envelope, over the inverse of the data's curvature."""

_MIN_SHRINKAGE = 0.5
"""At that step the prox shrinks typical coefficients by this fraction."""


class RidgeLossFit(LossFit):
    """The penalty λ‖f‖²_H."""

    def build_formulation(self, execution: ExecutionConfig, config: SolverConfig) -> Formulation:
        n, t = len(self.X), self.output_count
        G: LinearOperator = Gram(self.kernel, self.X, None, execution, symmetric=True)
        G = G if t == 1 else KroneckerOperator(G, jnp.ones((n, 1), self.X.dtype), t)
        fields = self.build_common_fields(config, G.size)
        return DualFormulation(*fields, G, 2 * self.regularisers["lam"])

    def convert_start(self, init: Coefficients) -> Array:
        return super().convert_start(init)[:, :, None]

    def compute_coefficients(self, x: Array) -> Coefficients:
        # Without a mask, the derivative with respect to a zero weight is kept.
        return (x[:, :, 0],)


class CenterLossFit(LossFit):
    """Within the span of m centers, the penalty λ‖f‖²_H or λm‖α‖²."""

    penalises_rkhs_norm: bool = eqx.field(static=True)

    @property
    def damps_coefficients(self) -> bool:
        return self.penalises_rkhs_norm

    def build_formulation(self, execution: ExecutionConfig, config: SolverConfig) -> Formulation:
        Z, lam = self.centers, self.regularisers["lam"]
        assert Z is not None
        fields = self.build_common_fields(config, len(self.X))
        operator = Gram(self.kernel, self.X, Z, execution), self.loss.is_shift_invariant
        K = Gram(self.kernel, Z, None, execution).materialise()
        if not self.penalises_rkhs_norm:
            basis = compute_graded_basis(K)
            return CenterFormulation(
                *fields, *operator, None, None, 0 * K[0], basis, 2 * len(Z) * lam
            )
        # With this shift the penalty includes the expected loss due to rounding in predictions.
        relative_lam = stop_gradient(2 * lam / self.scales.curvature)
        damping = jnp.square(self.rounding * stop_gradient(jnp.diagonal(K))) / relative_lam
        shift, basis, factor = whiten_matrix(K + jnp.diag(damping))
        return CenterFormulation(*fields, *operator, K, factor, shift + damping, basis, 2 * lam)


class _ScaledProx(Penalty):
    """strength·P, for the P whose proximal map is `fn`."""

    fn: PromotableClosure
    strength: Float[Array, ""]

    def prox(self, v: Array, step: Array) -> Array:
        return self.fn(v, self.strength * step)


class CoefficientLossFit(LossFit):
    """The penalty λ Σⱼ wⱼ^(1−q)|αⱼ|^q for weights that sum to one, or that of `prox`."""

    prox: PromotableClosure | None
    q: float = eqx.field(static=True)

    @property
    def has_quadratic_penalty(self) -> bool:
        return self.q == 2 and self.prox is None

    @property
    def is_smooth(self) -> bool:
        return super().is_smooth and self.has_quadratic_penalty

    def _choose_initial_step(self, execution: ExecutionConfig, penalty: Penalty) -> Array:
        """The least step at which the envelope is about a squared norm wherever it is as small as
        the loss. The first smoothed problem is then like ℓ², which Newton steps solve quickly.
        """
        scales, dtype = self.scales, self.X.dtype
        entry_scale = compute_max_abs(estimate_entry_scales(self.kernel, self.X, self.X, execution))
        unit = 1 / (scales.curvature * entry_scale**2)
        pattern = 1 + np.cos(np.arange(len(self.X)) ** 2, dtype=dtype) / 2

        def compute_shrinkage(candidate: Array, sign: Array) -> Array:
            v = sign * jnp.sqrt(candidate) * scales.size / entry_scale * pattern
            shrunk = penalty.prox(v, candidate * unit)
            return safe_divide(jnp.linalg.norm(v - shrunk), jnp.linalg.norm(v))

        candidates, signs = jnp.asarray(_STEP_CANDIDATES, dtype), jnp.array([1, -1], dtype)
        shrinkage = jax.vmap(jax.vmap(compute_shrinkage, (None, 0)), (0, None))(candidates, signs)
        # A constraint alone has no scale, so it takes the step that matches the data's curvature.
        is_enough = (shrinkage.max(1) >= _MIN_SHRINKAGE) & (shrinkage[0].max() < _MIN_SHRINKAGE)
        return unit * jnp.where(is_enough.any(), jnp.where(is_enough, candidates, np.inf).min(), 1)

    def build_formulation(self, execution: ExecutionConfig, config: SolverConfig) -> Formulation:
        w, lam = self.row_weights, self.regularisers["lam"]
        c = lam * jnp.where(w > 0, w, 1) ** (1 - self.q)
        K, mask = Gram(self.kernel, self.X, None, execution), (w > 0).astype(w.dtype)
        if self.has_quadratic_penalty:
            fields = self.build_common_fields(config, len(w))
            return CoefficientFormulation(*fields, K, self.loss.is_shift_invariant, 2 * c, mask)
        penalty = PowerPenalty(c, self.q) if self.prox is None else _ScaledProx(self.prox, lam)
        step = stop_gradient(self)._choose_initial_step(execution, stop_gradient(penalty))
        fields = self.build_common_fields(config, len(w), ColumnPenalty(step, penalty))
        return CoefficientFormulation(*fields, K, False, jnp.zeros_like(c), mask)


class DerivativeLossFit(LossFit):
    """The penalty τ(2 Σₐ ‖∂ₐf‖ₙ + ν‖f‖²_H). The variables are α and β/√w."""

    @property
    def is_smooth(self) -> bool:
        return False

    @property
    def _root_weights(self) -> Float[Array, "n 1 1"]:
        return safe_sqrt(self.row_weights)[:, None, None]

    def _build_operator(self, execution: ExecutionConfig, scale: Array) -> KroneckerOperator:
        ones, d = get_row_weights(None, self.X), math.prod(self.X.shape[1:])
        scale = jnp.concatenate([ones[:, None], jnp.broadcast_to(scale, (len(ones), d))], 1)
        G = JetGram(self.kernel, self.X, ones, execution)
        return KroneckerOperator(G, scale, self.output_count)

    def build_formulation(self, execution: ExecutionConfig, config: SolverConfig) -> Formulation:
        tau, nu = (self.regularisers[name].reshape(()) for name in ("tau", "nu"))
        kernel, sample = stop_gradient(
            (self.kernel, self.X[:: 1 + len(self.X) // SCALE_SAMPLE_SIZE])
        )
        ratio = compute_max_abs(compute_mixed_diagonal(kernel, sample).mean(0))
        ratio /= compute_max_abs(jax.vmap(kernel)(sample, sample).mean())
        G = self._build_operator(execution, self._root_weights[:, 0])
        penalty = GroupNorm(ratio / self.scales.curvature, 2 * tau)
        return DualFormulation(*self.build_common_fields(config, G.size, penalty), G, 2 * tau * nu)

    def convert_start(self, init: Coefficients) -> Array:
        alpha, d = super().convert_start(init)[:, :, None], math.prod(self.X.shape[1:])
        if init[1] is None:
            return jnp.pad(alpha, [(0, 0), (0, 0), (0, d)])
        beta = jnp.where(jnp.isfinite(init[1]), init[1], 0).reshape(*alpha.shape[:2], d)
        return jnp.concatenate([alpha, beta * safe_divide(1, self._root_weights)], 2)

    def compute_coefficients(self, x: Array) -> Coefficients:
        return x[:, :, 0], self._root_weights * x[:, :, 1:]

    def predict(self, execution: ExecutionConfig, coefficients: Coefficients) -> Array:
        alpha, beta = coefficients
        assert alpha is not None and beta is not None
        x = jnp.concatenate([alpha[:, :, None], beta], 2)
        G = self._build_operator(execution, jnp.ones((), x.dtype))
        return G.matmul(x.reshape(-1, 1)).reshape(x.shape)[:, :, 0]
