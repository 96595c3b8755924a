"""Sums, products and multiples of kernels. Each keeps the fast tiles of its parts."""

import abc
import math
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._checks.arrays import check_shape
from .._module import is_traced
from .base import Definiteness, Features, Kernel, KernelLike, Parameter, parameter_field
from .function import as_kernel
from .tile_spec import TileSpec


class Constant(Kernel):
    """k(x, z) = value. Adding a number to a kernel adds this: a penalised intercept."""

    value: Parameter = parameter_field("value", 1.0, scalar=True)
    nonnegative: ClassVar[tuple[str, ...]] = ("value",)

    def __call__(self, x: Array, z: Array) -> Array:
        return jnp.asarray(self.value)

    def get_tile_spec(self, A: Features, B: Features) -> TileSpec | None:
        return TileSpec((), lambda values, errors: self.value)

    def cost(self, d: int) -> float:
        return 0

    @property
    def symmetric(self) -> bool:
        return True

    def definite(self) -> Definiteness:
        return self.value >= 0

    def get_differentiability_order(self) -> float:
        return math.inf


class _Pair(Kernel):
    left: Kernel
    right: Kernel

    @abc.abstractmethod
    def combine(self, a: Array, b: Array) -> Array: ...

    def __call__(self, x: Array, z: Array) -> Array:
        return self.combine(self.left(x, z), self.right(x, z))

    def features(self, X: Array, Z: Array) -> tuple[Features, Features]:
        left, right = self.left.features(X, Z), self.right.features(X, Z)
        return (left[0], right[0]), (left[1], right[1])

    def tile(self, A: Features, B: Features) -> Array:
        return self.combine(self.left.tile(A[0], B[0]), self.right.tile(A[1], B[1]))

    def get_tile_spec(self, A: Features, B: Features) -> TileSpec | None:
        left, right = self.left.get_tile_spec(A[0], B[0]), self.right.get_tile_spec(A[1], B[1])
        return left and right and left.combine(right, self.combine)

    def cost(self, d: int) -> float:
        return self.left.cost(d) + self.right.cost(d)

    @property
    def symmetric(self) -> bool:
        return self.left.symmetric and self.right.symmetric

    def definite(self) -> Definiteness:
        left, right = self.left.definite(), self.right.definite()
        # An indefinite part does not decide the result: 2k − k is definite.
        if left is None or right is None or left is False or right is False:
            return None
        return left & right

    def smooth(self) -> bool | None:
        parts = (self.left.smooth(), self.right.smooth())
        return False if False in parts else None if None in parts else True

    def get_differentiability_order(self) -> float | None:
        left, right = (part.get_differentiability_order() for part in (self.left, self.right))
        return None if left is None or right is None else min(left, right)


class Sum(_Pair):
    def combine(self, a: Array, b: Array) -> Array:
        return a + b


class Product(_Pair):
    def combine(self, a: Array, b: Array) -> Array:
        return a * b


class _Multiple(Kernel):
    kernel: Kernel

    @abc.abstractmethod
    def multiply(self, values: Array) -> Array: ...

    def __call__(self, x: Array, z: Array) -> Array:
        return self.multiply(self.kernel(x, z))

    def features(self, X: Array, Z: Array) -> tuple[Features, Features]:
        return self.kernel.features(X, Z)

    def tile(self, A: Features, B: Features) -> Array:
        return self.multiply(self.kernel.tile(A, B))

    def get_tile_spec(self, A: Features, B: Features) -> TileSpec | None:
        spec = self.kernel.get_tile_spec(A, B)
        return spec and spec.map_values(self.multiply)

    def cost(self, d: int) -> float:
        return self.kernel.cost(d)

    @property
    def symmetric(self) -> bool:
        return self.kernel.symmetric

    def smooth(self) -> bool | None:
        return self.kernel.smooth()

    def get_differentiability_order(self) -> float | None:
        return self.kernel.get_differentiability_order()


class Scaled(_Multiple):
    scale: Parameter = parameter_field("scale", 1.0, scalar=True)
    nonnegative: ClassVar[tuple[str, ...]] = ("scale",)

    def multiply(self, values: Array) -> Array:
        return self.scale * values

    def definite(self) -> Definiteness:
        inner = self.kernel.definite()
        return inner if inner is None or inner is False else inner & (self.scale >= 0)


class Negated(_Multiple):
    def multiply(self, values: Array) -> Array:
        return jnp.negative(values)


def _build_signed(number: ArrayLike, build: Callable[[ArrayLike], Kernel]) -> Kernel:
    """A known minus sign goes into the structure, so that tuning can work on logarithms."""
    value = check_shape("A number combined with a kernel", number, ())
    if not is_traced(value) and float(value) < 0:
        return Negated(build(-float(value)))
    return build(value)


def _as_term(value: KernelLike | ArrayLike) -> Kernel:
    return as_kernel(value) if callable(value) else _build_signed(value, Constant)


def _add(left: KernelLike | ArrayLike, right: KernelLike | ArrayLike) -> Kernel:
    # The built-in `sum` starts from the integer zero.
    if isinstance(left, int) and left == 0:
        return _as_term(right)
    return Sum(_as_term(left), _as_term(right))


def _multiply(kernel: Kernel, other: KernelLike | ArrayLike) -> Kernel:
    if callable(other):
        return Product(kernel, as_kernel(other))
    return _build_signed(other, lambda scale: Scaled(kernel, scale))


_OPERATORS = {
    "__add__": _add,
    "__radd__": lambda kernel, other: _add(other, kernel),
    "__sub__": lambda kernel, other: _add(kernel, Negated(_as_term(other))),
    "__rsub__": lambda kernel, other: _add(other, Negated(kernel)),
    "__mul__": _multiply,
    "__rmul__": _multiply,
    "__truediv__": lambda kernel, other: _multiply(kernel, 1 / other),
    "__neg__": lambda kernel: Negated(kernel),
}
for _name, _method in _OPERATORS.items():
    setattr(Kernel, _name, _method)
