"""A function spanned by a kernel and its derivatives at a set of centers."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from .._checks import arrays, frames, precision
from .._checks.runtime import Checks
from .._kernels.base import Kernel
from .._kernels.properties import check_discrete_points, is_definite
from .._linalg import compute_max_abs, safe_sqrt
from .._module import Module, is_traced
from .execution import Backend, ExecutionConfig
from .gram import Gram
from .jets import Coefficients, Expansion, Jets, evaluate_jets


class KernelFunction(Module):
    """f = Σⱼ coef[j] k(·, zⱼ) + Σⱼ gradient_coef[j]·∇_z k(·, zⱼ) + …, for centers zⱼ.

    Functions of one kernel form a vector space: `f + g`, `f - 2 * g`, `-f` and `f / 2` are
    functions too.

    Attributes:
        kernel: The kernel k.
        centers: The points zⱼ, of shape (m, *point).
        coef: α, of shape (m, *outputs).
        gradient_coef: β, of shape (m, *outputs, *point); None if there is no such term.
        higher_order_coefs: For p = 2, 3, …, the coefficients of Dᵖ_z k(·, zⱼ), of shape
            (m, *outputs, d, …, d) for points of d coordinates; None for an order with no term.
    """

    kernel: Kernel
    centers: Float[Array, "m *point"]
    coef: Float[Array, "m *outputs"]
    gradient_coef: Float[Array, "m ..."] | None
    point_ndim: int = eqx.field(static=True)
    """The axes of a point as the user gave it: zero if X was a vector."""
    higher_order_coefs: Coefficients = eqx.field(default=(), kw_only=True)
    column_labels: frames.ColumnLabels | None = eqx.field(static=True, default=None, kw_only=True)
    """The labels of the training columns, by which data frames are matched."""

    # So that `f.gradient` too can be passed into a jitted function.
    __getattribute__ = eqx.Module.__getattribute__
    __getstate__ = precision.get_pickle_state
    __setstate__ = precision.set_pickle_state
    # Makes NumPy delegate `scalar * f` to __rmul__.
    __array_ufunc__: ClassVar[None] = None

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `vmap` or `path` put on every leaf."""
        return self.centers.shape[: -1 - max(self.point_ndim, 1)]

    @property
    def _output_shape(self) -> tuple[int, ...]:
        return self.coef.shape[len(self._stack_shape) + 1 :]

    @property
    def _point_shape(self) -> tuple[int, ...]:
        return self.centers.shape[len(self._stack_shape) + 1 :]

    @property
    def _coefficients(self) -> Coefficients:
        """By order of differentiation."""
        has_derivatives = self.gradient_coef is not None or self.higher_order_coefs
        return (self.coef, self.gradient_coef, *self.higher_order_coefs)[
            : None if has_derivatives else 1
        ]

    def _run_on_stack(
        self, core: Callable[..., Array], *args: PyTree, execution: ExecutionConfig | None = None
    ) -> Array:
        """`core(execution, f, *args)` for each function f of the stack."""
        execution = execution or ExecutionConfig.from_options(data=(self.coef, args))
        # Labels are static, so without this each set of labels would compile again.
        f = self if self.column_labels is None else dataclasses.replace(self, column_labels=None)
        return execution.run(map_over_stack(core, len(self._stack_shape)), f, *args)

    def _read_points(self, original: ArrayLike) -> tuple[Array, tuple[int, ...], tuple[int, ...]]:
        """The points as rows, their leading axes, and the shape of one as it was given."""
        original, _ = frames.align_columns("X", original, self.column_labels)
        X = arrays.as_numeric_array("X", original)
        point = given = self.centers.shape[len(self._stack_shape) + 1 :]
        if self.point_ndim == 0 and X.ndim <= 1:
            given = ()
        leading = X.shape[: max(X.ndim - len(given), 0)]
        if X.shape[len(leading) :] != given:
            raise ValueError(
                f"X has shape {X.shape}, but this function takes points of shape {point}. "
                "Pass the same columns as in training, with one point a row."
            )
        X = X.reshape(math.prod(leading), *point)
        dtype = arrays.get_working_dtype(X, self.coef)
        check_discrete_points("X", self.kernel, X, dtype)
        if not self._stack_shape:
            arrays.check_rounding("X", original, X, dtype, self.kernel.resolution, training=False)
        return arrays.cast_array(X, dtype), leading, given

    @precision.evaluate_in_own_precision
    def __call__(
        self,
        X: ArrayLike,
        *,
        memory: int | None = None,
        mesh: Mesh | None = None,
        backend: Backend = "auto",
    ) -> Array:
        """The values at X, which may have any leading axes, or none."""
        X, leading, _ = self._read_points(X)
        execution = ExecutionConfig.from_options(memory, mesh, backend, (X, self.coef))
        values = self._run_on_stack(_compute_values, X, execution=execution)
        return _reshape(values, (*self._stack_shape, *leading, *self._output_shape))

    @precision.evaluate_in_own_precision
    def gradient(
        self,
        X: ArrayLike,
        *,
        memory: int | None = None,
        mesh: Mesh | None = None,
        backend: Backend = "auto",
    ) -> Array:
        """The gradients at X, of shape (..., *outputs, *point)."""
        X, leading, point = self._read_points(X)
        execution = ExecutionConfig.from_options(memory, mesh, backend, (X, self.coef))
        gradients = self._run_on_stack(_compute_gradients, X, execution=execution)
        return _reshape(gradients, (*self._stack_shape, *leading, *self._output_shape, *point))

    @precision.evaluate_in_own_precision
    def inner(self, other: "KernelFunction") -> Array:
        """⟨f, g⟩ in the kernel's Hilbert space, for each output. g must have the same kernel."""
        if other.coef.dtype.itemsize > self.coef.dtype.itemsize:
            return other.inner(self)
        if self._stack_shape and other._stack_shape not in ((), self._stack_shape):
            raise ValueError(
                f"Both stacks must have one shape, not {self._stack_shape} and "
                f"{other._stack_shape}. Index one of them."
            )
        checks = _check_same_space(self, other)
        execution = ExecutionConfig.from_options(data=(self.coef, other.coef))
        product = checks.enforce(execution.run(_compute_stacked_inner_product, self, other))
        return self._check_definiteness().enforce(product)

    @precision.evaluate_in_own_precision
    def rkhs_norm(self) -> Array:
        """‖f‖ in the kernel's Hilbert space, for each output."""
        checks = self._check_definiteness()
        return checks.enforce(self._run_on_stack(_compute_norm))

    def _check_definiteness(self) -> Checks:
        checks = Checks()
        checks.require(
            is_definite(self.kernel, self.centers, len(self._stack_shape)),
            "An indefinite kernel has no Hilbert space norm. Use the norm of coef instead.",
        )
        return checks

    def _with_terms(
        self, centers: Array, coefficients: Coefficients, labels: frames.ColumnLabels | None
    ) -> "KernelFunction":
        coef, gradient_coef = (*coefficients, None)[:2]
        assert coef is not None
        return KernelFunction(
            self.kernel,
            centers,
            coef,
            gradient_coef,
            self.point_ndim,
            higher_order_coefs=coefficients[2:],
            column_labels=labels,
        )

    def __getitem__(self, index: Any) -> Self:
        if not self._stack_shape:
            raise TypeError("This is one fit, not a stack of them. Call it to predict.")
        if isinstance(index, int):
            index = range(self._stack_shape[0])[index]
        with preserve_float64(self):
            return jax.tree.map(lambda leaf: leaf[index], self)

    def __mul__(self, factor: ArrayLike) -> "KernelFunction":
        if callable(factor):
            return NotImplemented
        with preserve_float64(self):
            factor = arrays.check_shape("A factor of a function", factor, ())
            scale = lambda c: c * arrays.cast_array(factor, c.dtype)
            coefficients = jax.tree.map(scale, self._coefficients)
        return self._with_terms(self.centers, coefficients, self.column_labels)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "KernelFunction":
        if callable(divisor):
            return NotImplemented
        return self * (1 / divisor)  # type: ignore[operator]

    def __neg__(self) -> "KernelFunction":
        return self * -1

    def __add__(self, other: "KernelFunction") -> "KernelFunction":
        # The built-in `sum` starts from the integer zero.
        if isinstance(other, int) and other == 0:
            return self
        if not isinstance(other, KernelFunction):
            return NotImplemented
        shapes = [(f._stack_shape, f._output_shape) for f in (self, other)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"Both functions must have the same (stack, output) shapes, not {shapes[0]} and "
                f"{shapes[1]}. Index the stack, or fit both with y of one shape."
            )
        axis = len(self._stack_shape)
        with preserve_float64(self, other):
            checks = _check_same_space(self, other)
            centers = jnp.concatenate([self.centers, other.centers], axis)
            coefficients = concatenate_coefficients(
                [self._coefficients, other._coefficients],
                [self.centers.shape[axis], other.centers.shape[axis]],
                axis,
            )
            coefficients = jax.tree.map(checks.enforce, coefficients)
        return self._with_terms(centers, coefficients, self.column_labels or other.column_labels)

    __radd__ = __add__

    def __sub__(self, other: "KernelFunction") -> "KernelFunction":
        return self + -other if isinstance(other, KernelFunction) else NotImplemented


