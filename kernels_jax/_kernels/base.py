"""The kernel interface, and the algebra that every kernel inherits."""

import abc
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, PyTree

from .._checks.arrays import as_numeric_array, cast_array, check_shape
from .._checks.frames import check_unlabelled
from .._checks.runtime import Checks
from .._module import Module, is_traced
from .discrete import call_on_discrete_points
from .tile_spec import TileSpec
from .tracing import Closure

type Parameter = PyTree[ArrayLike]
"""A number, a list or an array as an argument; a float array once stored."""

type Features = PyTree[Array]
"""Arrays with one row for each point."""

type KernelLike = Callable[[Array, Array], Array]

type Definiteness = bool | Bool[Array, ""] | None
"""An array if it depends on a parameter's value, and None if it is unknown."""


def as_parameter_array(value: Array | np.ndarray) -> Array | np.ndarray:
    """A float array. Host values stay in float64 until `with_dtype`, even while x64 is off."""
    is_on_device = isinstance(value, jax.Array)
    return cast_array(
        value, jax.dtypes.canonicalize_dtype(float) if is_on_device else np.dtype(float)
    )


def parameter_field(
    name: str, default: float, *, scalar: bool = False, kw_only: bool = False
) -> Any:
    """A field that holds a float array, so that a new value never recompiles."""

    def convert(value: Parameter) -> Array | np.ndarray:
        check_unlabelled(name, value)
        value = check_shape(name, value, ()) if scalar else as_numeric_array(name, value)
        return as_parameter_array(value)

    return eqx.field(default=default, converter=convert, kw_only=kw_only)


