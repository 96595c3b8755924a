"""The dual of the derivative-penalty fit: over all rows, or within the span of some centers.

In both, y is scaled to about one, and a solution c is laid out as (rows, 1 + d). The scale has no
derivative, since the coefficients do not depend on it.
"""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array
from jax.lax import stop_gradient
from jax.typing import DTypeLike
from jaxtyping import Float

from .._kernels.base import Kernel, flatten_points
from .._linalg import compute_max_abs, dot, safe_divide, safe_sqrt
from .._module import Module
from .._operators.execution import ExecutionConfig
from .._operators.functionals import Values
from .._operators.gram import Gram, JetGram
from .._operators.jets import compute_mixed_diagonal
from .._operators.nystrom_features import NystromFeatureOperator
from .._solvers.group_constrained_qp import GroupConstrainedQP, JetOperator, join_coefficients
from .._solvers.protocols import Factored, LinearOperator
from .._solvers.refinement import compute_squared_spread
from .._solvers.sketching import factorise_with_jitter
from .centers import whiten_centers

_TRACE_SAMPLE_SIZE = 16
"""The points from which the traces of G's blocks are estimated."""

_MIN_TRACE_RATIO = 1e-12
"""The floor on a trace, relative to the largest."""

_JITTER_MARGIN = 4
"""The multiple of the least jitter that is added to a covariance whose factor is differentiated."""


class Dual(Module):
    """`squared_spread` is Σᵢ wᵢ (yᵢ − ȳ)² for the original targets, divided by `scale`²."""

    tau: Float[Array, ""]
    nu: Float[Array, ""]
    total_weight: Float[Array, ""]
    scale: Float[Array, ""]
    squared_spread: Float[Array, ""]

    @abc.abstractmethod
    def build_qp(self) -> GroupConstrainedQP: ...

    @abc.abstractmethod
    def build_values_block(self) -> tuple[LinearOperator, Float[Array, " rows"]]:
        """K and s, where diag(s) K diag(s) is the block of G that belongs to α."""

    @abc.abstractmethod
    def convert_start(self, coef: Array | None, gradient_coef: Array | None) -> Array:
        """The c of an earlier fit."""

    @abc.abstractmethod
    def compute_coefficients(self, c: Array) -> tuple[Float[Array, "m 1"], Array | None]:
        """α, and β with its points flattened."""

    def _build_qp(self, G: JetOperator, y: Array, traces: Array) -> GroupConstrainedQP:
        sigma = self.total_weight * self.tau * self.nu
        radius = 1 / (self.nu * self.scale * jnp.sqrt(self.total_weight))
        # The traces set only step sizes and rounding levels.
        traces = jnp.maximum(stop_gradient(traces), _MIN_TRACE_RATIO * compute_max_abs(traces))
        return GroupConstrainedQP(G, y / self.scale, self.squared_spread, sigma, radius, traces)


