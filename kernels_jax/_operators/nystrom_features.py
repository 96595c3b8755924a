"""Many observations of the functions that a few centers span."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._kernels.algebra import Constant
from .._kernels.base import Kernel
from .._linalg import compute_inner_products, dot
from .._module import Module
from .backend_xla import XlaBackend
from .execution import ExecutionConfig
from .functionals import Rows, Values
from .gram import Gram, as_rows
from .jets import get_unit_tangent
from .tiles import get_tile_entry_count, map_rows, sum_rows

_COVARIANCE_BLOCK_ROWS = 2048
"""Each block adds to a whole m × m matrix, so it takes up to this many rows to amortise that."""


def _compute_covariance(A: Float[Array, "n m"], w: Float[Array, " n"]) -> Float[Array, "m m"]:
    return compute_inner_products((w[:, None] * A).T, A.T)


class NystromFeatureOperator(Module):
    """A = G·basis, where G holds the functionals `rows` of k(·, zⱼ) for each center zⱼ.

    Nothing that it holds or builds has more than a few numbers for each row.

    Attributes:
        kernel_mean: About the mean of K. A wide kernel's sums lose one digit less with that
            constant subtracted from each tile and added to the result.
    """

    kernel: Kernel
    rows: Rows = eqx.field(converter=as_rows)
    Z: Float[Array, "m *point"]
    basis: Float[Array, "m m"]
    execution: ExecutionConfig = eqx.field(static=True)
    kernel_mean: Float[Array, ""] | float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, len(self.Z)

    @property
    def _entry_count(self) -> int:
        return get_tile_entry_count(self.kernel, self.Z, self.execution)

    @property
    def _block_rows(self) -> int:
        return max(1, self._entry_count // 2 // len(self.Z))

    def _create_gram(self, kernel: Kernel) -> Gram:
        return Gram(kernel, self.rows, self.Z, self.execution)

    @property
    def _stores_tiles(self) -> bool:
        """Whether each block of rows is computed once for both K and Kᵀ."""
        return isinstance(self.rows, Values) and not self._create_gram(self.kernel).is_fused

    def _compute_tile(self, X: Array) -> Array:
        backend = XlaBackend(self.kernel, self._entry_count, self.execution)
        return backend.materialise_tile(*self.kernel.features(X, self.Z))

    def apply_basis(self, V: Array) -> Array:
        return dot(self.basis, V)

    def matmul(self, V: Float[Array, "m t"]) -> Float[Array, "n t"]:
        alpha = self.apply_basis(V)
        if not self._stores_tiles:
            return self._create_gram(self.kernel).matmul(alpha)
        multiply = lambda X: dot(self._compute_tile(X), alpha)
        return map_rows(multiply, self.rows.parts[0].points, self._block_rows, self.execution)

    def apply_normal_operator(
        self, alpha: Float[Array, "m t"], w: Float[Array, " n"], Y: Array | None = None
    ) -> Float[Array, "m t"]:
        """Aᵀw(Gα − Y)."""
        mean = self.kernel_mean if isinstance(self.rows, Values) else 0.0
        offset = mean * alpha.sum(0, keepdims=True)

        def weigh_residual(product: Array, w: Array, Y: Array | None) -> Array:
            return w[:, None] * (product + offset - (0 if Y is None else Y))

        def multiply_block(rows: tuple[Array, Array | None], w: Array) -> tuple[Array, Array]:
            K = self._compute_tile(rows[0]) - mean
            residual = weigh_residual(dot(K, alpha), w, rows[1])
            return compute_inner_products(residual.T, K.T), residual.sum(0, keepdims=True)

        if self._stores_tiles:
            rows = self.rows.parts[0].points, Y
            product, total = sum_rows(multiply_block, rows, w, self._block_rows, self.execution)
        else:
            constant = Constant(-mean).with_dtype(alpha.dtype)
            G = self._create_gram(
                self.kernel + constant if isinstance(self.rows, Values) else self.kernel
            )
            residual = weigh_residual(G.matmul(alpha), w, Y)
            product, total = G.matmul_transposed(residual).T, residual.sum(0, keepdims=True)
        return dot(product, self.basis).T + mean * self.basis.sum(0)[:, None] * total

    def matmul_transposed(self, V: Float[Array, "n t"]) -> Float[Array, "m t"]:
        zero = jnp.zeros((len(self.Z), V.shape[1]), V.dtype)
        return self.apply_normal_operator(zero, jnp.ones(len(V), V.dtype), -V)

    def _sum_blocks[T, R](self, fn: Callable[[T, Array], R], rows: T, w: Array) -> R:
        block_rows = max(self._block_rows, min(len(self.Z), _COVARIANCE_BLOCK_ROWS))
        return sum_rows(fn, rows, w, block_rows, self.execution)

    def compute_covariance(
        self, indices: Int[Array, " k"], w: Float[Array, " k"]
    ) -> Float[Array, "m m"]:
        """AᵀwA over the rows at `indices`."""

        def compute_block(indices: Array, w: Array) -> Array:
            if isinstance(self.rows, Values):
                block = self._compute_tile(self.rows.points[indices])
            else:
                block = Gram(self.kernel, self.rows, self.Z, self.execution.localise()).get_rows(
                    indices
                )
            return _compute_covariance(block @ self.basis, w)

        return self._sum_blocks(compute_block, jnp.asarray(indices), w)

    def compute_jet_covariances(self, y: Array, w: Array) -> tuple[Float[Array, "1+d m m"], Array]:
        """For rows that are values: AᵀwA, the same for each partial derivative, and Aᵀwy."""
        coordinates = jnp.arange(math.prod(self.Z.shape[1:]))

        def compute_block(rows: tuple[Array, Array], w: Array) -> tuple[Array, Array]:
            X, y = rows
            K, differentiate = jax.linearize(self._compute_tile, X)

            def compute_partial(coordinate: Array) -> Array:
                tangent = differentiate(get_unit_tangent(X, coordinate))
                return _compute_covariance(tangent @ self.basis, w)

            A, partials = K @ self.basis, jax.lax.map(jax.checkpoint(compute_partial), coordinates)
            return jnp.concatenate([_compute_covariance(A, w)[None], partials]), (w * y) @ A

        return self._sum_blocks(compute_block, (self.rows.parts[0].points, y), w)
