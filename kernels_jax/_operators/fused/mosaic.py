"""The Mosaic GPU kernel for Hopper. Tiles come from tensor cores and never leave registers."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, PyTree

from .launch import WARPGROUP_ROWS, LaunchConfig
from .operands import SplitFactors, compute_scale, pad_to_multiples, split_float16
from .profile import TileProgram

type Ref = Any
"""A Pallas reference to global memory, shared memory or an accumulator."""

_LOADER_REGISTERS = 24
"""The registers of a thread in the warpgroup that only loads operands."""

_MAX_SWIZZLE_BYTES = 128
_INTERPRETER_LOCK = threading.Lock()

_GRID_AXES = "kernels_jax.split", "kernels_jax.chunk", "kernels_jax.rows"
_THREAD_AXIS = "kernels_jax.warpgroup"
"""Qualified, as Mosaic resolves a name that a caller's mesh also has to that mesh's axis."""


def _get_transforms(width: int) -> tuple[plgpu.Transform, ...]:
    """The shared-memory layout in which tensor cores read float16 rows of this width."""
    swizzle = math.gcd(2 * width, _MAX_SWIZZLE_BYTES)
    return plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def _sum_products(pairs: Sequence[tuple[Ref, Ref]], shape: tuple[int, int]) -> Array:
    def accumulate(accumulator: Ref) -> Array:
        for left, right in pairs:
            plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(accumulate, plgpu.ACC(shape, np.float32))


def _scale_rows(tile: Array, scale: Array) -> Array:
    return tile * lax.broadcast_in_dim(scale, tile.shape, [0])


def _multiply_vector(tile: Array, v_ref: Ref) -> Array:
    v = plgpu.load(v_ref, layout=plgpu.Layout.WGMMA.reduce(0))
    product = (tile * lax.broadcast_in_dim(v, tile.shape, [1])).sum(1)
    # The pipeline's barrier does not order this load before the TMA copy that overwrites v_ref.
    plgpu.commit_smem()
    return product


def _multiply_matrix(tile: Array, high_ref: Ref, low_ref: Ref) -> Array:
    """A profile has no known bound, so each row of each tile is scaled into float16's range."""
    scale, inverse = compute_scale(jnp.abs(tile).max(1))
    high, low = split_float16(_scale_rows(tile, scale), should_round=False)
    pairs = [(low, high_ref), (high, low_ref), (high, high_ref)]
    return _scale_rows(_sum_products(pairs, (len(tile), high_ref.shape[1])), inverse)


def _run_block(
    program: TileProgram,
    launch: LaunchConfig,
    scalars_ref: Ref,
    factor_refs: Sequence[Ref],
    v_refs: Sequence[Ref],
    output_ref: Ref,
    left_buffers: Sequence[Ref],
    barriers: Ref,
) -> None:
    """One warpgroup loads blocks of columns, and each of the others sums over them for its rows."""
    split, chunk, block, warpgroup = map(lax.axis_index, (*_GRID_AXES, _THREAD_AXIS))
    row_block = block * launch.warpgroup_count + warpgroup
    rows = pl.ds(row_block * WARPGROUP_ROWS, WARPGROUP_ROWS)
    columns, width = launch.block_columns, launch.output_columns
    step_count = factor_refs[0].right.shape[0] // (columns * launch.split_count)
    row_layout = plgpu.Layout.WGMMA.reduce(1)

    def add_tile(_: object, *arguments: Ref) -> tuple[Array, list[Array], list[Array]]:
        *buffers, (total, row_scales, scalars) = arguments
        values = []
        for left, right, scale in zip(left_buffers, buffers, row_scales, strict=False):
            pair = left.at[warpgroup], right.transpose((1, 0))
            values.append(_scale_rows(_sum_products([pair], (WARPGROUP_ROWS, columns)), scale))
        tile = plgpu.layout_cast(program.evaluate(scalars, values), plgpu.Layout.WGMMA)
        multiply = _multiply_vector if width == 1 else _multiply_matrix
        # Tensor cores truncate as they accumulate, so the sum over tiles is a float32 addition.
        return total + multiply(tile, *buffers[len(values) :]), row_scales, scalars

    def compute_rows(run_pipeline: Callable[[tuple], tuple]) -> None:
        for factor, buffer in zip(factor_refs, left_buffers, strict=True):
            plgpu.copy_gmem_to_smem(
                factor.left.at[rows], buffer.at[warpgroup], barriers.at[warpgroup]
            )
        load_rows = functools.partial(plgpu.load, layout=row_layout, optimized=False)
        row_scales = [load_rows(factor.row_scale.at[rows]) for factor in factor_refs]
        scalars = [scalars_ref[index] for index in range(len(program.literals))]
        zeros = jnp.zeros((WARPGROUP_ROWS, *output_ref.shape[3:]), np.float32)
        zeros = plgpu.layout_cast(zeros, row_layout if width == 1 else plgpu.Layout.WGMMA)
        plgpu.barrier_wait(barriers.at[warpgroup])
        output_ref[split, chunk, rows] = run_pipeline((zeros, row_scales, scalars))[0]

    def create_matrix_spec(size: int, index: Array | int, swizzle_width: int) -> plgpu.BlockSpec:
        index_map = lambda step: (split * step_count + step, index)
        return plgpu.BlockSpec(
            (columns, size), index_map, transforms=_get_transforms(swizzle_width)
        )

    depths = [factor.right.shape[1] for factor in factor_refs]
    specs = [create_matrix_spec(depth, 0, depth) for depth in depths]
    if width == 1:
        specs.append(plgpu.BlockSpec((columns,), lambda step: (split * step_count + step,)))
    else:
        specs += [create_matrix_spec(width, chunk, math.gcd(width, columns))] * 2
    plgpu.emit_pipeline_warp_specialized(
        add_tile,  # type: ignore[arg-type]
        grid=(step_count,),
        in_specs=specs,
        max_concurrent_steps=launch.stage_count,
        memory_registers=_LOADER_REGISTERS,
        wg_axis=_THREAD_AXIS,
        num_compute_wgs=launch.warpgroup_count,
        compute_context=compute_rows,
    )(*(factor.right for factor in factor_refs), *v_refs)


