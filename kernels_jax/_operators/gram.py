"""The Gram matrix of a kernel between two sets of linear functionals, stored or recomputed."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._kernels.base import Features, Kernel
from .._kernels.derived import Induced
from .._linalg import dot
from .._module import Module
from .backend import TileBackend
from .backend_pallas import create_backend
from .backend_xla import XlaBackend
from .execution import ExecutionConfig
from .functionals import (
    Functional,
    Rows,
    Stacked,
    Values,
    ValuesAndGradients,
    expand_parts,
    expand_row,
)
from .jets import Expansion, compute_mixed_diagonal, evaluate_jets
from .tiles import get_tile_entry_count, map_rows

_READ_COST = 45
"""The time to read a stored entry, in the units of `Kernel.cost`."""

_MIN_CACHING_GAIN = 2.5
"""A large matrix is stored only if computing an entry takes this many times as long as reading."""

_ALWAYS_CACHED_BYTES = 2**25
"""A matrix of at most this size stays in the processor's cache, where reading is fastest."""

_SYMMETRIC_COST_RATIO, _FUSED_COST_RATIO = 0.6, 0.3
"""The time of a product that uses symmetry, or the fused kernel, over that of a plain one."""

_DERIVATIVE_COST_RATIO = 5**0.5
"""What each order of differentiation, on either side, multiplies the time of a product by."""

_MIN_BLOCK_ROWS = 16
_PAIR_BYTES_RATIO = 8
"""A kernel evaluated pair by pair takes this many times the memory of a tile's entry."""


def as_rows(rows: Rows | Array) -> Rows:
    if isinstance(rows, Stacked):
        return rows.parts[0] if len(rows.parts) == 1 else rows
    return rows if isinstance(rows, Functional) else Values(rows)


