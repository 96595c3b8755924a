"""Kernels derived from another: its partial derivatives, and the Mercer kernel it induces."""

import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays, frames
from .._checks.runtime import Checks
from .base import Features, Kernel, KernelLike
from .discrete import as_float_point
from .function import as_kernel


def get_coordinate_index(a: int | tuple[int, ...], shape: tuple[int, ...]) -> int:
    """The index of coordinate `a`, a number or a tuple, in a flattened point."""
    indices = np.arange(math.prod(shape))
    try:
        return int((indices.reshape(shape) if isinstance(a, tuple) else indices)[a])
    except (IndexError, TypeError) as error:
        raise ValueError(f"a = {a!r} is not a coordinate of points of shape {shape}.") from error


class Derivative(Kernel):
    """The partial derivative of `kernel` in coordinate `a` of its argument `argnum`."""

    kernel: Kernel
    a: int | tuple[int, ...] = eqx.field(static=True)
    argnum: int = eqx.field(static=True)

    def _get_orders(self) -> tuple[int, float | None]:
        """The number of nested derivatives, and the differentiability order of their kernel."""
        if not isinstance(self.kernel, Derivative):
            return 1, self.kernel.get_differentiability_order()
        count, order = self.kernel._get_orders()
        return count + 1, order

    @property
    def _may_have_cusp(self) -> bool:
        """Whether it may amplify the rounding error of a distance from a matrix product."""
        count, order = self._get_orders()
        return count >= 2 * (order or 1)

    def _create_direction(self, shape: tuple[int, ...], like: Array) -> Array:
        unit = np.arange(math.prod(shape)) == get_coordinate_index(self.a, shape)
        return jnp.broadcast_to(unit.reshape(shape), like.shape).astype(like.dtype)

    def _compute_jvp[T](
        self,
        fn: Callable[[Features, Features], T],
        pair: tuple[Features, Features],
        tangent: Features,
    ) -> tuple[T, T]:
        def call(variable: Features) -> T:
            return fn(pair[0], variable) if self.argnum else fn(variable, pair[1])

        return jax.jvp(call, (pair[self.argnum],), (tangent,))

    def __call__(self, x: Array, z: Array) -> Array:
        x, z = as_float_point(x), as_float_point(z)
        variable = (x, z)[self.argnum]
        direction = self._create_direction(variable.shape, variable)
        value = self._compute_jvp(self.kernel, (x, z), direction)[1]
        count, order = self._get_orders()
        # Order 2p + 1 jumps at x = z, where it is the symmetric derivative. Higher ones diverge.
        if order is not None and count > 2 * order + 1:
            return jnp.where((x == z).all(), jnp.nan, value)
        return value

    def features(self, X: Array, Z: Array) -> tuple[Features, Features]:
        if self._may_have_cusp:
            return super().features(X, Z)
        direction = self._create_direction(X.shape[1:], (X, Z)[self.argnum])
        (A, B), (dA, dB) = self._compute_jvp(self.kernel.features, (X, Z), direction)
        return (A, (B, dB)) if self.argnum else ((A, dA), B)

    def tile(self, A: Features, B: Features) -> Array:
        if self._may_have_cusp:
            return super().tile(A, B)
        variable, tangent = (A, B)[self.argnum]
        pair = (A, variable) if self.argnum else (variable, B)
        return self._compute_jvp(self.kernel.tile, pair, tangent)[1]

    def cost(self, d: int) -> float:
        return max(2 * self.kernel.cost(d), super().cost(d) if self._may_have_cusp else 0)

    def get_differentiability_order(self) -> float | None:
        return math.inf if self._get_orders()[1] == math.inf else None


def derivative(kernel: KernelLike, a: int | tuple[int, ...], argnum: int = 0) -> Kernel:
    """The kernel ∂k(x, z)/∂xₐ, written (∂ₐk)ₓ(z), by autodiff.

    Args:
        kernel: Any kernel or plain function.
        a: The coordinate: a column number, or a tuple for points with several axes.
        argnum: 0 differentiates in x, and 1 in z.

    Examples:
        >>> mixed = kj.derivative(kj.derivative(kj.Matern32(), 0), 0, argnum=1)
        >>> round(float(mixed(jnp.ones(2), jnp.ones(2))), 4)
        3.0
    """
    if argnum not in (0, 1):
        raise ValueError(f"argnum must be 0 (for x) or 1 (for z), but is {argnum!r}.")
    a = a if isinstance(a, tuple) else arrays.check_integer("a", a, least=-(2**31))
    return Derivative(as_kernel(kernel), a, int(argnum))


class Induced(Kernel):
    """K̃(x, t) = (1/m) Σⱼ k(x, uⱼ) k(t, uⱼ), over a sample u₁, …, uₘ.

    It estimates ∫ k(x, u) k(t, u) dρ(u), and is symmetric and positive semi-definite whatever k
    is. A product with its matrix is two products with k's, and stores neither.

    Examples:
        >>> X = jnp.linspace(-1, 1, 30)
        >>> kj.check_kernel(kj.Induced(kj.Tanh(offset=-1), X), X).positive
        True
    """

    kernel: Kernel
    sample: Float[Array, "m *point"]
    column_labels: frames.ColumnLabels | None = eqx.field(static=True)
    fixed: ClassVar[tuple[str, ...]] = ("sample",)

    def __init__(self, kernel: KernelLike, X: ArrayLike) -> None:
        self.kernel, points = as_kernel(kernel), arrays.as_point_array("X", X)
        dtype = arrays.get_working_dtype(points)
        arrays.check_rounding("X", X, points, dtype, self.kernel.resolution)
        Checks().require_finite("X", points)
        self.sample = jnp.asarray(arrays.cast_array(points, dtype))
        self.column_labels = frames.get_column_labels(X)

    def _evaluate_on_sample(self, X: Array) -> Array:
        return self.kernel.tile(*self.kernel.features(X, self.sample)) / len(self.sample) ** 0.5

    def __call__(self, x: Array, z: Array) -> Array:
        compute_row = jax.vmap(self.kernel, (None, 0))
        return (compute_row(x, self.sample) * compute_row(z, self.sample)).mean()

    def features(self, X: Array, Z: Array) -> tuple[Features, Features]:
        return self._evaluate_on_sample(X), self._evaluate_on_sample(Z)

    def tile(self, A: Features, B: Features) -> Array:
        return A @ B.T

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        if point.shape != self.sample.shape[1:]:
            raise ValueError(
                f"Induced has a sample of points of shape {self.sample.shape[1:]}, but X's have "
                f"shape {point.shape}. Give both the same columns."
            )
        return eqx.tree_at(lambda k: k.kernel, self, self.kernel.bind(point))

    def cost(self, d: int) -> float:
        return 20 + 2 * len(self.sample)

    @property
    def symmetric(self) -> bool:
        return True

    def definite(self) -> bool:
        return True

    def smooth(self) -> bool | None:
        return self.kernel.smooth() or None

    def get_differentiability_order(self) -> float | None:
        return math.inf if self.kernel.get_differentiability_order() == math.inf else None
