"""Kernels with custom code. A file holds their arrays and reference values, but not the code."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from .._kernels.base import Kernel, KernelLike
from .._kernels.function import Function, Mapped, as_kernel
from .._kernels.properties import get_point_dtypes
from .._kernels.tracing import Closure
from .._linalg import get_epsilon
from .._operators.api import gram
from .._operators.expansion import KernelFunction
from .codec import Decoder, Encoder, Json
from .schema import find_record

# These two define the reference points of every file version, so they are part of the format.
_REFERENCE_POINT_COUNT = 24
_SMALLEST_RELATIVE_STEP = 1e-4

_TILE_ERROR_FACTOR = 4
"""A kernel value may differ between machines by this times ε^(2/3), relative to its scale."""


def find_custom_kernels(kernel: Kernel) -> list[Kernel]:
    """The kernels inside `kernel` that have custom code, outermost first."""
    if type(kernel) is Mapped:
        return [kernel, *find_custom_kernels(kernel.kernel)]
    if find_record(kernel) is None:
        return [kernel]
    return [part for child in kernel.children() for part in find_custom_kernels(child)]


def get_stored_arrays(tree: PyTree, *, with_constants: bool = True) -> list[Any]:
    """The leaves of a kernel in the order of the schema, whatever the order of Python fields.

    Of a closure only the arrays that it closes over are stored, and only if `with_constants`.
    Python numbers in a function belong to its code.
    """
    children: Sequence[PyTree]
    if isinstance(tree, Closure):
        return list(tree.constants) if with_constants else []
    if isinstance(tree, Mapped):
        children = tree.kernel, tree.fn, tree.params
    elif type(tree).__module__ == Function.__module__:
        children = tree.fn, tree.params
    elif record := find_record(tree):
        static = {field.name for field in dataclasses.fields(tree) if field.metadata.get("static")}
        names = [field.python_name for field in record.fields]
        children = [getattr(tree, name) for name in names if name not in static]
    elif jax.tree_util.all_leaves([tree]):
        return [tree]
    else:
        children = jax.tree.leaves(tree, is_leaf=lambda node: node is not tree)
    return [
        leaf
        for child in children
        for leaf in get_stored_arrays(child, with_constants=with_constants)
    ]


def _replace_stored_arrays(kernel: Kernel, arrays: Sequence[Any], with_constants: bool) -> Kernel:
    leaves, structure = jax.tree.flatten(kernel)
    indexed = jax.tree.unflatten(structure, range(len(leaves)))
    indices = get_stored_arrays(indexed, with_constants=with_constants)
    actual, expected = [np.shape(leaves[i]) for i in indices], [np.shape(x) for x in arrays]
    if actual != expected:
        raise _build_mismatch_error(f"its arrays have shapes {actual}, not {expected}")
    for index, array in zip(indices, arrays, strict=True):
        leaves[index] = array
    return jax.tree.unflatten(structure, leaves)


def _build_mismatch_error(reason: str) -> ValueError:
    return ValueError(
        f"kernel does not match the saved kernel: {reason}. Pass the kernel that was used for "
        "fitting; its array parameters are restored from the file."
    )


def get_first_in_stack(f: KernelFunction, tree: PyTree) -> PyTree:
    """`tree`, a part of `f`, for the first function if `f` is a stack."""
    return jax.tree.map(lambda x: x[(0,) * len(f._stack_shape)] if f._stack_shape else x, tree)


def bind_with_arrays(f: KernelFunction, template: Kernel, arrays: Sequence[Any]) -> Kernel:
    """Trace `template` for the points of `f`, and replace its stored arrays by `arrays`."""
    centers = get_first_in_stack(f, f.centers)
    with jax.enable_x64(centers.dtype == np.float64 or jax.enable_x64.value):
        point = jax.ShapeDtypeStruct(centers.shape[1:], centers.dtype)
        try:
            kernel = template.with_dtype(point.dtype).bind(point)
        except (TypeError, ValueError) as error:
            raise _build_mismatch_error(f"it fails on the saved points ({error})") from error
        kernel = jax.tree.map(lambda x: jnp.broadcast_to(x, f._stack_shape + jnp.shape(x)), kernel)
    return _replace_stored_arrays(kernel, arrays, with_constants=True)


def _compute_reference_values(f: KernelFunction, kernel: Kernel) -> Float[np.ndarray, "24 24"]:
    """The kernel between some centers and points at distances over four decades from them."""
    centers = np.asarray(get_first_in_stack(f, f.centers))
    A = centers[np.linspace(0, len(centers) - 1, _REFERENCE_POINT_COUNT).astype(int)]
    steps = np.geomspace(1, _SMALLEST_RELATIVE_STEP, len(A))
    B = A + steps.astype(A.dtype).reshape(-1, *[1] * (A.ndim - 1)) * (np.roll(A, 1, 0) - A)
    if get_point_dtypes(kernel):
        B = np.round(B)
    with jax.enable_x64(A.dtype == np.float64):
        return np.asarray(gram(get_first_in_stack(f, kernel), A, B))


def _compute_reference_predictions(f: KernelFunction, kernel: Kernel) -> Float[Array, "24 ..."]:
    """`f` at some of its centers. Unlike the reference values, these depend on every center."""
    first = get_first_in_stack(f, eqx.tree_at(lambda f: f.kernel, f, kernel, is_leaf=_is_none))
    indices = np.linspace(0, len(first.centers) - 1, _REFERENCE_POINT_COUNT).astype(int)
    with jax.enable_x64(first.coef.dtype == np.float64):
        return first(np.asarray(first.centers)[indices])


def _is_none(value: object) -> bool:
    return value is None


def _check_close(quantity: str, actual: Any, expected: np.ndarray, tolerance: Any) -> None:
    actual, tolerance = np.asarray(actual), np.broadcast_to(tolerance, expected.shape)
    differs = ~np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    if differs.any():
        raise _build_mismatch_error(
            f"a {quantity} is {actual[differs][0]:.6g}, and the saved one is "
            f"{expected[differs][0]:.6g} ± {tolerance[differs][0]:.2g}"
        )


def encode_kernel(f: KernelFunction, encoder: Encoder) -> Json:
    """The structure, arrays and reference values of the kernel of `f`."""
    return {
        "structure": encoder.encode(get_first_in_stack(f, f.kernel)),
        "leaves": encoder.encode(tuple(get_stored_arrays(f.kernel))),
        "values": encoder.encode(_compute_reference_values(f, f.kernel)),
        "predictions": encoder.encode(np.asarray(_compute_reference_predictions(f, f.kernel))),
    }


def encode_kernel_parameter(kernel: KernelLike, encoder: Encoder) -> Json:
    """The structure and arrays of an estimator's `kernel` parameter, which is not traced."""
    kernel = as_kernel(kernel)
    arrays = tuple(get_stored_arrays(kernel, with_constants=False))
    return {"structure": encoder.encode(kernel), "leaves": encoder.encode(arrays)}