def _interpret(call_kernel: Callable[..., Array], output_type: jax.ShapeDtypeStruct) -> Callable:
    """Pallas's interpreter has ordered effects and global state, so it runs in a callback."""
    jitted = jax.jit(call_kernel)

    def run(*arguments: PyTree[Array]) -> np.ndarray:
        parameters = plgpu.InterpretGPUParams(detect_races=True)
        with _INTERPRETER_LOCK, plgpu.force_gpu_interpret_mode(parameters):
            return np.asarray(jitted(*jax.tree.map(np.asarray, arguments)))

    return functools.partial(jax.pure_callback, run, output_type)


@functools.partial(jax.jit, static_argnames=("program", "launch", "is_interpreted"))
def run_kernel(
    program: TileProgram,
    scalars: Float[Array, " scalars"],
    factors: Sequence[SplitFactors],
    V: Float[Array, "m t"],
    launch: LaunchConfig,
    is_interpreted: bool,
) -> Float[Array, "n t"]:
    row_count, vector_count, width = len(factors[0].left), V.shape[1], launch.output_columns
    block_rows = launch.warpgroup_count * WARPGROUP_ROWS
    column_multiple = launch.block_columns * launch.split_count
    # Points are padded with a real point, as the profile may not be finite elsewhere.
    pad = functools.partial(pad_to_multiples, mode="edge")
    factors = [
        SplitFactors(pad(left, block_rows), pad(right, column_multiple), pad(scale, block_rows))
        for left, right, scale in factors
    ]
    V = pad_to_multiples(V, column_multiple, width)
    scale, inverse = compute_scale(jnp.abs(V).max(0, keepdims=True))
    v_parts = [V[:, 0]] if width == 1 else list(split_float16(V * scale))
    padded_rows, chunk_count = len(factors[0].left), V.shape[1] // width
    output_shape = (launch.split_count, chunk_count, padded_rows, *[width] * (width > 1))
    depths = [factor.left.shape[1] for factor in factors]
    left_buffers = [
        plgpu.SMEM(
            (launch.warpgroup_count, WARPGROUP_ROWS, depth),
            np.float16,
            transforms=_get_transforms(depth),
        )
        for depth in depths
    ]
    barriers = plgpu.Barrier(num_arrivals=len(factors), num_barriers=launch.warpgroup_count)
    output_type = jax.ShapeDtypeStruct(output_shape, np.float32)

    def call_kernel(*arguments: PyTree[Array]) -> Array:
        return plgpu.kernel(
            functools.partial(_run_block, program, launch),
            out_type=output_type,
            scratch_types=[left_buffers, barriers],
            # Consecutive blocks read the same columns, which then stay in the L2 cache.
            grid=(launch.split_count, chunk_count, padded_rows // block_rows),
            grid_names=_GRID_AXES,
            num_threads=launch.warpgroup_count + 1,
            thread_name=_THREAD_AXIS,
            compiler_params=plgpu.CompilerParams(approx_math=True),
        )(*arguments)

    call = _interpret(call_kernel, output_type) if is_interpreted else call_kernel
    partial_sums = call(jnp.append(scalars, np.float32(0)), factors, v_parts)
    product = partial_sums.sum(0).swapaxes(0, 1).reshape(padded_rows, -1)
    return (product if width == 1 else product * inverse)[:row_count, :vector_count]
