"""What the solvers require of a matrix, and the scalings that they apply to it."""

from typing import Protocol

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._linalg import dot, safe_divide
from .._module import Module

_FACTOR_ENTRY_COST = 40
"""The time of a product with `Factored` for each entry of its factor, in flops."""


class SizeLimits(Protocol):
    """The size thresholds of a device."""

    @property
    def max_direct_size(self) -> int: ...

    @property
    def max_rank(self) -> int: ...

    @property
    def pivot_block_size(self) -> int: ...


class Resources(Protocol):
    """The memory and the devices that a solver may use."""

    @property
    def memory(self) -> int: ...

    @property
    def profile(self) -> SizeLimits: ...

    @property
    def device_count(self) -> int: ...

    def require_memory(self, description: str, size: int, remedy: str, /) -> None: ...

    def all_reduce_sum(self, x: Array, /) -> Array: ...


class LinearOperator(Protocol):
    """A matrix that multiplies blocks of column vectors."""

    @property
    def size(self) -> int:
        """The row count."""

    @property
    def flops(self) -> float:
        """The time of a product with one vector, in matrix-product flops."""

    @property
    def execution(self) -> Resources: ...

    def matmul(self, V: Float[Array, "m t"], /) -> Float[Array, "n t"]: ...

    def matmul_transposed(self, V: Float[Array, "n t"], /) -> Float[Array, "m t"]: ...

    def get_rows(self, indices: Int[Array, " k"], /) -> Float[Array, "k m"]: ...

    def get_columns(self, indices: Int[Array, " k"], /) -> Float[Array, "n k"]: ...

    def get_diagonal(self) -> Float[Array, " n"]: ...

    def materialise(self) -> Float[Array, "n m"]: ...

    def cache_if_beneficial(self) -> "LinearOperator":
        """An operator for many products: stored if that is faster and fits the budget."""


class LeastSquaresOperator(Protocol):
    """A = K·basis, for a square matrix `basis`."""

    def apply_basis(self, V: Float[Array, "m t"], /) -> Float[Array, "m t"]:
        """basis @ V."""

    def matmul(self, V: Float[Array, "m t"], /) -> Float[Array, "n t"]: ...

    def matmul_transposed(self, V: Float[Array, "n t"], /) -> Float[Array, "m t"]: ...

    def apply_normal_operator(
        self, alpha: Float[Array, "m t"], w: Float[Array, " n"], Y: Array | None = None, /
    ) -> Float[Array, "m t"]:
        """Aᵀw(Kα − Y)."""


class TallOperator(Protocol):
    """A matrix A with many more rows than columns."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def matmul(self, V: Float[Array, "m t"], /) -> Float[Array, "n t"]: ...

    def compute_covariance(self, indices: Array, w: Float[Array, " k"], /) -> Float[Array, "m m"]:
        """AᵀwA over the rows at `indices`."""


class Factored(Module):
    """The operator F Fᵀ."""

    F: Float[Array, "n r"]
    execution: Resources = eqx.field(static=True)

    @property
    def size(self) -> int:
        return len(self.F)

    @property
    def flops(self) -> float:
        return _FACTOR_ENTRY_COST * self.F.size

    def matmul(self, V: Array) -> Array:
        return dot(self.F, dot(V.T, self.F).T)

    def matmul_transposed(self, V: Array) -> Array:
        return self.matmul(V)

    def get_rows(self, indices: Array) -> Array:
        return self.F[indices] @ self.F.T

    def get_columns(self, indices: Array) -> Array:
        return self.get_rows(indices).T

    def get_diagonal(self) -> Array:
        return jnp.square(self.F).sum(1)

    def materialise(self) -> Array:
        return self.F @ self.F.T

    def cache_if_beneficial(self) -> "Factored":
        return self


class Scaling(Module):
    """A symmetric matrix T. This class is diagonal, and zero at rows of zero weight.

    Attributes:
        diagonal: For a subclass, the diagonal up to a term of low rank.
    """

    diagonal: Float[Array, " n"]

    def __call__(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return self.diagonal[:, None] * V

    def apply_pseudoinverse(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return safe_divide(1, self.diagonal)[:, None] * V

    def project_on_null_space(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return jnp.where(self.diagonal[:, None] == 0, V, 0)


class BlockScaling(Scaling):
    """One factor for each block of rows, and another along one unit vector in each block.

    Row i belongs to block i mod b, so that a vector reshapes to (n, b). `directions` must be zero
    wherever `diagonal` is.

    Attributes:
        ratio: The factor along each block's direction, over the factor orthogonal to it.
    """

    directions: Float[Array, "n b"]
    ratio: Float[Array, " b"]

    def _project_on_directions(self, V: Array, factor: Float[Array, " b"]) -> Array:
        U = self.directions[:, :, None]
        lengths = (U * V.reshape(*U.shape[:2], -1)).sum(0, keepdims=True)
        return (factor[None, :, None] * lengths * U).reshape(V.shape)

    def __call__(self, V: Array) -> Array:
        return super().__call__(V + self._project_on_directions(V, self.ratio - 1))

    def apply_pseudoinverse(self, V: Array) -> Array:
        along = self._project_on_directions(V, safe_divide(1, self.ratio) - 1)
        return super().apply_pseudoinverse(V + along)

    def project_on_null_space(self, V: Array) -> Array:
        along = self._project_on_directions(V, (self.ratio == 0).astype(V.dtype))
        return along + super().project_on_null_space(V)
