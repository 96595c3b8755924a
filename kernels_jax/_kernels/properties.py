"""Preparing a kernel for a data set, and checking its definiteness and differentiability."""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, PyTree, Shaped

from .._checks import frames
from .._checks.runtime import Checks
from .._linalg import get_epsilon
from .._module import is_traced, jit_with_options
from .base import Kernel, KernelLike
from .derived import Induced
from .discrete import get_exact_range
from .function import Function, Mapped, as_kernel

_DEFINITENESS_ROW_COUNT = 256
"""The number of rows of X on which definiteness is tested."""

_DIFFERENTIABILITY_ROW_COUNT = 4
"""The number of rows of X at which derivatives are compared with difference quotients."""

_DERIVATIVE_ROW_COUNT = 32
"""The number of rows of X between which a custom kernel's derivatives are tested for NaN."""

_STEP_SIZES = 0.25 ** np.arange(14)
"""The steps of the difference quotients, as fractions of the range of X."""

_QUOTIENT_TOL = 0.1
"""The largest relative difference between a derivative and its difference quotient."""

_MIN_RESOLVED_DIFFERENCE = 100
"""A finite difference below this many units in the last place is ignored as rounding error."""

type _Bivariate = Callable[[Array, Array], Array]


def prepare_kernel(
    kernel: KernelLike, point: tuple[int, ...], dtype: DTypeLike, checks: Checks
) -> Kernel:
    """The kernel with its parameters checked and cast, and its functions traced."""
    kernel = as_kernel(kernel).with_dtype(dtype).bind(jax.ShapeDtypeStruct(point, dtype))
    for part in kernel.walk():
        for name in part.positive:
            checks.require_positive(name, getattr(part, name))
    return kernel


def check_sample_labels(kernel: Kernel, labels: frames.ColumnLabels | None) -> None:
    """Raise if the sample of an `Induced` in `kernel` has other column labels than the data."""
    if labels is None or isinstance(kernel, Mapped):
        return
    if isinstance(kernel, Induced):
        frames.check_same_order("The sample of Induced", kernel.column_labels, labels)
    for child in kernel.children():
        check_sample_labels(child, labels)


def _has_custom_code(kernel: Kernel) -> bool:
    is_built_in = lambda part: type(part).__module__.startswith("kernels_jax.")
    return any(isinstance(k, Function | Mapped) or not is_built_in(k) for k in kernel.walk())


def get_point_dtypes(kernel: Kernel) -> list[np.dtype]:
    """The integer or boolean types in which parts of `kernel` take the points of a data set."""
    if kernel.point_dtype is not None:
        return [np.dtype(kernel.point_dtype)]
    children = [] if isinstance(kernel, Mapped) else kernel.children()
    return [dtype for child in children for dtype in get_point_dtypes(child)]


def check_discrete_points(
    name: str, kernel: Kernel, X: Shaped[Array | np.ndarray, "n *point"], dtype: DTypeLike
) -> None:
    """Refuse points that would change their meaning for `kernel` when held as floats of `dtype`."""
    if is_traced(X) or not getattr(X, "is_fully_addressable", True):
        return
    remedy = "Renumber them from zero, or enable jax_enable_x64 and pass float64 targets."
    for point_dtype in get_point_dtypes(kernel):
        values, (lowest, highest) = np.asarray(X, float), get_exact_range(point_dtype, dtype)
        # NaN is reported by the check for finite values, or propagates to a prediction.
        invalid = values[(np.floor(values) < values) | (values < lowest) | (values > highest)]
        if invalid.size:
            raise ValueError(
                f"{name} holds {invalid[0]:.16g}, but with point_dtype={point_dtype} and "
                f"{np.dtype(dtype)} arithmetic the points must be whole numbers from {lowest} to "
                f"{highest}. {remedy * (point_dtype.kind != 'b')}"
            )
    # A custom kernel may compare points for equality.
    if np.issubdtype(X.dtype, np.integer) and _has_custom_code(kernel):
        values = np.asarray(X).reshape(len(X), math.prod(X.shape[1:]))
        may_round = np.abs(values, dtype=float).max(0, initial=0) > 2.0 ** jnp.finfo(dtype).nmant
        for column in np.flatnonzero(may_round):
            distinct = np.unique(values[:, column])
            if (merged := np.flatnonzero(np.diff(distinct.astype(dtype)) == 0)).size:
                raise ValueError(
                    f"Column {column} of {name} holds {distinct[merged[0]]} and "
                    f"{distinct[merged[0] + 1]}, which are equal in {np.dtype(dtype)}. {remedy} "
                    "If the difference does not matter, pass floats."
                )


