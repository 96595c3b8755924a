"""Float64 computations inside a float32 program, whether or not `jax_enable_x64` is set."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Bool, PyTree

from .._module import use_highest_precision
from .progress import disable_polling

type _FlatFunction = Callable[..., list[Array]]
type _Types = tuple[ShapedArray, ...]


def _cast_floats[T](tree: T, dtype: DTypeLike) -> T:
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def _promote[T, R](fn: Callable[[T], R]) -> Callable[[T], R]:
    @jax.custom_batching.custom_vmap
    @jax.jit
    @use_highest_precision
    def call_promoted(operand: T) -> R:
        with jax.enable_x64(True):
            return _cast_floats(fn(_cast_floats(operand, np.float64)), np.float32)

    # The default batching rules would run outside `enable_x64`, and round to float32.
    @call_promoted.def_vmap
    def call_batched(size: int, is_batched: list[T], operand: T) -> tuple[R, R]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched[0])
        result = _promote(jax.vmap(fn, (axes,), axis_size=size))(operand)
        return result, jax.tree.map(lambda _: True, result)

    return call_promoted


def call_in_float64[T, R](
    fn: Callable[[T], R], operand: T, tpu_fn: Callable[[T], R] | None = None
) -> R:
    """`fn(operand)`, computed in float64 and rounded to float32.

    A TPU has no float64, and calls `tpu_fn`, or else `fn`, in float32. The result has no
    derivative. Neither function may close over traced values. `fn` is lowered outside `enable_x64`,
    so it must ask `argmax` for int32 indices.
    """
    operand, tpu_fn = jax.lax.stop_gradient(operand), use_highest_precision(tpu_fn or fn)
    return jax.lax.platform_dependent(operand, tpu=tpu_fn, default=_promote(fn))


# `fn(*operands)` in float64. JAX's own rules would differentiate and transpose it outside
# `enable_x64`. These rules only wrap `fn`, which is traced once, when the result is lowered.
_float64_call_p = Primitive("float64_call")
_float64_call_p.multiple_results = True


def _evaluate_call(
    *operands: Array, fn: _FlatFunction, types: _Types, is_promoted: bool = True
) -> list[Array]:
    fn = use_highest_precision(fn)
    with disable_polling():
        if not is_promoted:
            return fn(*operands)
        with jax.enable_x64(True):
            results = fn(*_cast_floats(operands, np.float64))
            return [x.astype(t.dtype) for x, t in zip(results, types, strict=True)]


def _fix_operands(fn: _FlatFunction, operands: Sequence[Any], indices: list[int]) -> _FlatFunction:
    """`fn` as a function of the operands at `indices`."""

    def call(*values: Array) -> list[Array]:
        replaced = dict(zip(indices, values, strict=True))
        return fn(*(replaced.get(index, x) for index, x in enumerate(operands)))

    return call


def _differentiate_call(
    primals: Sequence[Array], tangents: Sequence[Any], *, fn: _FlatFunction, types: _Types
) -> tuple[list[Array], list[Array]]:
    indices = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    count = len(primals)

    def compute_tangents(*operands: Array) -> list[Array]:
        varied = tuple(operands[i] for i in indices)
        return jax.jvp(_fix_operands(fn, operands[:count], indices), varied, operands[count:])[1]

    operands = *primals, *(tangents[i] for i in indices)
    return (
        _float64_call_p.bind(*primals, fn=fn, types=types),
        _float64_call_p.bind(*operands, fn=compute_tangents, types=types),
    )


def _transpose_call(
    cotangents: Sequence[Any], *operands: Any, fn: _FlatFunction, types: _Types
) -> list[Array | None]:
    indices = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    linear_types, count = tuple(operands[i].aval for i in indices), len(operands) - len(indices)

    def compute_cotangents(*arguments: Array) -> list[Array]:
        inputs = [jax.ShapeDtypeStruct(t.shape, arguments[-1].dtype) for t in linear_types]
        filled: list[Any] = list(arguments[:count])
        for index in indices:
            filled.insert(index, None)
        transposed = jax.linear_transpose(_fix_operands(fn, filled, indices), *inputs)
        return list(transposed(list(arguments[count:])))

    known = [x for x in operands if not ad.is_undefined_primal(x)]
    results = _float64_call_p.bind(
        *known, *map(ad.instantiate_zeros, cotangents), fn=compute_cotangents, types=linear_types
    )
    by_index = dict(zip(indices, results, strict=True))
    return [by_index.get(index) for index in range(len(operands))]


def _batch_call(
    operands: Sequence[Array], axes: Sequence[int | None], *, fn: _FlatFunction, types: _Types
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    batched_types = tuple(unmapped_aval(size, 0, t) for t in types)
    results = _float64_call_p.bind(*operands, fn=jax.vmap(fn, tuple(axes)), types=batched_types)
    return results, [0] * len(results)


_float64_call_p.def_impl(_evaluate_call)
_float64_call_p.def_abstract_eval(lambda *operands, fn, types: types)
mlir.register_lowering(_float64_call_p, mlir.lower_fun(_evaluate_call), cacheable=False)
mlir.register_lowering(
    _float64_call_p,
    mlir.lower_fun(functools.partial(_evaluate_call, is_promoted=False)),
    platform="tpu",
    cacheable=False,
)
ad.primitive_jvps[_float64_call_p] = _differentiate_call
ad.primitive_transposes[_float64_call_p] = _transpose_call
batching.primitive_batchers[_float64_call_p] = _batch_call


def _call_differentiably[T, R](fn: Callable[[T], R], operand: T, like: R) -> R:
    """`fn(operand)` and its derivatives in float64. The result has the types of `like`."""
    leaves, structure = jax.tree.flatten(operand)
    like_leaves, like_structure = jax.tree.flatten(like)
    results = _float64_call_p.bind(
        *leaves,
        fn=lambda *leaves: jax.tree.leaves(fn(jax.tree.unflatten(structure, leaves))),
        types=tuple(map(jax.typeof, like_leaves)),
    )
    return jax.tree.unflatten(like_structure, results)


@eqx.filter_custom_jvp
def attach_mixed_precision_jvp[T, R](
    operand: T,
    value: R,
    *,
    needs_float64: Callable[[T], Bool[Array, ""]],
    float32_fn: Callable[[T], R] | None,
    float64_fn: Callable[[T], R],
) -> R:
    """Return `value`, with the derivatives of one of two functions of `operand`.

    `float64_fn` is used if `needs_float64(operand)`, or if there is no `float32_fn`. It gets
    `operand` in float64, except on a TPU. The functions are traced only if a derivative is taken,
    and may not close over traced values.
    """
    return value


@attach_mixed_precision_jvp.def_jvp
@use_highest_precision
def _differentiate_in_mixed_precision(
    primals: tuple[PyTree, PyTree], tangents: tuple, **functions: Callable
) -> tuple[PyTree, PyTree]:
    operand, value = primals[0], attach_mixed_precision_jvp(*primals, **functions)
    if not jax.tree.leaves(tangents[0]):
        return value, jax.tree.map(jnp.zeros_like, value)
    is_needed = eqxi.unvmap_any(functions["needs_float64"](jax.lax.stop_gradient(operand)))
    call_promoted = lambda x: _call_differentiably(functions["float64_fn"], x, value)
    call = lambda x: jax.lax.cond(is_needed, call_promoted, functions["float32_fn"], x)
    fn = call_promoted if functions["float32_fn"] is None else call
    return value, eqx.filter_jvp(fn, (operand,), (tangents[0],))[1]
