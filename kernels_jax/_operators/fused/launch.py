"""The block sizes and the grid of the fused kernel, within the limits of a Hopper GPU."""

from collections.abc import Sequence
from typing import NamedTuple

WARPGROUP_ROWS = 64
"""The rows of one tensor-core instruction."""

_MULTIPROCESSOR_COUNT = 132
_SHARED_MEMORY_BYTES = 220 * 2**10
"""What a block may use, less room for barriers and alignment."""

_MAX_OUTPUT_COLUMNS = 64
_REGISTER_BUDGETS = {3: 160, 2: 232, 1: 232}
"""The registers of a thread, by the number of warpgroups that compute."""

_BASE_REGISTERS = 50
"""Addresses, loop state and the profile's temporaries."""

_MAX_SEQUENTIAL_STEPS = 256
"""The tiles that one float32 sum takes, so that its rounding error stays near 1e-6."""

_MAX_OUTPUT_SIZE = 2**31
"""Mosaic GPU computes the offset of a chunk of the output in 32 bits."""

_MAX_PARTIAL_SUMS = 2**27
_PROLOGUE_STEPS = 4
"""The time that a block takes to start and finish, in tiles."""


class LaunchConfig(NamedTuple):
    """A block takes `warpgroup_count` × 64 rows, one split of the columns, and one chunk of V.

    Attributes:
        block_columns: The columns of a tile.
        output_columns: The columns of V in a chunk; one for a vector.
        split_count: The parts into which the sum over the columns is divided.
        stage_count: The tiles whose operands are in shared memory at one time.
    """

    warpgroup_count: int
    block_columns: int
    output_columns: int
    split_count: int
    stage_count: int = 2


def _choose_split_count(block_count: int, step_count: int, output_size: int) -> int:
    """The count that fills the last wave of blocks best, among those that keep sums short."""
    max_count = max(1, min(step_count, _MAX_PARTIAL_SUMS // output_size))
    min_count = min(max_count, -(-step_count // _MAX_SEQUENTIAL_STEPS))

    def estimate_time(count: int) -> int:
        wave_count = -(-block_count * count // _MULTIPROCESSOR_COUNT)
        return wave_count * (-(-step_count // count) + _PROLOGUE_STEPS)

    candidates = range(min_count, min(max_count, min_count + _MULTIPROCESSOR_COUNT) + 1)
    return min(candidates, key=estimate_time)


def choose_launch_config(
    row_count: int, column_count: int, vector_count: int, depths: Sequence[int]
) -> LaunchConfig | None:
    """The largest block that fits registers, shared memory and 32-bit offsets, or None."""
    chunk_count = -(-vector_count // _MAX_OUTPUT_COLUMNS)
    width = -(-vector_count // chunk_count)
    width = 1 if vector_count == 1 else width + -width % 16
    for warpgroup_count, block_columns in [(3, 128), (3, 64), (2, 64), (2, 32), (1, 32)]:
        block_rows = warpgroup_count * WARPGROUP_ROWS
        stage_bytes = block_columns * (2 * sum(depths) + 4 * width)
        shared_bytes = 2 * block_rows * sum(depths) + 2 * stage_bytes
        # Each thread holds half a row of each tile; for a matrix also its parts, and two sums.
        tile_count = len(depths) + (0.5 if width == 1 else 1)
        registers = _BASE_REGISTERS + tile_count * block_columns / 2 + width
        if shared_bytes <= _SHARED_MEMORY_BYTES and registers <= _REGISTER_BUDGETS[warpgroup_count]:
            block_count = -(-row_count // block_rows) * chunk_count
            if block_count * block_rows * width > _MAX_OUTPUT_SIZE:
                return None
            step_count = -(-column_count // block_columns)
            split_count = _choose_split_count(
                block_count, step_count, row_count * width * chunk_count
            )
            stage_count = min(4, 2 + (_SHARED_MEMORY_BYTES - shared_bytes) // stage_bytes)
            return LaunchConfig(warpgroup_count, block_columns, width, split_count, stage_count)
    return None