class Kernel(Module):
    """A function k(x, z) of two points.

    Kernels combine with `+`, `-` and `*`, with each other, with plain functions and with
    numbers. A subclass needs only `__call__`.
    """

    positive: ClassVar[tuple[str, ...]] = ()
    """Fields that must be greater than zero. Tuning works on their logarithms."""

    nonnegative: ClassVar[tuple[str, ...]] = ()
    """Fields that may take any value, but that tuning keeps from changing sign."""

    fixed: ClassVar[tuple[str, ...]] = ()
    """Fields that hold data, which tuning does not change."""

    point_dtype: ClassVar[DTypeLike | None] = None
    """An integer or boolean type in which `__call__` takes its points; None for floats."""

    # Makes NumPy hand `array * kernel` to __rmul__.
    __array_ufunc__: ClassVar[None] = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # An inherited description would not describe a subclass's own tile.
        if {"features", "tile"} & vars(cls).keys() and "get_tile_spec" not in vars(cls):
            cls.get_tile_spec = Kernel.get_tile_spec  # type: ignore[method-assign]
        dtype, call = cls.point_dtype, cls.__call__
        if dtype is not None and not isinstance(dtype, property):
            cls.__call__ = lambda self, x, z: call_on_discrete_points(  # type: ignore[method-assign]
                functools.partial(call, self), dtype, x, z
            )

    def __check_init__(self) -> None:
        for name in self.positive:
            if not is_traced(getattr(self, name)):
                Checks().require_positive(name, getattr(self, name))

    @abc.abstractmethod
    def __call__(self, x: Float[Array, "*point"], z: Float[Array, "*point"]) -> Float[Array, ""]:
        """The value at one pair of points."""

    def features(
        self, X: Float[Array, "n *point"], Z: Float[Array, "m *point"]
    ) -> tuple[Features, Features]:
        """The work that is done once for each point. Row i of each result is for point i."""
        return X, Z

    def tile(self, A: Features, B: Features) -> Float[Array, "n m"]:
        """The matrix of values between two blocks of features."""
        return jax.vmap(jax.vmap(self, (None, 0)), (0, None))(A, B)

    def get_tile_spec(self, A: Features, B: Features) -> TileSpec | None:
        """`tile(A, B)` as a profile of distances and dot products; None if it is not one."""
        return None

    def bind(self, point: jax.ShapeDtypeStruct) -> "Kernel":
        """Check the kernel against points like `point`, and trace any user function in it."""
        return self.map_children(lambda child: child.bind(point))

    def with_dtype(self, dtype: DTypeLike) -> Self:
        """The kernel with its float parameters in `dtype`."""

        def convert(leaf: PyTree) -> PyTree:
            is_float = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
            return cast_array(leaf, np.dtype(dtype)) if is_float else leaf

        # The values in a closure have the types that its jaxpr takes.
        return jax.tree.map(convert, self, is_leaf=lambda node: isinstance(node, Closure))

    def cost(self, d: int) -> float:
        """Roughly the time of one entry of a tile, in matrix-product flops."""
        return 200 + 60 * d

    @property
    def symmetric(self) -> bool:
        """Whether k(x, z) = k(z, x) is known to hold."""
        return False

    def definite(self) -> Definiteness:
        """Whether the kernel is symmetric and positive semi-definite; None if unknown."""
        return None

    def smooth(self) -> bool | None:
        """Whether ∂²k/∂x∂z exists at x = z; None if unknown."""
        order = self.get_differentiability_order()
        return None if order is None else order >= 1

    def get_differentiability_order(self) -> float | None:
        """The largest p such that all derivatives of order ≤ p in x and ≤ p in z exist at x = z.

        It is infinite for an analytic kernel, and None if unknown.
        """
        return None if self.point_dtype is None else 0

    def resolution(self) -> np.ndarray | None:
        """The distance along each column over which the kernel changes; None if unknown."""
        known = [r for child in self.children() if (r := child.resolution()) is not None]
        return functools.reduce(np.minimum, known) if known else None

    def children(self) -> list["Kernel"]:
        leaves = jax.tree.leaves(self, is_leaf=lambda k: k is not self and isinstance(k, Kernel))
        return [leaf for leaf in leaves if isinstance(leaf, Kernel)]

    def map_children(self, fn: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        return jax.tree.map(
            lambda leaf: fn(leaf) if isinstance(leaf, Kernel) else leaf,
            self,
            is_leaf=lambda k: k is not self and isinstance(k, Kernel),
        )

    def walk(self) -> Iterator["Kernel"]:
        """This kernel and every kernel inside it."""
        yield self
        for child in self.children():
            yield from child.walk()

    if TYPE_CHECKING:
        # algebra.py defines these, since their results are subclasses of this class.
        def __add__(self, other: KernelLike | ArrayLike) -> "Kernel": ...
        def __radd__(self, other: KernelLike | ArrayLike) -> "Kernel": ...
        def __sub__(self, other: KernelLike | ArrayLike) -> "Kernel": ...
        def __rsub__(self, other: KernelLike | ArrayLike) -> "Kernel": ...
        def __mul__(self, other: KernelLike | ArrayLike) -> "Kernel": ...
        def __rmul__(self, other: KernelLike | ArrayLike) -> "Kernel": ...
        def __truediv__(self, other: ArrayLike) -> "Kernel": ...
        def __neg__(self) -> "Kernel": ...


class LengthScaled(Kernel):
    """A symmetric kernel with a length scale: a scalar, or one per column."""

    lengthscale: eqx.AbstractVar[Parameter]
    positive: ClassVar[tuple[str, ...]] = ("lengthscale",)

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        for name in self.positive:
            shape = np.shape(getattr(self, name))
            if len(shape) > point.ndim or any(
                a not in (1, b) for a, b in zip(shape[::-1], point.shape[::-1], strict=False)
            ):
                raise ValueError(
                    f"{name} has shape {shape}, but a point has shape {point.shape}. "
                    "Give one number, or one for each column."
                )
        return self

    @property
    def symmetric(self) -> bool:
        return True

    def get_column_scales(self, X: Float[Array, "n *point"]) -> Float[Array, " d"]:
        """The length scale of each coordinate of a flattened point."""
        return jnp.broadcast_to(self.lengthscale, X.shape[1:]).ravel()

    def scale_point(self, x: Float[Array, "*point"]) -> Float[Array, "*point"]:
        """x / lengthscale."""
        shape = np.broadcast_shapes(jnp.shape(x), np.shape(self.lengthscale))
        return jnp.broadcast_to(x, shape) / jnp.broadcast_to(self.lengthscale, shape)


def flatten_points(X: Float[Array, "n *point"]) -> Float[Array, "n d"]:
    return X.reshape(X.shape[0], math.prod(X.shape[1:]))