def _decode_structure(structure: Json, given: KernelLike | None, decoder: Decoder) -> Kernel:
    """Decode the built-in kernels in `structure`, and take the custom ones from `given`."""
    if given is None:
        raise ValueError(
            "The saved model has a custom kernel or network, and a file holds no code. Pass it "
            "back in: load(path, kernel=...)."
        )
    parts = find_custom_kernels(as_kernel(given))

    def build_custom_kernel(decode_inner: Callable[[], Kernel] | None) -> Kernel:
        if not parts:
            raise _build_mismatch_error("it has fewer custom functions")
        part = parts.pop(0)
        if decode_inner is None:
            return part
        if not isinstance(part, Function | Mapped):
            raise _build_mismatch_error("it has no input map")
        mapped = Mapped(decode_inner(), jnp.asarray)
        vars(mapped).update(fn=part.fn, params=part.params)
        return mapped

    kernel = dataclasses.replace(decoder, build_custom_kernel=build_custom_kernel).decode(structure)
    if parts:
        raise _build_mismatch_error("it has more custom functions")
    return kernel


def decode_kernel(
    f: KernelFunction, encoded: dict[str, Json], given: KernelLike | None, decoder: Decoder
) -> Kernel:
    """The kernel of `f`, from the code in `given` and the arrays in the file."""
    template = _decode_structure(encoded["structure"], given, decoder)
    kernel = bind_with_arrays(f, template, decoder.decode(encoded["leaves"]))

    values = decoder.decode(encoded["values"])
    epsilon, magnitudes = get_epsilon(values), np.abs(np.nan_to_num(values))
    # A scale for each entry, so that large entries do not mask a difference in small ones.
    scale = np.minimum(magnitudes.max(0)[None], magnitudes.max(1)[:, None])
    tolerance = _TILE_ERROR_FACTOR * epsilon ** (2 / 3) * scale + epsilon * magnitudes.max()
    _check_close("kernel value", _compute_reference_values(f, kernel), values, tolerance)

    if decoder.version > 1:
        predictions = decoder.decode(encoded["predictions"])
        # Rounding in the sum over the centers, plus 0.5% of the spread in float32.
        tolerance = epsilon * magnitudes.max() * np.abs(get_first_in_stack(f, f.coef)).sum(0)
        tolerance += epsilon ** (1 / 3) * np.ptp(predictions, axis=0)
        tolerance += _TILE_ERROR_FACTOR * epsilon ** (2 / 3) * np.abs(predictions).max(0)
        actual = _compute_reference_predictions(f, kernel)
        _check_close("prediction", actual, predictions, np.nan_to_num(tolerance))
    return kernel


def decode_kernel_parameter(
    encoded: dict[str, Json], given: KernelLike | None, decoder: Decoder
) -> Kernel:
    """Invert `encode_kernel_parameter`."""
    template = _decode_structure(encoded["structure"], given, decoder)
    return _replace_stored_arrays(template, decoder.decode(encoded["leaves"]), with_constants=False)


def has_same_structure(given: KernelLike, saved: Kernel) -> bool:
    """Whether `given` is `saved` or a part of it, apart from the values of its parameters."""
    structure: Any = jax.tree.structure(as_kernel(given))
    return any(jax.tree.structure(part) == structure for part in saved.walk())