def preserve_float64(*functions: KernelFunction) -> contextlib.AbstractContextManager:
    """A context in which JAX does not round the arrays of `functions`, even if x64 is off."""
    for f in functions:
        precision.check_not_rounded(f)
    has_float64 = any(f.coef.dtype == np.float64 for f in functions)
    return jax.enable_x64(True) if has_float64 else contextlib.nullcontext()


def concatenate_coefficients(
    terms: list[Coefficients], center_counts: list[int], axis: int = 0
) -> Coefficients:
    """The coefficients of a sum, with zeros where one of its terms lacks an order."""

    def concatenate(order: int) -> Array | None:
        parts = [term[order] if order < len(term) else None for term in terms]
        like = next((part for part in parts if part is not None), None)
        if like is None:
            return None
        create_zeros = lambda count: jnp.zeros(
            (*like.shape[:axis], count, *like.shape[axis + 1 :]), like.dtype
        )
        pairs = zip(parts, center_counts, strict=True)
        return jnp.concatenate(
            [create_zeros(count) if c is None else c for c, count in pairs], axis
        )

    return tuple(map(concatenate, range(max(map(len, terms)))))


def _check_same_space(f: KernelFunction, g: KernelFunction) -> Checks:
    """The conditions for f and g to be in one Hilbert space. g may be outside f's stack."""
    frames.check_same_order("other", g.column_labels, f.column_labels)
    if f._point_shape != g._point_shape:
        raise ValueError(
            f"Both functions must take points of one shape, not {f._point_shape} and "
            f"{g._point_shape}. Fit both on the same columns."
        )
    (f_leaves, f_structure), (g_leaves, g_structure) = (jax.tree.flatten(h.kernel) for h in (f, g))
    checks = Checks()
    message = (
        "Both functions must have the same kernel, with the same parameters and dtype{}. Fit both "
        "with one kernel, or combine their values instead."
    )
    checks.require(f_structure == g_structure, message)  # type: ignore[operator]
    for a, b in zip(f_leaves, g_leaves, strict=True):
        if a is not b:
            xp = jnp if is_traced(a) or is_traced(b) else np
            a, b = (xp.reshape(x, (math.prod(h._stack_shape), -1)) for x, h in ((a, f), (b, g)))
            checks.require(a.shape[1] == b.shape[1] and (a == b).all(), message)
    return checks


