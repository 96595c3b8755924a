"""Kernel parameters on a scale where any real number is valid."""

import functools
import operator
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from .._checks.runtime import Checks
from .._kernels.base import Kernel, KernelLike
from .._kernels.function import as_kernel

_SMALLEST_PARAMETER = 1e-30
"""Stands in for a parameter of zero, whose logarithm is not finite."""


def map_fields(
    kernel: Kernel, names: Callable[[Kernel], tuple[str, ...]], fn: Callable[[str, Array], PyTree]
) -> Kernel:
    """Apply `fn(name, leaf)` to the named fields of the kernel and of each kernel inside it."""
    kernel = kernel.map_children(lambda child: map_fields(child, names, fn))
    for name in names(kernel):
        value = jax.tree.map(functools.partial(fn, name), getattr(kernel, name))
        kernel = eqx.tree_at(operator.attrgetter(name), kernel, value)
    return kernel


def _get_log_scale_fields(kernel: Kernel) -> tuple[str, ...]:
    return kernel.positive + kernel.nonnegative


def unconstrain(kernel: KernelLike) -> Kernel:
    """The kernel's pytree with the logarithm of each positive parameter, for an optimiser.

    The result is not to be evaluated: `constrain` turns it back into the kernel.

    Examples:
        >>> raw = kj.unconstrain(kj.Gaussian(1.0))
        >>> float(raw.lengthscale), float(kj.constrain(raw).lengthscale)
        (0.0, 1.0)
    """

    def take_logarithm(name: str, value: Array) -> Array:
        Checks().require_positive(f"To be tuned, {name}", value, or_zero=True)
        return jnp.log(jnp.maximum(value, _SMALLEST_PARAMETER))

    return map_fields(as_kernel(kernel), _get_log_scale_fields, take_logarithm)


def constrain(raw: Kernel) -> Kernel:
    """The inverse of `unconstrain`.

    Fields that hold data, and what a plain function closes over, get a gradient of zero, so that
    an optimiser leaves them unchanged.
    """
    kernel = map_fields(raw, _get_log_scale_fields, lambda _, value: jnp.exp(value))
    return map_fields(kernel, lambda k: k.fixed, lambda _, value: jax.lax.stop_gradient(value))
