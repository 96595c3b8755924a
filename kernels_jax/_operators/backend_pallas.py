"""Products by the fused GPU kernel, wherever it is exact, and by the XLA back end elsewhere."""

import dataclasses
from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, PyTree

from .._kernels.base import Features, Kernel
from .._kernels.tile_spec import NOISE_FACTOR, Reduction, summarise_errors
from .._linalg import get_epsilon
from .backend import BlockFunction, TileBackend
from .backend_xla import XlaBackend
from .devices import CPU_PROFILE
from .execution import ExecutionConfig
from .fused.primitive import FusedTile
from .fused.profile import compile_profile
from .tiles import get_row_count, get_tile_entry_count, map_shards

_MIN_AUTO_ENTRIES = 2**24
"""Smaller products take microseconds on either back end, and XLA's compiles faster."""


def create_backend(kernel: Kernel, X: Array, execution: ExecutionConfig) -> TileBackend:
    """The back end that `execution` selects, for points like the rows of X."""
    entry_count = get_tile_entry_count(kernel, X, execution)
    if execution.backend == "xla" and execution.is_platform_known:
        return XlaBackend(kernel, entry_count, execution)
    on_cpu = dataclasses.replace(execution, profile=CPU_PROFILE)
    cpu_backend = XlaBackend(kernel, get_tile_entry_count(kernel, X, on_cpu), on_cpu)
    return AcceleratorBackend(kernel, entry_count, execution, cpu_backend)


def _expand_reduction(reduction: Reduction) -> tuple[tuple[Array, Array], Array, Bool[Array, ""]]:
    """Two factors whose product is the reduction, its rounding error, and whether that matters."""
    left, right = reduction.get_factors()
    if reduction.is_sensitive is None:
        return (left, right), jnp.zeros((), left.dtype), jnp.isinf(left).any()
    level = summarise_errors(get_epsilon(right) * stop_gradient(right[:, -1]))
    # A squared distance that overflows is still a valid argument of the profile.
    is_inexact = reduction.is_sensitive(level) | jnp.isinf(left).any() | ~jnp.isfinite(level)
    return (left, right), NOISE_FACTOR * level, is_inexact


@dataclasses.dataclass(frozen=True)
class AcceleratorBackend(TileBackend):
    """Chooses among the fused kernel, XLA's tiles for an accelerator, and those for a CPU."""

    cpu_backend: XlaBackend

    def _build_tile(self, A: Features, B: Features) -> tuple[FusedTile, Bool[Array, ""]]:
        """The tile, and whether its products cancel."""
        spec = self.kernel.get_tile_spec(A, B)
        assert spec is not None
        factors, errors, flags = zip(*map(_expand_reduction, spec.reductions), strict=True)
        profile = lambda *values: spec.profile(values, errors)
        is_interpreted = self.execution.backend == "interpret"
        return FusedTile(profile, factors, self.entry_count, is_interpreted), jnp.stack(flags).any()

    def is_fused(self, A: Features, B: Features) -> bool:
        backend, entry_count = self.execution.backend, get_row_count(A) * get_row_count(B)
        if backend == "xla" or jax.export.is_symbolic_dim(entry_count):
            return False
        if backend == "auto" and entry_count < _MIN_AUTO_ENTRIES:
            return False
        spec = self.kernel.get_tile_spec(A, B)
        if spec is None or {r.left.dtype for r in spec.reductions} != {jnp.dtype("float32")}:
            return False
        count = len(spec.reductions)
        return bool(compile_profile(lambda *s: spec.profile(s[:count], s[count:]), 2 * count))

    def _dispatch[R](
        self,
        A: Features,
        B: Features,
        run_fused: Callable[[FusedTile], R],
        run_xla: Callable[[XlaBackend], R],
    ) -> R:
        run_default = lambda: run_xla(XlaBackend(self.kernel, self.entry_count, self.execution))

        def run_guarded() -> R:
            tile, is_inexact = self._build_tile(A, B)
            # Under vmap a batched predicate would run both branches.
            return jax.lax.cond(eqxi.unvmap_any(is_inexact), run_default, lambda: run_fused(tile))

        is_fused = self.is_fused(A, B)
        if self.execution.is_platform_known:
            return run_guarded() if is_fused else run_default()
        branches = {"cpu": lambda: run_xla(self.cpu_backend), "default": run_default}
        return jax.lax.platform_dependent(**branches, **({"cuda": run_guarded} if is_fused else {}))

    def _multiply(self, tile: FusedTile, V: Float[Array, "m t"]) -> Float[Array, "n t"]:
        multiply_shard = lambda left: tile.replace_left(left).matmul(V)
        return map_shards(multiply_shard, tile.left, self.execution)

    def matmul(self, A: Features, B: Features, V: Array, *, is_symmetric: bool = False) -> Array:
        run_xla = lambda backend: backend.matmul(A, B, V, is_symmetric=is_symmetric)
        return self._dispatch(A, B, lambda tile: self._multiply(tile, V), run_xla)

    def matmul_transposed(self, A: Features, B: Features, V: Array) -> Array:
        run_xla = lambda backend: backend.matmul_transposed(A, B, V)
        return self._dispatch(A, B, lambda tile: self._multiply(tile.transpose(), V), run_xla)

    def sum_blocks[R](self, fn: BlockFunction[R], A: Features, B: Features, V: PyTree[Array]) -> R:
        multiply = lambda a, b, v: self._build_tile(a, b)[0].matmul(v)
        run_fused = lambda _: map_shards(lambda a: fn(multiply, a, B, V), A, self.execution)
        return self._dispatch(A, B, run_fused, lambda backend: backend.sum_blocks(fn, A, B, V))