def _sample_rows(X: Float[Array, "n *point"], max_count: int) -> Float[Array, "k *point"]:
    return X[:: -(-len(X) // max_count)]


@jit_with_options
def _test_definiteness(kernel: Kernel, X: Float[Array, "n *point"]) -> Bool[Array, ""]:
    kernel, X = jax.lax.stop_gradient((kernel, _sample_rows(X, _DEFINITENESS_ROW_COUNT)))
    K = kernel.tile(*kernel.features(X, X))
    tol = 4 * get_epsilon(K) ** 0.5 * jnp.abs(K).max() + jnp.finfo(K.dtype).tiny
    factor = jnp.linalg.cholesky(K + tol * jnp.eye(len(K), dtype=K.dtype))
    is_definite = jnp.isfinite(factor).all() & (jnp.abs(K - K.T).max() <= tol)
    # The solver reports a kernel that returns NaN.
    return is_definite | ~jnp.isfinite(K).all()


def is_definite(
    kernel: Kernel, X: Float[Array, "..."], stack_ndim: int = 0
) -> Bool[Array, ""] | bool:
    """Whether each kernel of a stack is positive semi-definite, as declared or on a sample of X."""
    result = kernel.definite()
    if result is None:
        test = _test_definiteness
        for _ in range(stack_ndim):
            test = jax.vmap(test)
        result = test(kernel, X)
    return result.all() if stack_ndim and not isinstance(result, bool) else result


def require_definite(
    caller: str, kernel: Kernel, X: Float[Array, "n *point"], checks: Checks
) -> None:
    checks.require(
        is_definite(kernel, X),
        f"{caller} needs a symmetric, positive semi-definite kernel, and this one is not. "
        "Use fit_coefficient, which takes any kernel.",
    )


def _differentiate_both(fn: _Bivariate) -> _Bivariate:
    """∂²fn/∂s∂t."""
    return jax.jacfwd(jax.jacfwd(fn), 1)


def _matches_difference_quotient(fn: _Bivariate, dtype: DTypeLike) -> Bool[Array, ""]:
    """Whether autodiff's ∂²fn/∂s∂t at s = t = 0 matches a central difference at some step."""
    zero, steps = jnp.zeros((), dtype), _STEP_SIZES.astype(dtype)
    derivative = _differentiate_both(fn)(zero, zero)
    signs = np.array([[1, 1, -1, -1], [1, -1, 1, -1]], dtype)
    values = jax.vmap(jax.vmap(fn))(*(signs[:, None, :] * steps[None, :, None]))
    difference = values @ (signs[0] * signs[1])
    rounding_error = _MIN_RESOLVED_DIFFERENCE * get_epsilon(dtype) * jnp.abs(values).max(1)
    is_resolved = jnp.abs(difference) > rounding_error
    matches = jnp.abs(difference - 4 * steps**2 * derivative) <= _QUOTIENT_TOL * jnp.abs(difference)
    return jnp.isfinite(derivative) & ((is_resolved & matches).any() | ~is_resolved.any())


@functools.partial(jit_with_options, static_argnums=2)
def _test_differentiability(
    kernel: Kernel, X: Float[Array, "n *point"], order: int
) -> Bool[Array, ""]:
    kernel, X = jax.lax.stop_gradient((kernel, X))
    extent = jnp.ptp(X, axis=0)
    # Unequal weights, so that the direction is not a symmetry axis of the kernel.
    weights = jnp.linspace(1, 0.5, extent.size, dtype=X.dtype).reshape(extent.shape)
    direction = weights * jnp.where(extent > 0, extent, 1)

    def test_point(x: Array) -> Array:
        fn: _Bivariate = lambda s, t: kernel(x + s * direction, x + t * direction)
        results = []
        for _ in range(order):
            results.append(_matches_difference_quotient(fn, X.dtype))
            fn = _differentiate_both(fn)
        return jnp.stack(results)

    return jax.vmap(test_point)(_sample_rows(X, _DIFFERENTIABILITY_ROW_COUNT)).all()


def require_differentiable(
    caller: str, kernel: Kernel, X: Float[Array, "n *point"], checks: Checks, order: int
) -> None:
    """Require derivatives up to `order` in x and in z at x = z, as declared or as tested on X."""
    if order == 0:
        return
    is_declared, declared_order = kernel.smooth(), kernel.get_differentiability_order()
    if is_declared and order > 1:
        is_declared = None if declared_order is None else declared_order >= order
    times = "twice" if order == 1 else f"{2 * order} times"
    message = (
        f"{caller} needs a {times} differentiable kernel (order {order} in x and in z), and this "
        f"one is not at x = z. Use a smoother one, such as {'Matern52 or ' * (order <= 2)}Gaussian."
    )
    if is_declared is None:
        message += (
            " If it is smooth but takes a square root of the distance, autodiff fails at x = z: "
            "write it as a radial profile, by subclassing Radial."
        )
    checks.require(
        _test_differentiability(kernel, X, order) if is_declared is None else is_declared, message
    )


@jit_with_options
def _test_derivatives(variables: PyTree, constants: PyTree) -> Bool[Array, ""]:
    def sum_tile(variables: PyTree) -> Array:
        kernel, X = eqx.combine(variables, constants)
        return kernel.tile(*kernel.features(X, X)).sum()

    try:
        total, gradients = jax.value_and_grad(sum_tile)(variables)
    except ValueError:
        # A kernel with a while loop has only forward-mode derivatives.
        total, gradients = jax.jvp(sum_tile, (variables,), (variables,))
    has_nan = jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(gradients)]).any()
    # The solver reports a kernel that returns NaN.
    return ~has_nan | jnp.isnan(total)


