"""Kernels made from the user's own functions and networks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from .base import Definiteness, Features, Kernel, KernelLike, as_parameter_array
from .discrete import as_float_point, call_on_discrete_points, check_point_dtype
from .networks import call_network, freeze_state
from .recognition import find_kernel_class, recognise_kernel
from .tile_spec import TileSpec
from .tracing import Closure


def _is_none(node: object) -> bool:
    return node is None


@dataclasses.dataclass(frozen=True)
class _Call:
    """Calls `fn(params, *points)`, or without `fn` the params themselves.

    Attributes:
        structure: The structure of the leaves of the params that are not arrays.
        static: Those leaves.
        key_types: For each leaf of the params, its implementation if it was a PRNG key.
        point_dtype: The integer or boolean type in which it takes points; None for floats.
    """

    fn: Callable[..., Array] | None
    structure: jax.tree_util.PyTreeDef
    static: tuple[object, ...]
    key_types: tuple[str | None, ...]
    point_dtype: np.dtype | None

    def restore(self, params: PyTree) -> PyTree:
        """The params as the user gave them, with the values in `params`."""
        leaves, structure = jax.tree.flatten(params, is_leaf=_is_none)
        leaves = [
            jax.random.wrap_key_data(leaf, impl=key_type)
            if key_type and leaf is not None and leaf.dtype == np.uint32
            else leaf
            for leaf, key_type in zip(leaves, self.key_types, strict=True)
        ]
        static = jax.tree.unflatten(self.structure, self.static)
        return eqx.combine(jax.tree.unflatten(structure, leaves), static)

    def __call__(self, params: PyTree, *points: Array) -> Array:
        params = self.restore(freeze_state(jax.tree.map(jnp.asarray, params)))
        call = functools.partial(call_network, self.fn, params)
        if self.point_dtype is None:
            return call(*points)
        return call_on_discrete_points(call, self.point_dtype, *points)


def _convert_function(
    fn: Callable[..., Array] | None, params: PyTree, point_dtype: DTypeLike | None = None
) -> tuple[Closure, PyTree]:
    """A closure around `fn`, and the arrays of `params`. PRNG keys become their integer data."""

    def is_key(leaf: Array | np.ndarray | None) -> bool:
        return leaf is not None and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)

    def convert(leaf: Array | np.ndarray) -> Array | np.ndarray:
        if is_key(leaf):
            return jax.random.key_data(leaf)
        # Float64 stays on the host, where x64 being off does not round it.
        is_double = not isinstance(leaf, jax.Array) and leaf.dtype == np.float64
        return as_parameter_array(leaf) if is_double else jnp.asarray(leaf)

    if fn is not None:
        params = jax.tree.map(lambda p: np.float64(p) if type(p) in (int, float) else p, params)
    arrays, rest = eqx.partition(params, eqx.is_array)
    static, structure = jax.tree.flatten(rest)
    key_types = [
        str(jax.random.key_impl(a)) if is_key(a) else None
        for a in jax.tree.leaves(arrays, is_leaf=_is_none)
    ]
    call = _Call(fn, structure, tuple(static), tuple(key_types), check_point_dtype(point_dtype))
    return Closure.from_function(call), jax.tree.map(convert, arrays)


class _Custom(Kernel):
    """A kernel around a user's function."""

    fn: eqx.AbstractVar[Closure]
    fixed: ClassVar[tuple[str, ...]] = ("fn",)

    @property
    def _call(self) -> _Call:
        assert isinstance(self.fn.code.fn, _Call)
        return self.fn.code.fn

    @property
    def point_dtype(self) -> np.dtype | None:  # type: ignore[override]
        return self._call.point_dtype


class Function(_Custom):
    """The kernel `fn(params, x, z)`, with `params` as leaves to differentiate or tune.

    A plain function `k(x, z)` of float points needs no wrapper.

    Args:
        fn: `fn(params, x, z)`, or `fn(x, z)` if `params` is omitted.
        params: A pytree of arrays or numbers.
        point_dtype: An integer or boolean type in which `fn` takes its points. By default they
            are floats.

    Examples:
        >>> k = kj.Function(lambda p, x, z: jnp.cos(p["rate"] * (x - z).sum()), {"rate": 2.0})
        >>> kj.gram(k, jnp.zeros((3, 1))).shape
        (3, 3)
        >>> tanimoto = kj.Function(lambda x, z: (x & z).sum() / (x | z).sum(), point_dtype=bool)
        >>> float(kj.gram(tanimoto, [[True, True], [True, False]])[0, 1])
        0.5
    """

    fn: Closure
    params: PyTree

    def __init__(
        self,
        fn: Callable[..., Array],
        params: PyTree = ...,
        *,
        point_dtype: DTypeLike | None = None,
    ) -> None:
        outer, inner = (None, fn) if params is ... else (fn, params)
        self.fn, self.params = _convert_function(outer, inner, point_dtype)

    def __call__(self, x: Array, z: Array) -> Array:
        x, z = as_float_point(x), as_float_point(z)
        # Unlike the function itself, its radial form has derivatives at x = z.
        if self.fn.accepts(self.params, x, z) and (recognised := self._recognise()):
            return recognised(x, z)
        return jnp.asarray(self.fn(self.params, x, z), jnp.result_type(x, z)).reshape(())

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        fn = self.fn.bind(self.params, point, point)
        if fn.result.size != 1:
            raise ValueError(
                f"kernel must return one number for a pair of points, but returns shape "
                f"{fn.result.shape}. Sum over the columns, or wrap a function of whole "
                "matrices in Batched."
            )
        return eqx.tree_at(lambda k: k.fn, self, fn)

    def _recognise(self) -> Kernel | None:
        return recognise_kernel(self.fn, self.params)

    def features(self, X: Array, Z: Array) -> tuple[Features, Features]:
        return form.features(X, Z) if (form := self._recognise()) else super().features(X, Z)

    def tile(self, A: Features, B: Features) -> Array:
        return form.tile(A, B) if (form := self._recognise()) else super().tile(A, B)

    def get_tile_spec(self, A: Features, B: Features) -> TileSpec | None:
        return (
            form.get_tile_spec(A, B) if (form := self._recognise()) else super().get_tile_spec(A, B)
        )

    def cost(self, d: int) -> float:
        return form.cost(d) if (form := self._recognise()) else super().cost(d)

    @property
    def symmetric(self) -> bool:
        return find_kernel_class(self.fn) is not None