class Gram(Module):
    """G[i, j] = Lᵢ Rⱼ k, with L applied to the kernel's first argument and R to its second.

    For values at X and at Z it is K[i, j] = k(X[i], Z[j]). With any other functional the kernel
    must be symmetric.

    Attributes:
        features: The kernel's features, if both sides are values.
    """

    kernel: Kernel
    left: Rows
    right: Rows
    features: tuple[Features, Features] | None
    matrix: Float[Array, "n m"] | None
    symmetric: bool = eqx.field(static=True)
    execution: ExecutionConfig = eqx.field(static=True)

    def __init__(
        self,
        kernel: Kernel,
        left: Rows | Array,
        right: Rows | Array | None,
        execution: ExecutionConfig,
        symmetric: bool = False,
    ) -> None:
        """An array of points stands for its `Values`, and `right` defaults to `left`.

        `symmetric` asserts that the kernel is, where it does not declare so.
        """
        self.kernel, self.execution, self.matrix = kernel, execution, None
        self.left = L = as_rows(left)
        self.right = R = L if right is None else as_rows(right)
        self.symmetric = right is None and (symmetric or kernel.symmetric)
        are_values = isinstance(L, Values) and isinstance(R, Values)
        self.features = kernel.features(L.points, R.points) if are_values else None  # type: ignore[union-attr]

    @property
    def size(self) -> int:
        return self.left.size

    @property
    def _points(self) -> Array:
        return self.left.parts[0].points

    @property
    def _entry_count(self) -> int:
        return get_tile_entry_count(self.kernel, self._points, self.execution)

    @property
    def _backend(self) -> TileBackend:
        return create_backend(self.kernel, self._points, self.execution)

    @property
    def is_fused(self) -> bool:
        left, right = self._points, self.right.parts[0].points
        if self.execution.backend == "xla":
            return False
        return self._backend.is_fused(*self.features or self.kernel.features(left, right))

    @property
    def flops(self) -> float:
        """The time of one product, in the units of `Kernel.cost`."""
        if self.matrix is not None:
            return self.matrix.size * _READ_COST
        if self._is_induced:
            return 2 * self._create_sample_gram(self.left).flops
        d = math.prod(self._points.shape[1:])

        def count_passes(rows: Rows) -> float:
            return sum(
                len(part.points) * _DERIVATIVE_COST_RATIO**part.order * d ** max(part.order - 1, 0)
                for part in rows.parts
            )

        uses_symmetry = self.symmetric and self.features is not None
        ratio = (
            _FUSED_COST_RATIO if self.is_fused else _SYMMETRIC_COST_RATIO if uses_symmetry else 1
        )
        return count_passes(self.left) * count_passes(self.right) * self.kernel.cost(d) * ratio

    @property
    def _is_induced(self) -> bool:
        return isinstance(self.kernel, Induced) and self.features is not None

    def _create_sample_gram(self, rows: Rows | Array) -> "Gram":
        assert isinstance(self.kernel, Induced)
        return Gram(self.kernel.kernel, rows, self.kernel.sample, self.execution)

    def cache_if_beneficial(self) -> "Gram":
        """Store the matrix if it fits the budget and reading it is faster than recomputing it."""
        entry_count = self.left.size * self.right.size
        is_costly = self.flops > _MIN_CACHING_GAIN * _READ_COST * entry_count
        if self._byte_count > _ALWAYS_CACHED_BYTES and (self._is_induced or not is_costly):
            return self
        return self.cache_if_affordable()

    @property
    def _byte_count(self) -> int:
        return self.left.size * self.right.size * max(self._points.dtype.itemsize, 4)

    def cache_if_affordable(self) -> "Gram":
        """Store the matrix if it fits the budget, for a solver that takes very many products."""
        fits = 2 * self._byte_count <= self.execution.memory and self.execution.mesh is None
        if self.matrix is not None or self.features is None or not fits or self.is_fused:
            return self
        return eqx.tree_at(
            lambda G: G.matrix, self, self.materialise(), is_leaf=lambda x: x is None
        )

    def _apply(self, rows: Rows, terms: Sequence[Expansion], execution: ExecutionConfig) -> Array:
        """The functionals `rows` of the sum of `terms`."""

        def apply_part(part: Functional) -> Array:
            jets = (
                evaluate_jets(execution, self.kernel, part.points, f, part.order) for f in terms
            )
            return sum(map(part.contract, jets))  # type: ignore[return-value]

        return jnp.concatenate([apply_part(part) for part in rows.parts])

    def _multiply_functionals(self, left: Rows, right: Rows, V: Array) -> Array:
        multiply = lambda v: self._apply(left, expand_parts(right, v), self.execution)
        return multiply(V[:, 0])[:, None] if V.shape[1] == 1 else jax.vmap(multiply, 1, 1)(V)

    def matmul(self, V: Float[Array, "m t"]) -> Float[Array, "n t"]:
        if self.matrix is not None:
            return dot(self.matrix, V)
        if self.features is None:
            return self._multiply_functionals(self.left, self.right, V)
        if self._is_induced:
            inner = self._create_sample_gram(self.right).matmul_transposed(V)
            return self._create_sample_gram(self.left).matmul(inner) / len(inner)
        return self._backend.matmul(*self.features, V, is_symmetric=self.symmetric)

    def matmul_transposed(self, V: Float[Array, "n t"]) -> Float[Array, "m t"]:
        if self.matrix is not None:
            # XLA would fold the transposes into the product, which is then 3× slower on a CPU.
            isolate = (lambda M: M) if V.shape[1] == 1 else jax.lax.optimization_barrier
            return isolate(dot(isolate(V.T), self.matrix)).T
        if self.symmetric:
            return self.matmul(V)
        if self.features is None or self._is_induced:
            return Gram(self.kernel, self.right, self.left, self.execution).matmul(V)
        return self._backend.matmul_transposed(*self.features, V)

    def apply_basis(self, V: Array) -> Array:
        """Unlike a `NystromFeatureOperator`, G has no basis of its own."""
        return V

    def apply_normal_operator(self, V: Array, w: Array, Y: Array | None = None) -> Array:
        """Gᵀw(GV − Y)."""
        return self.matmul_transposed(w[:, None] * (self.matmul(V) - (0 if Y is None else Y)))

    def _materialise_features(self, A: Features) -> Array:
        assert self.features is not None
        backend = XlaBackend(self.kernel, self._entry_count, self.execution)
        return backend.materialise(A, self.features[1])

    def _compute_part_rows(self, part: Functional, indices: Array) -> Array:
        local = self.execution.localise()
        compute_row = lambda index: self._apply(self.right, [expand_row(part, index)], local)
        row_entries = sum(len(p.points) * p.dimension ** max(p.order, 1) for p in self.right.parts)
        block_rows = max(_MIN_BLOCK_ROWS, _PAIR_BYTES_RATIO * self._entry_count // row_entries)
        return map_rows(jax.vmap(compute_row), indices, block_rows, self.execution)

    def materialise(self) -> Float[Array, "n m"]:
        if self.matrix is not None:
            return self.matrix
        if self.features is not None:
            return self._materialise_features(self.features[0])
        parts = self.left.parts
        return jnp.concatenate([self._compute_part_rows(p, jnp.arange(p.size)) for p in parts])

    def get_rows(self, indices: Int[Array, " k"]) -> Float[Array, "k m"]:
        if self.matrix is not None:
            return self.matrix[indices]
        if self._is_induced:
            rows = self._create_sample_gram(self._points[indices]).materialise()
            return self._create_sample_gram(self.right).matmul(rows.T).T / rows.shape[1]
        if self.features is not None:
            return self._materialise_features(jax.tree.map(lambda a: a[indices], self.features[0]))
        terms = []
        for part in self.left.parts:
            terms.append(self._compute_part_rows(part, indices))
            indices = indices - part.size
        return sum(terms[1:], terms[0])

    def get_columns(self, indices: Int[Array, " k"]) -> Float[Array, "n k"]:
        if self.symmetric:
            return self.get_rows(indices).T
        assert isinstance(self.right, Values)
        return Gram(
            self.kernel, self.left, self.right.points[indices], self.execution
        ).materialise()

    def get_diagonal(self) -> Float[Array, " n"]:
        """The diagonal, where both sides are the same functional."""
        return jnp.concatenate([self._compute_part_diagonal(part) for part in self.left.parts])

    def _compute_part_diagonal(self, part: Functional) -> Array:
        block_rows = self._entry_count // _PAIR_BYTES_RATIO
        evaluate_pairs = lambda X: jax.vmap(self.kernel)(X, X)
        if isinstance(part, Values):
            return map_rows(evaluate_pairs, part.points, block_rows, self.execution)
        if isinstance(part, ValuesAndGradients):
            jets = evaluate_pairs(part.points), compute_mixed_diagonal(self.kernel, part.points)
            return eqx.tree_at(lambda p: p.scale, part, part.scale**2).contract(jets)

        def compute_entry(index: Array) -> Array:
            observation, row = part.take_observation(index)
            terms = [expand_row(observation, row)]
            return self._apply(observation, terms, self.execution.localise())[row]

        block_rows = max(_MIN_BLOCK_ROWS, block_rows // part.dimension**part.order)
        return map_rows(jax.vmap(compute_entry), jnp.arange(part.size), block_rows, self.execution)


class JetGram(Gram):
    """The Gram matrix of `ValuesAndGradients`, on vectors laid out as (points, 1 + d)."""

    def __init__(self, kernel: Kernel, X: Array, scale: Array, execution: ExecutionConfig) -> None:
        super().__init__(kernel, ValuesAndGradients(X, scale), None, execution, symmetric=True)

    def apply(self, C: Float[Array, "n 1+d"]) -> Float[Array, "n 1+d"]:
        return self.matmul(C.reshape(-1, 1)).reshape(C.shape)

    def compute_values(self, beta: Float[Array, "n d"]) -> Float[Array, " n"]:
        """The first column of `apply` for α = 0, at a third of the cost."""
        assert isinstance(self.left, ValuesAndGradients)
        X, scale = self.left.points, self.left.scale
        terms = [Expansion(X, (None, scale[:, None] * beta))]
        return scale * self._apply(Values(X), terms, self.execution)
