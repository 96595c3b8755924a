"""Derivatives of a solution, by the implicit function theorem.

They do not depend on how the solution was found, and their memory does not grow with the
steps. The rule is a `jvp`, so forward mode, reverse mode and higher orders all work.
"""

import abc
from collections.abc import Callable
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, PyTree

from .._checks.runtime import fail_if
from .._module import Module, use_highest_precision
from .progress import disable_polling
from .protocols import Resources
from .termination import Info, StoppingCriteria, is_usable

_TANGENT_FAILURE = (
    "The linear solve for a derivative of this fit did not converge, rounding error would "
    "dominate the derivative, or the fit itself failed. "
    "Use float64, more regularisation or a larger max_steps, and check the inputs for NaN. "
    "If the kernel takes a square root of the distance, its own derivative is NaN at x = z: "
    "write it as a radial profile, by subclassing Radial."
)

type JacobianSolve = Callable[[Array, StoppingCriteria, bool], tuple[Array, Info]]


class Jacobian(Protocol):
    """Solves with the Jacobian of an `Equation`, and with its transpose."""

    def solve_weighted(
        self, B: Array, criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Array, Info]: ...

    def solve_weighted_transposed(
        self, B: Array, criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Array, Info]: ...


class Equation(Module):
    """F(x) = 0, where the Jacobian of F at the solution is T²G + I.

    `aux` is what the solver leaves for the equation, and has no derivative.
    """

    @abc.abstractmethod
    def compute_residual(self, x: Float[Array, "n t"], aux: PyTree) -> Float[Array, "n t"]:
        """F(x), differentiable in x and in this module's leaves."""

    def prepare_jacobian(self, x: Float[Array, "n t"], aux: PyTree) -> Jacobian:
        """The system T G T + I. It is called only if a derivative is taken."""
        return aux


class TangentSolveConfig(Module):
    """The options of the linear solves in derivatives.

    Attributes:
        is_valid: Whether the inputs and the solution passed their checks. `jit(grad)` may remove
            the fit's own check as unused, so the derivative repeats it.
        is_singular: Whether T may have a null space.
        throw: Whether a failure raises. Otherwise it gives NaN.
    """

    criteria: StoppingCriteria
    is_valid: Bool[Array, ""]
    is_singular: bool = eqx.field(static=True)
    throw: bool = eqx.field(static=True)
    execution: Resources = eqx.field(static=True)

    @use_highest_precision
    def solve(self, method: JacobianSolve, B: Float[Array, "n t"]) -> Float[Array, "n t"]:
        # In reverse mode each device may hold a part of the cotangent. The solve is linear,
        # so all can work on the mean.
        B = self.execution.all_reduce_sum(B) / self.execution.device_count
        with disable_polling():
            X, info = method(B, self.criteria, self.is_singular)
        failed = ~(is_usable(info, self.criteria) & self.is_valid)
        if self.throw:
            return fail_if(X, [(failed, _TANGENT_FAILURE)])
        return jnp.where(failed, jnp.nan, X)


@eqx.filter_custom_jvp
def attach_implicit_jvp(
    equation: Equation, x: Float[Array, "n t"], aux: PyTree, config: TangentSolveConfig
) -> Float[Array, "n t"]:
    """Return x, a solution of `equation` that has no derivatives, with its derivatives."""
    return x


@attach_implicit_jvp.def_jvp
@use_highest_precision
def _differentiate_solution(
    primals: tuple[Equation, Array, Any, TangentSolveConfig], tangents: tuple
) -> tuple[Array, Array]:
    equation, x, aux, config = primals
    with disable_polling():
        jacobian = stop_gradient(equation).prepare_jacobian(stop_gradient(x), aux)
    x = attach_implicit_jvp(*primals)
    _, tangent = eqx.filter_jvp(lambda e: e.compute_residual(x, aux), (equation,), (tangents[0],))
    if tangent is None:
        return x, jnp.zeros_like(x)
    return x, jax.lax.custom_linear_solve(
        lambda v: jax.jvp(lambda x: equation.compute_residual(x, aux), (x,), (v,))[1],
        -tangent,
        solve=lambda _, b: config.solve(jacobian.solve_weighted, b),
        transpose_solve=lambda _, b: config.solve(jacobian.solve_weighted_transposed, b),
    )