class _Plain(Function):
    """A plain function, or any callable pytree, whose arrays are then the params."""

    def __init__(self, fn: KernelLike) -> None:
        self.fn, self.params = _convert_function(None, fn)


def _call_on_single_rows(fn: KernelLike, x: Array, z: Array) -> Array:
    return fn(x[None], z[None])


class Batched(Function):
    """The kernel whose matrix between the rows of X and Z is `fn(X, Z)`.

    Entry (i, j) must depend on X[i] and Z[j] alone. Matrix products in `fn` stay matrix
    products. `point_dtype` is as for `Function`.

    Examples:
        >>> k = kj.Batched(lambda X, Z: (1 + X @ Z.T) ** 2)
        >>> kj.gram(k, jnp.ones((2, 1))).tolist()
        [[4.0, 4.0], [4.0, 4.0]]
    """

    def __init__(self, fn: KernelLike, *, point_dtype: DTypeLike | None = None) -> None:
        self.fn, self.params = _convert_function(_call_on_single_rows, fn, point_dtype)


class Mapped(_Custom):
    """k(g(x), g(z)), for a map g of one point. It is applied to each point, not to each pair.

    Args:
        kernel: The kernel on the map's outputs.
        fn: A function, or a network such as an equinox module, whose arrays become leaves.
        params: If given, the map is `fn(params, x)`, as with Flax's `apply`.
        point_dtype: An integer or boolean type in which the map takes a point, as for an
            embedding. By default it takes floats.

    Examples:
        >>> first_column = kj.Mapped(kj.Gaussian(), lambda x: x[:1])
        >>> float(first_column(jnp.array([0.0, 1.0]), jnp.array([0.0, 5.0])))
        1.0
    """

    kernel: Kernel
    fn: Closure
    params: PyTree

    def __init__(
        self,
        kernel: KernelLike,
        fn: Callable[..., Array],
        params: PyTree = None,
        *,
        point_dtype: DTypeLike | None = None,
    ) -> None:
        self.kernel = as_kernel(kernel)
        outer, inner = (None, fn) if params is None else (fn, params)
        self.fn, self.params = _convert_function(outer, inner, point_dtype)

    @property
    def network(self) -> PyTree:
        """The network, or the `params`, with their present values."""
        return self._call.restore(self.params)

    def _map(self, x: Array) -> Array:
        x = as_float_point(x)
        return jnp.atleast_1d(self.fn(self.params, x)).astype(x.dtype)

    def __call__(self, x: Array, z: Array) -> Array:
        return self.kernel(self._map(x), self._map(z))

    def features(self, X: Array, Z: Array) -> tuple[Features, Features]:
        U = jax.vmap(self._map)(X)
        return self.kernel.features(U, U if Z is X else jax.vmap(self._map)(Z))

    def tile(self, A: Features, B: Features) -> Array:
        return self.kernel.tile(A, B)

    def get_tile_spec(self, A: Features, B: Features) -> TileSpec | None:
        return self.kernel.get_tile_spec(A, B)

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        fn = self.fn.bind(self.params, point)
        kernel = self.kernel.bind(jax.ShapeDtypeStruct(fn.result.shape or (1,), point.dtype))
        return eqx.tree_at(lambda k: (k.kernel, k.fn), self, (kernel, fn))

    def cost(self, d: int) -> float:
        return self.kernel.cost(self.fn.result.size)

    @property
    def symmetric(self) -> bool:
        return self.kernel.symmetric

    def definite(self) -> Definiteness:
        return self.kernel.definite()

    def smooth(self) -> bool | None:
        return self.point_dtype is None and self.kernel.smooth()

    def get_differentiability_order(self) -> float | None:
        return self.kernel.get_differentiability_order() if self.point_dtype is None else 0

    def resolution(self) -> None:
        return None


def as_kernel(kernel: KernelLike) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"kernel must be a function k(x, z) or a kernel such as Gaussian(), not {kernel!r:.60}."
        )
    return _Plain(kernel)
