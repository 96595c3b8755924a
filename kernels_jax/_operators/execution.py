"""Where a computation runs, and how much memory it may take."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from .._checks.arrays import check_integer
from .._module import is_traced, jit_with_options
from . import devices
from .devices import GIB
from .sharding import adapt_mesh_to_trace, call_on_each_device, call_with_local_arrays

type Backend = Literal["auto", "xla", "pallas", "interpret"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """On a mesh, every device holds whole vectors and computes its shard of the rows.

    Attributes:
        memory: The budget for matrices, in bytes.
        backend: The back end. It is "auto" only where that may select the fused kernel.
        profile: The size thresholds of the device.
        is_platform_known: If false, products choose their back end when they are lowered.
    """

    memory: int
    mesh: Mesh | None
    backend: Backend
    profile: devices.DeviceProfile
    is_platform_known: bool

    @classmethod
    def from_options(
        cls,
        memory: int | None = None,
        mesh: Mesh | None = None,
        backend: Backend = "auto",
        data: object = None,
    ) -> "ExecutionConfig":
        """Check the options, and resolve them for the device that holds the arrays in `data`."""
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(
                "mesh must be a jax.sharding.Mesh, such as "
                "jax.make_mesh((jax.device_count(),), ('rows',))."
            )
        if backend not in ("auto", "xla", "pallas", "interpret"):
            raise ValueError(
                f"backend must be 'auto', 'xla', 'pallas' or 'interpret', but is {backend!r}."
            )
        mesh = None if mesh is None else adapt_mesh_to_trace(mesh, data)
        device, is_certain = devices.find_device(data, mesh)
        architecture, is_cpu = devices.get_architecture(device), device.platform == "cpu"
        if backend == "auto" and architecture not in devices.VERIFIED_ARCHITECTURES:
            backend = "xla"
        if backend == "pallas" and not is_cpu and architecture not in devices.FUSED_ARCHITECTURES:
            backend = "xla"
        # A program traced with "pallas" on a CPU host may be lowered for a GPU.
        targets_cpu = is_cpu and backend != "pallas"
        return cls(
            devices.get_memory_budget(device)
            if memory is None
            else check_integer("memory", memory, 0),
            mesh,
            backend,
            devices.CPU_PROFILE if targets_cpu else devices.ACCELERATOR_PROFILE,
            is_platform_known=targets_cpu or (is_certain and not is_cpu),
        )

    def localise(self) -> "ExecutionConfig":
        """For the thin products inside one device's block, which gain nothing from tensor cores."""
        return dataclasses.replace(self, mesh=None, backend="xla", is_platform_known=True)

    @property
    def device_count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def require_memory(self, description: str, size: int, remedy: str) -> None:
        if not jax.export.is_symbolic_dim(size) and size > self.memory:
            raise MemoryError(
                f"{description} needs {size / GIB:.3g} GiB, and the budget is "
                f"{self.memory / GIB:.3g} GiB. {remedy} Or pass a larger memory= (in bytes)."
            )

    def get_local_shard(self, x: Array, mode: str = "edge") -> Array:
        """This device's rows of x, padded so that all shares are equal."""
        if self.mesh is None:
            return x
        size = -(-len(x) // self.device_count)
        start = jax.lax.axis_index(self.mesh.axis_names) * size
        return jax.lax.dynamic_slice_in_dim(
            pad_rows(x, size * self.device_count, mode), start, size
        )

    def all_gather_rows(self, x: Array, n: int) -> Array:
        """The n rows that `get_local_shard` distributed."""
        if self.mesh is None:
            return x
        return jax.lax.all_gather(x, self.mesh.axis_names, tiled=True)[:n]

    def all_reduce_sum(self, x: Array) -> Array:
        """The sum of x over the devices."""
        return x if self.mesh is None else jax.lax.psum(x, self.mesh.axis_names)

    def run[R](self, core: Callable[..., R], *args: PyTree) -> R:
        """Call `core(self, *args)`, jitted, on one device or on the mesh."""
        if self.mesh is not None:
            args = jax.tree.map(self._replicate, args)
        return _run(self, core, *args)

    def _replicate(self, x: Array) -> Array:
        assert self.mesh is not None
        replicated = NamedSharding(self.mesh, PartitionSpec())
        if not is_traced(x):
            return jax.device_put(x, replicated)
        is_explicit = AxisType.Explicit in self.mesh.axis_types
        return jax.sharding.reshard(x, replicated) if is_explicit else x


@functools.partial(jit_with_options, static_argnums=1)
def _run[R](execution: ExecutionConfig, core: Callable[..., R], *args: PyTree) -> R:
    fn = functools.partial(core, execution)
    if execution.mesh is None:
        return call_with_local_arrays(fn, *args)
    return call_on_each_device(fn, execution.mesh, *args)


def pad_rows(x: Array, n: int, mode: str) -> Array:
    """Points are padded with a real point ("edge"), as a kernel may be undefined at zero."""
    count = n - x.shape[0]
    if count == 0:
        return x
    padding = x[-1:] if mode == "edge" else jnp.zeros((), x.dtype)
    return jnp.concatenate([x, jnp.broadcast_to(padding, (count, *x.shape[1:]))])
