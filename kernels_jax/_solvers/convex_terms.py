"""The convex terms of an objective, and the Moreau envelope that smooths a nonsmooth one."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._linalg import get_epsilon, safe_divide, safe_sqrt
from .._module import Module
from .semismooth_newton import Penalty


class Term(Module):
    """A convex function h of one array."""

    @abc.abstractmethod
    def evaluate(self, z: Array) -> Float[Array, ""]: ...

    def compute_gradient(self, z: Array) -> Array:
        return jax.grad(self.evaluate)(z)


class NonsmoothTerm(Term):
    """A term that is given by its proximal map.

    Attributes:
        initial_step: The first step of its envelope: about the inverse of a typical curvature.
    """

    initial_step: Float[Array, ""]

    @property
    def metric(self) -> Array | float:
        """The weights of the squared distance in `prox`."""
        return 1.0

    @abc.abstractmethod
    def prox(self, v: Array, step: Array) -> Array:
        """The z that minimises step·h(z) + ½ Σ metric·(z − v)²."""

    def estimate_minimiser(self, v: Array) -> Array:
        """A minimiser of h near v."""
        return self.prox(v, self.initial_step / get_epsilon(v) ** 0.5)


class GroupNorm(NonsmoothTerm):
    """strength·Σₐ ‖z[:, :, a]‖."""

    strength: Float[Array, ""]

    @staticmethod
    def compute_norms(z: Float[Array, "n t d"]) -> Float[Array, "1 1 d"]:
        return safe_sqrt(jnp.square(z).sum((0, 1), keepdims=True))

    def evaluate(self, z: Array) -> Array:
        return self.strength * self.compute_norms(z).sum()

    def prox(self, v: Array, step: Array) -> Array:
        norms, threshold = self.compute_norms(v), step * self.strength
        return v * jnp.where(norms > threshold, 1 - safe_divide(threshold, norms), 0)


class ColumnPenalty(NonsmoothTerm):
    """The sum of `penalty` over the columns of the coefficients."""

    penalty: Penalty

    def prox(self, v: Float[Array, "m t"], step: Array) -> Float[Array, "m t"]:
        return jax.vmap(self.penalty.prox, (1, None), 1)(v, step)

    def estimate_minimiser(self, v: Array) -> Array:
        return jnp.zeros_like(v)

    def evaluate(self, z: Array) -> Array:
        """The solver keeps the coefficients at outputs of `prox`, where it needs no values."""
        return jnp.zeros((), z.dtype)


class Split(NamedTuple):
    """An output of a prox, and a subgradient there, divided by the metric."""

    point: Array
    multiplier: Array


class Envelope(Term):
    """The augmented Lagrangian minₚ h(p) + ⟨multiplier, z − p⟩ + ‖z − p‖² / (2·step).

    Its gradient is Lipschitz continuous. The inner product and the norm are those of the metric.
    """

    term: NonsmoothTerm
    multiplier: Array
    step: Float[Array, ""]

    def shift(self, z: Array) -> Array:
        return z + self.step * self.multiplier

    def split(self, z: Array) -> Split:
        """The minimiser p, and the next multiplier."""
        v = self.shift(z)
        point = self.term.prox(v, self.step)
        return Split(point, (v - point) / self.step)

    def compute_gradient(self, z: Array) -> Array:
        return self.term.metric * self.split(z).multiplier

    def compute_secants(self, z: Array) -> Array:
        """About the curvature of a quadratic that majorises the envelope, as in reweighted least
        squares: 1/step near the minimiser of h, and inversely proportional to the distance beyond.
        """
        v = self.shift(z)
        width = jnp.sqrt(jnp.square(v - self.split(z).point).mean())
        distance = jnp.abs(v - self.term.estimate_minimiser(v))
        return self.term.metric * jnp.where(distance > width, width / distance, 1) / self.step

    def compute_infeasibility(self, z: Array) -> Float[Array, ""]:
        return (self.term.metric * jnp.square(z - self.split(z).point)).sum() / (2 * self.step)

    def evaluate(self, z: Array) -> Array:
        point = self.split(z).point
        linear = (self.term.metric * self.multiplier * (z - point)).sum()
        return self.term.evaluate(point) + linear + self.compute_infeasibility(z)


class LocalEnvelope(Envelope):
    """An envelope at a solution, whose argument has the value `point` and keeps its derivatives.

    The solver's error in z exceeds a very small step, and would change the active set.
    """

    point: Array

    def shift(self, z: Array) -> Array:
        return self.point + self.step * self.multiplier + (z - jax.lax.stop_gradient(z))


def compute_row_hessians(term: Term, z: Float[Array, "n t"]) -> Float[Array, "n t t"]:
    """The diagonal blocks of the Hessian of a term that is a sum over rows."""
    multiply = lambda unit: jax.jvp(
        term.compute_gradient, (z,), (jnp.broadcast_to(unit, z.shape),)
    )[1]
    return jax.vmap(multiply, out_axes=2)(jnp.eye(z.shape[1], dtype=z.dtype))