@eqx.filter_custom_jvp
def _count_nan_derivatives(inputs: tuple[Kernel, Array]) -> Float[Array, ""]:
    """Zero. Only under differentiation is there anything to test, so the JVP rule does that."""
    return jnp.zeros(())


@_count_nan_derivatives.def_jvp
def _count_in_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    is_perturbed = jax.tree.map(lambda _, tangent: tangent is not None, primals[0], tangents[0])
    is_finite = _test_derivatives(*eqx.partition(jax.lax.stop_gradient(primals[0]), is_perturbed))
    return (~is_finite).astype(float), jnp.zeros(())


def require_finite_derivatives(kernel: Kernel, X: Float[Array, "n *point"], checks: Checks) -> None:
    """If `kernel` or X is being differentiated, require that the kernel's derivative is not NaN."""
    if any(map(is_traced, jax.tree.leaves((kernel, X)))) and _has_custom_code(kernel):
        count = _count_nan_derivatives((kernel, _sample_rows(X, _DERIVATIVE_ROW_COUNT)))
        checks.require(
            jax.lax.stop_gradient(count) == 0,
            "The derivative of kernel is NaN at some pairs of rows of X. If it takes a square root "
            "of the distance, autodiff fails at x = z: write it as a radial profile, by "
            "subclassing Radial.",
        )
