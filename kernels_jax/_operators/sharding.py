"""Adapt arguments that a caller has sharded, or passes from inside its own `shard_map`."""

from collections.abc import Callable, Hashable

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from .._module import is_outermost_trace, is_traced, is_under_jit

type _Axes = frozenset[Hashable]

# The identity, which changes only the mesh axes over which a value's type says that it varies.
_retype_p = Primitive("set_varying_axes")
_retype_p.def_impl(lambda x, old, new: x)
_retype_p.def_abstract_eval(
    lambda x, old, new: x.update(manual_axis_type=x.mat.update(varying=new))
)
mlir.register_lowering(_retype_p, lambda context, x, old, new: [x])
ad.deflinear2(_retype_p, lambda cotangent, x, old, new: [_retype(cotangent, new, old)])
batching.defvectorized(_retype_p)


def _retype(x: Array, old: _Axes, new: _Axes) -> Array:
    return _retype_p.bind(x, old=old, new=new)


def _get_varying_axes(x: Array) -> _Axes:
    return jax.typeof(x).mat.varying


def _find_explicit_mesh(tree: PyTree) -> AbstractMesh | None:
    """The mesh in the type of any array, if it has explicit axes."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, Array))
    return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


def replicate_traced_arrays[T](tree: T) -> T:
    """`tree` with its traced, explicitly sharded arrays replicated, so that rows can be sorted."""

    def replicate(x: Array) -> Array:
        if not is_traced(x) or (mesh := _find_explicit_mesh(x)) is None or mesh.manual_axes:
            return x
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(replicate, tree)


def adapt_mesh_to_trace(mesh: Mesh, data: PyTree) -> Mesh:
    """`mesh`, with automatic axes if a transformation outside jit could not use explicit ones.

    Without `jax.set_mesh`, JAX cannot transpose operations on explicitly sharded results.
    """
    if is_outermost_trace() or is_under_jit() or not jax.sharding.get_abstract_mesh().empty:
        return mesh
    if _find_explicit_mesh(data) is not None:
        return mesh
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def call_on_each_device[R](fn: Callable[..., R], mesh: Mesh | AbstractMesh, *args: PyTree) -> R:
    """`fn(*args)` inside one `shard_map`, with replicated arguments and results."""
    spec = PartitionSpec()
    return jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(*args)


def call_with_local_arrays[R](fn: Callable[..., R], *args: PyTree[Array]) -> R:
    """`fn(*args)` for traced arguments and a function that uses no collectives.

    Explicitly sharded arguments are replicated. Inside a caller's `shard_map`, a loop's initial
    value would have to vary over the same axes as its result. So `fn` gets arguments that are typed
    as invariant, and its results are typed as varying again.
    """
    if (mesh := _find_explicit_mesh(args)) is not None and not mesh.manual_axes:
        replicated = NamedSharding(mesh, PartitionSpec())
        return call_on_each_device(fn, mesh, *jax.sharding.reshard(args, replicated))
    no_axes: _Axes = frozenset()
    axes = no_axes.union(*map(_get_varying_axes, jax.tree.leaves(args)))
    if not axes:
        return fn(*args)

    def make_invariant(x: Array) -> Array:
        # In reverse mode this cast sums the cotangent of a shared argument over the devices.
        varying = jax.lax.pcast(x, tuple(axes - _get_varying_axes(x)), to="varying")
        return _retype(varying, axes, no_axes)

    result = fn(*jax.tree.map(make_invariant, args))
    return jax.tree.map(lambda x: _retype(x, no_axes, axes), result)
