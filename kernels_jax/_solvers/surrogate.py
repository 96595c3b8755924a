"""The derivative of a value from a function that is cheaper to differentiate."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._module import use_highest_precision
from .progress import disable_polling


@eqx.filter_custom_jvp
def attach_surrogate_jvp[T, A, R](
    inputs: T, aux: A, value: R, *, build_surrogate: Callable[[T, A], Callable[[T], R]]
) -> R:
    """Return `value`, with the derivative of `build_surrogate(inputs, aux)` at `inputs`.

    For a minimum, the surrogate is the objective with the minimiser held fixed (the envelope
    theorem). Higher derivatives are right if the surrogate closes over a differentiable minimiser.
    `build_surrogate` is traced only if a derivative is taken, and may not close over traced values.
    """
    return value


@attach_surrogate_jvp.def_jvp
@use_highest_precision
def _differentiate_surrogate(
    primals: tuple, tangents: tuple, *, build_surrogate: Callable
) -> tuple[PyTree, PyTree]:
    inputs, aux, _ = primals
    value = attach_surrogate_jvp(*primals, build_surrogate=build_surrogate)
    with disable_polling():
        tangent = eqx.filter_jvp(build_surrogate(inputs, aux), (inputs,), (tangents[0],))[1]
    fill_zeros = lambda x, t: jnp.zeros_like(x) if t is None else t
    return value, jax.tree.map(fill_zeros, value, tangent)