def _reshape(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else x.reshape(shape)


@functools.cache
def map_over_stack(core: Callable[..., Array], depth: int) -> Callable[..., Array]:
    def run_each(execution: ExecutionConfig, f: KernelFunction, *args: PyTree) -> Array:
        return jax.vmap(lambda f: map_over_stack(core, depth - 1)(execution, f, *args))(f)

    return run_each if depth else core


def _flatten_coefficients(f: KernelFunction) -> Coefficients:
    """Each with shape (m, outputs, d, …, d)."""
    shape, d = (len(f.centers), math.prod(f._output_shape)), math.prod(f._point_shape)
    return tuple(
        None if c is None else c.reshape(*shape, *[d] * order)
        for order, c in enumerate(f._coefficients)
    )


def _compute_jets(execution: ExecutionConfig, f: KernelFunction, X: Array, order: int) -> Jets:
    """Each with shape (n, outputs, d, …, d)."""
    kernel, Z = f.kernel.with_dtype(X.dtype), f.centers.astype(X.dtype)
    coefficients = jax.tree.map(lambda c: c.astype(X.dtype), _flatten_coefficients(f))
    shape, d = (X.shape[0], math.prod(f._output_shape)), math.prod(f._point_shape)
    if shape[0] == 0:
        return tuple(jnp.zeros((*shape, *[d] * p), X.dtype) for p in range(order + 1))
    if len(coefficients) == 1 and order == 0:
        return (Gram(kernel, X, Z, execution).matmul(coefficients[0]),)
    evaluate = lambda c: evaluate_jets(execution, kernel, X, Expansion(Z, c), order)
    if shape[1] > 1:
        return jax.vmap(evaluate, 1, 1)(coefficients)
    return tuple(jet[:, None] for jet in evaluate(jax.tree.map(lambda c: c[:, 0], coefficients)))


def _compute_values(execution: ExecutionConfig, f: KernelFunction, X: Array) -> Array:
    return _compute_jets(execution, f, X, 0)[0].reshape(X.shape[0], *f._output_shape)


def _compute_gradients(execution: ExecutionConfig, f: KernelFunction, X: Array) -> Array:
    return _compute_jets(execution, f, X, 1)[1].reshape(X.shape[0], *f._output_shape, *X.shape[1:])


def _compute_inner_product(
    execution: ExecutionConfig, f: KernelFunction, g: KernelFunction
) -> Array:
    dtype = arrays.get_working_dtype(f.coef, g.coef, g.centers)
    cast = lambda x: x.astype(dtype)
    coefficients = jax.tree.map(cast, _flatten_coefficients(g))
    jets = _compute_jets(execution, f, cast(g.centers), len(coefficients) - 1)
    terms = [
        (jet * c).sum((0, *range(2, c.ndim)))
        for jet, c in zip(jets, coefficients, strict=True)
        if c is not None
    ]
    return sum(terms[1:], terms[0]).reshape(jnp.broadcast_shapes(f._output_shape, g._output_shape))


def _compute_stacked_inner_product(
    execution: ExecutionConfig, f: KernelFunction, g: KernelFunction
) -> Array:
    axes = tuple(0 if h._stack_shape else None for h in (f, g))
    if axes == (None, None):
        return _compute_inner_product(execution, f, g)
    return jax.vmap(functools.partial(_compute_stacked_inner_product, execution), axes)(f, g)


def _compute_norm(execution: ExecutionConfig, f: KernelFunction) -> Array:
    return safe_sqrt(_compute_inner_product(execution, f, f))


def compute_derivative_norms(
    execution: ExecutionConfig, f: KernelFunction, X: Array, weights: Float[Array, " n"] | None
) -> Array:
    gradients = _compute_gradients(execution, f, X)
    scale = compute_max_abs(gradients)
    return scale * safe_sqrt(jnp.average(jnp.square(gradients / scale), 0, weights))
