"""The operators Ŝ, D̂ₐ and ∇̂, from the kernel's Hilbert space to values at a sample.

Adjoints are for the plain dot product on the values: ⟨Ŝf, v⟩ = ⟨f, Ŝ*v⟩_H, so ŜŜ* = K.
"""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._checks import arrays, frames
from .._kernels.base import Kernel, KernelLike
from .._kernels.derived import get_coordinate_index
from .._kernels.properties import require_differentiable
from .._module import Module
from .expansion import KernelFunction
from .inputs import Inputs


class _SampleOperator(Module):
    kernel: Kernel
    X: Array
    point_ndim: int = eqx.field(static=True)
    column_labels: frames.ColumnLabels | None = eqx.field(static=True)

    def __init__(self, kernel: KernelLike, X: ArrayLike) -> None:
        inputs = Inputs(kernel, X)
        if not isinstance(self, SamplingOperator):
            require_differentiable(
                type(self).__name__, inputs.kernel, inputs.X, inputs.checks, order=1
            )
        self.kernel, self.point_ndim = inputs.kernel, inputs.point_ndim
        self.column_labels = inputs.column_labels
        self.X = inputs.checks.enforce(jnp.asarray(inputs.X))

    def _read_values(self, v: ArrayLike) -> Array:
        return jnp.asarray(arrays.check_row_count("v", v, len(self.X)), self.X.dtype)

    def _compute_gradients(self, f: Callable[[Array], Array]) -> Array:
        frames.check_same_order("f", getattr(f, "column_labels", None), self.column_labels)
        if isinstance(f, KernelFunction):
            return f.gradient(self.X)
        return jax.vmap(jax.jacrev(f))(self.X)

    def _create_function(self, coef: Array, gradient_coef: Array | None) -> KernelFunction:
        return KernelFunction(
            self.kernel,
            self.X,
            coef,
            gradient_coef,
            self.point_ndim,
            column_labels=self.column_labels,
        )


class SamplingOperator(_SampleOperator):
    """Ŝf = (f(x₁), …, f(xₙ)).

    Examples:
        >>> S = kj.SamplingOperator(kj.Linear(), [1.0, 2.0])
        >>> S(S.adjoint([1.0, 1.0])).tolist()
        [3.0, 6.0]
    """

    def __call__(self, f: Callable[[Array], Array]) -> Array:
        """The values of a fit, or of any JAX function of one point."""
        frames.check_same_order("f", getattr(f, "column_labels", None), self.column_labels)
        if isinstance(f, KernelFunction):
            return f(self.X)
        return jax.vmap(f)(self.X)

    def adjoint(self, v: ArrayLike) -> KernelFunction:
        """Ŝ*v = Σᵢ vᵢ k(·, xᵢ)."""
        return self._create_function(self._read_values(v), None)


class GradientOperator(_SampleOperator):
    """∇̂f = (∇f(x₁), …, ∇f(xₙ)), an array shaped like X."""

    def __call__(self, f: Callable[[Array], Array]) -> Array:
        return self._compute_gradients(f)

    def adjoint(self, V: ArrayLike) -> KernelFunction:
        """∇̂*V = Σᵢ Σₐ V[i, a] (∂ₐk)_{xᵢ}."""
        V = frames.align_frame("V", V, self.column_labels)
        beta = jnp.asarray(
            arrays.check_shape("V", arrays.as_point_array("V", V), self.X.shape), self.X.dtype
        )
        return self._create_function(jnp.zeros(len(beta), beta.dtype), beta)


class DerivativeOperator(_SampleOperator):
    """D̂ₐf = (∂ₐf(x₁), …, ∂ₐf(xₙ))."""

    a: int = eqx.field(static=True)

    def __init__(self, kernel: KernelLike, X: ArrayLike, a: int | tuple[int, ...]) -> None:
        super().__init__(kernel, X)
        self.a = get_coordinate_index(a, self.X.shape[1:])

    def __call__(self, f: Callable[[Array], Array]) -> Array:
        gradients = self._compute_gradients(f)
        return gradients.reshape(*gradients.shape[: 1 - self.X.ndim], -1)[..., self.a]

    def adjoint(self, v: ArrayLike) -> KernelFunction:
        """D̂ₐ*v = Σᵢ vᵢ (∂ₐk)_{xᵢ}."""
        v, point = self._read_values(v), self.X.shape[1:]
        beta = jnp.zeros((*v.shape, math.prod(point)), v.dtype).at[..., self.a].set(v)
        return self._create_function(jnp.zeros_like(v), beta.reshape(*v.shape, *point))