class ExactDual(Dual):
    """The variables are c = (α, β) / (scale·root_weights), where `root_weights` is √w."""

    kernel: Kernel
    X: Float[Array, "n *point"]
    y: Float[Array, " n"]
    weights: Float[Array, " n"]
    root_weights: Float[Array, " n"]
    execution: ExecutionConfig = eqx.field(static=True)

    def __init__(
        self,
        execution: ExecutionConfig,
        kernel: Kernel,
        X: Array,
        y: Array,
        weights: Array,
        tau: Array,
        nu: Array,
    ) -> None:
        self.execution, self.kernel, self.X, self.y, self.weights = execution, kernel, X, y, weights
        self.tau, self.nu, self.total_weight = tau, nu, weights.sum()
        self.root_weights = safe_sqrt(weights)
        self.scale = compute_max_abs(self.root_weights * y)
        self.squared_spread = compute_squared_spread(*stop_gradient((y / self.scale, weights)))

    def include_deleted_rows(self) -> tuple["ExactDual", Float[Array, " n"]]:
        """This dual with a root weight of one for rows of zero weight, and w / root_weights².

        Unlike √w, both are differentiable in a weight that is zero.
        """
        is_present = self.weights > 0
        root_weights = jnp.where(is_present, self.root_weights, 1)
        dual = eqx.tree_at(lambda d: d.root_weights, self, root_weights)
        return dual, jnp.where(is_present, 1, self.weights)

    def build_qp(self) -> GroupConstrainedQP:
        sample = self.X[:: 1 + len(self.X) // _TRACE_SAMPLE_SIZE]
        diagonal = compute_mixed_diagonal(*stop_gradient((self.kernel, sample)))
        G = JetGram(self.kernel, self.X, self.root_weights, self.execution)
        return self._build_qp(G, self.root_weights * self.y, self.total_weight * diagonal.mean(0))

    def build_values_block(self) -> tuple[LinearOperator, Array]:
        return Gram(self.kernel, self.X, None, self.execution, symmetric=True), self.root_weights

    def convert_start(self, coef: Array | None, gradient_coef: Array | None) -> Array:
        if coef is None or gradient_coef is None:
            return jnp.zeros((len(self.X), 1 + math.prod(self.X.shape[1:])), self.X.dtype)
        c = join_coefficients(coef.ravel(), flatten_points(gradient_coef))
        return c * safe_divide(1 / self.scale, self.root_weights)[:, None]

    def compute_coefficients(self, c: Array) -> tuple[Array, Array]:
        c = (self.scale * self.root_weights)[:, None] * c
        return c[:, :1], c[:, 1:]


class _FactoredJets(Factored):
    def apply(self, c: Array) -> Array:
        return dot(self.F, dot(c.ravel(), self.F)).reshape(c.shape)

    def compute_values(self, beta: Array) -> Array:
        return self.apply(join_coefficients(jnp.zeros_like(beta[:, 0]), beta))[:, 0]


class LowRankDual(Dual):
    """m rows that give every function of m centers the same loss and penalty as all n rows.

    Attributes:
        R: It replaces the values and gradients of the basis functions at the n rows.
    """

    R: Float[Array, "m 1+d m"]
    y: Float[Array, " m"]
    basis: Float[Array, "m m"]
    execution: ExecutionConfig = eqx.field(static=True)

    def build_qp(self) -> GroupConstrainedQP:
        G = _FactoredJets(self.R.reshape(-1, len(self.y)), self.execution)
        return self._build_qp(G, self.y, jnp.square(self.R).sum((0, 2))[1:])

    def build_values_block(self) -> tuple[LinearOperator, Array]:
        return Factored(self.R[:, 0], self.execution), jnp.ones_like(self.y)

    def convert_start(self, coef: Array | None, gradient_coef: Array | None) -> Array:
        # A fit with centers does not keep its dual variables.
        return jnp.zeros_like(self.R[:, :, 0])

    def compute_coefficients(self, c: Array) -> tuple[Array, None]:
        return self.scale * (self.basis @ jnp.tensordot(c, self.R))[:, None], None


def compress_rows(
    dual: ExactDual, Z: Float[Array, "m *point"], coef_dtype: DTypeLike
) -> LowRankDual:
    """One pass over the rows, in O(n·d·m²) time."""
    execution, eye = dual.execution, jnp.eye(len(Z), dtype=Z.dtype)
    shift, basis = whiten_centers(dual.kernel, Z, execution, dual.tau * dual.nu, coef_dtype)
    # This factor is the identity. It carries the derivative, which the basis does not have.
    K = Gram(dual.kernel, Z, None, execution).materialise()
    whitened = basis.T @ (K + jnp.diag(shift)) @ basis
    factor = jnp.linalg.cholesky(whitened - stop_gradient(whitened) + eye)
    basis = jsl.solve_triangular(factor, basis.T, lower=True).T
    A = NystromFeatureOperator(dual.kernel, Values(dual.X), Z, basis, execution)
    covariances, moment = A.compute_jet_covariances(dual.y, dual.weights)

    def factorise(M: Array) -> Array:
        return jnp.linalg.cholesky(M + jnp.diag(_JITTER_MARGIN * factorise_with_jitter(M)[0]))

    L = jax.lax.map(factorise, covariances)
    y = jsl.solve_triangular(L[0], moment, lower=True)
    scale = compute_max_abs(y)
    squared_spread = dual.squared_spread * jnp.square(dual.scale / scale)
    scalars = dual.tau, dual.nu, dual.total_weight, scale, squared_spread
    return LowRankDual(*scalars, L.transpose(2, 0, 1), y, basis, execution)
