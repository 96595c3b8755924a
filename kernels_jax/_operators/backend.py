"""The back-end interface: how products with a kernel matrix are computed."""

import abc
import dataclasses
from collections.abc import Callable

from jax import Array
from jaxtyping import Float, PyTree

from .._kernels.base import Features, Kernel
from .execution import ExecutionConfig

type Multiply = Callable[[Features, Features, Array], Array]
"""`multiply(A, B, V)` is `kernel.tile(A, B) @ V`, and is differentiable to any order."""

type BlockFunction[R] = Callable[[Multiply, Features, Features, PyTree[Array]], R]
"""`fn(multiply, A, B, V)` gives one row for each of A, is linear in V, and sums over B's rows."""


@dataclasses.dataclass(frozen=True)
class TileBackend(abc.ABC):
    """Products with the matrix `kernel.tile(A, B)`, which is never stored whole.

    Attributes:
        entry_count: The most entries in a tile that is held in memory.
    """

    kernel: Kernel
    entry_count: int
    execution: ExecutionConfig

    @abc.abstractmethod
    def matmul(
        self, A: Features, B: Features, V: Float[Array, "m t"], *, is_symmetric: bool = False
    ) -> Float[Array, "n t"]:
        """K @ V."""

    @abc.abstractmethod
    def matmul_transposed(
        self, A: Features, B: Features, V: Float[Array, "n t"]
    ) -> Float[Array, "m t"]:
        """Kᵀ @ V."""

    @abc.abstractmethod
    def sum_blocks[R](self, fn: BlockFunction[R], A: Features, B: Features, V: PyTree[Array]) -> R:
        """`fn(multiply, A, B, V)`, for products with the derivatives of K."""

    def is_fused(self, A: Features, B: Features) -> bool:
        """Whether tiles stay in registers, so that storing or sharing them saves nothing."""
        return False
