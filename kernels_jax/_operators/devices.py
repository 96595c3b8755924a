"""The device that a computation runs on, and the sizes that suit it."""

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import Mesh

from .._module import is_traced

GIB = 2**30

type Device = Any
"""A `jax.Device`, which is not usable in annotations."""


@dataclasses.dataclass(frozen=True)
class DeviceProfile:
    """The size thresholds for one kind of device.

    Attributes:
        max_tile_entries: The most entries in a tile of the XLA back end.
        tile_aspect_ratio: A tile's row count over its column count.
        needs_padding_row: Whether a stored tile is computed with one more row. That stops XLA
            from applying the profile in place, which it does not vectorise on a CPU.
        max_direct_size: The largest system that `solver="auto"` factorises.
        max_rank: The largest rank of a preconditioner.
        pivot_block_size: The most pivots that one step adds to a preconditioner.
        max_exact_rows: The most rows that the estimators fit without centers.
        center_count: The centers that the estimators use above `max_exact_rows`.
        max_exact_derivative_rows: `max_exact_rows` for the derivative penalty.
    """

    max_tile_entries: int
    tile_aspect_ratio: int
    needs_padding_row: bool
    max_direct_size: int
    max_rank: int
    pivot_block_size: int
    max_exact_rows: int
    center_count: int
    max_exact_derivative_rows: int


CPU_PROFILE = DeviceProfile(
    max_tile_entries=2**21,
    tile_aspect_ratio=2,
    needs_padding_row=True,
    max_direct_size=3000,
    max_rank=4096,
    pivot_block_size=256,
    max_exact_rows=50_000,
    center_count=4000,
    max_exact_derivative_rows=5000,
)
"""Tiles stay in cache, and factorisations are small."""

ACCELERATOR_PROFILE = DeviceProfile(
    max_tile_entries=2**28,
    tile_aspect_ratio=16,
    needs_padding_row=False,
    max_direct_size=8192,
    max_rank=8192,
    pivot_block_size=1024,
    max_exact_rows=500_000,
    center_count=16_000,
    max_exact_derivative_rows=50_000,
)
"""Few, large steps: each launch and each loop condition costs as much as 10⁷ kernel entries."""

FUSED_ARCHITECTURES = ("9.0",)
"""The CUDA compute capabilities that the fused kernel compiles for."""

VERIFIED_ARCHITECTURES: tuple[str, ...] = ()
"""Those on which the test suite has passed with it, and where `backend="auto"` selects it."""

_CPU_MEMORY_BUDGET = 2 * GIB
_ACCELERATOR_MEMORY_FRACTION = 0.5


def get_default_device() -> Device:
    default = jax.default_device.value
    is_platform = default is None or isinstance(default, str)
    return jax.local_devices(backend=default)[0] if is_platform else default


def find_device(data: object, mesh: Mesh | None) -> tuple[Device, bool]:
    """The device that JAX will compute on, and whether that is certain.

    It is the mesh's, that of a committed array in `data`, or else the default device. A tracer
    does not tell whether its array is committed.
    """
    if mesh is not None:
        return mesh.local_devices[0], True
    leaves = jax.tree.leaves(data)
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed:
            return next(iter(leaf.sharding.addressable_devices)), True
    return get_default_device(), not any(map(is_traced, leaves))


def get_architecture(device: Device) -> str | None:
    """The CUDA compute capability, or None for another kind of device."""
    return getattr(device, "compute_capability", None)


@functools.cache
def get_memory_budget(device: Device) -> int:
    """The default for `memory=`, in bytes. A CPU reports no limit."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return _CPU_MEMORY_BUDGET if limit is None else int(_ACCELERATOR_MEMORY_FRACTION * limit)
