"""The result of a fit."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays, precision
from .._module import convert_to_jax
from .._operators.execution import ExecutionConfig
from .._operators.expansion import KernelFunction, compute_derivative_norms
from .._operators.inputs import Inputs
from .._operators.jets import Coefficients
from .._solvers.termination import Info


class Fit(KernelFunction):
    """A fitted function. Call it to predict.

    It is a pytree of arrays, so it passes into and out of `jit`, `vmap` and `scan`. A stack of
    fits, from `vmap` or `path`, predicts with the stack's axes first, and can be indexed.

    Attributes:
        weights: The weight of each center's row; None for a fit with `centers=`.
        regularisers: The values of `lam`, or of `tau` and `nu`, by name.
        info: The outcome of the solve.
    """

    weights: Float[Array, " m"] | None
    regularisers: dict[str, Array]
    info: Info
    is_float64: bool = eqx.field(static=True, default=False, kw_only=True)
    """Whether it was fitted in float64. It is static, so it shows when JAX rounds the leaves."""

    @precision.evaluate_in_own_precision
    def derivative_norms(self, X: ArrayLike | None = None) -> Array:
        """‖∂ₐf‖ₙ for each coordinate a: the root mean square over X, or over the centers."""
        if X is None:
            return self._run_on_stack(_compute_norms_at_centers)
        return self._run_on_stack(compute_derivative_norms, self._read_points(X)[0], None)

    def prune(self) -> "Fit":
        """The same function without the centers whose coefficients are zero. Call it outside jit.

        The result lacks some training rows, so pass them to `derivative_norms`.
        """
        if self._stack_shape:
            raise ValueError("Fits in a stack have different zeros. Prune one of them: fits[i].")
        coefficients = jax.tree.leaves(self._coefficients)
        used = np.any([as_columns(np.asarray(c)).any(1) for c in coefficients], 0)
        used[0] |= not used.any()
        names = "centers", "coef", "gradient_coef", "higher_order_coefs", "weights"
        take_used = lambda name: jax.tree.map(lambda x: x[used], getattr(self, name))
        return dataclasses.replace(self, **{name: take_used(name) for name in names})

    def __repr__(self) -> str:
        if not hasattr(self.coef, "shape") or not hasattr(self.centers, "shape"):
            return super().__repr__()
        shapes = f"centers={self.centers.shape}, coef={self.coef.shape}"
        return f"Fit({self.kernel!r}, {shapes}, {self.info})"


def _compute_norms_at_centers(execution: ExecutionConfig, f: Fit) -> Array:
    return compute_derivative_norms(execution, f, f.centers, f.weights)


def assemble_fit(
    inputs: Inputs,
    centers: Float[Array, "m *point"],
    coefficients: Coefficients,
    weights: Float[Array, " m"] | None,
    regularisers: dict[str, Array],
    info: Info,
) -> Fit:
    coef, gradient_coef = (*coefficients, None)[:2]
    assert coef is not None
    shared, stack = (inputs.kernel, centers, weights), info.steps.shape
    if stack:
        shared = jax.tree.map(lambda x: jnp.broadcast_to(x, stack + jnp.shape(x)), shared)
    (kernel, centers, weights), regularisers = convert_to_jax((shared, regularisers))
    return Fit(
        kernel,
        centers,
        coef,
        gradient_coef,
        inputs.point_ndim,
        weights,
        regularisers,
        info,
        higher_order_coefs=coefficients[2:],
        column_labels=inputs.column_labels,
        is_float64=coef.dtype == np.float64,
    )


def get_initial_coefficients(
    init: object, inputs: Inputs, shape: tuple[int, ...]
) -> tuple[Array | None, Array | None]:
    """The coefficients of an earlier fit, which must have had as many centers and outputs."""
    if init is None:
        return None, None
    if not isinstance(init, KernelFunction):
        raise TypeError(f"init must be an earlier fit, but is a {type(init).__name__}.")
    if init.coef.shape != shape or init.centers.shape[1:] != inputs.X.shape[1:]:
        raise ValueError(
            f"init has coef of shape {init.coef.shape} and points of shape "
            f"{init.centers.shape[1:]}, but this fit has {shape} and {inputs.X.shape[1:]}. "
            "Pass a fit of the same size."
        )
    return jax.tree.map(
        lambda c: arrays.cast_array(c, inputs.dtype), (init.coef, init.gradient_coef)
    )


def as_columns(y: Any) -> Array:
    return y.reshape(len(y), -1)


def get_row_weights(weights: Array | None, X: Array) -> Array:
    return jnp.ones(len(X), X.dtype) if weights is None else weights
