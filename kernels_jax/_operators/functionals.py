"""Linear functionals of a function f: what an observation measures.

Each maps the derivatives of f at some points to `size` numbers, one for each row.
"""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._module import Module
from .jets import Expansion, Jets


class Functional(Module):
    """L, with L f = `contract`(the derivatives of f at `points`, up to `order`)."""

    points: eqx.AbstractVar[Float[Array, "n *point"]]

    @property
    @abc.abstractmethod
    def order(self) -> int: ...

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @property
    def parts(self) -> tuple["Functional", ...]:
        return (self,)

    @property
    def dimension(self) -> int:
        return math.prod(self.points.shape[1:])

    @abc.abstractmethod
    def contract(self, jets: Jets) -> Float[Array, " size"]: ...

    @abc.abstractmethod
    def expand(self, v: Float[Array, " size"]) -> Expansion:
        """The function L*v, whose coefficients are the transpose of `contract` applied to v."""

    @abc.abstractmethod
    def take_observation(self, index: Int[Array, ""]) -> tuple["Functional", Int[Array, ""]]:
        """The functional of the one observation that holds row `index`, and the row within it."""


class Values(Functional):
    """f(xᵢ)."""

    points: Float[Array, "n *point"]

    @property
    def order(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return self.points.shape[0]

    def contract(self, jets: Jets) -> Array:
        return jets[0]

    def expand(self, v: Array) -> Expansion:
        return Expansion(self.points, (v,))

    def take_observation(self, index: Array) -> tuple[Functional, Array]:
        return Values(self.points[index][None]), jnp.zeros_like(index)


class ValuesAndGradients(Functional):
    """scaleᵢ·(f(xᵢ), ∇f(xᵢ)) for each point in turn. One pass over the tiles gives both."""

    points: Float[Array, "n *point"]
    scale: Float[Array, " n"]

    @property
    def order(self) -> int:
        return 1

    @property
    def size(self) -> int:
        return len(self.points) * (1 + self.dimension)

    def contract(self, jets: Jets) -> Array:
        return (self.scale[:, None] * jnp.concatenate([jets[0][:, None], jets[1]], 1)).ravel()

    def expand(self, v: Array) -> Expansion:
        scaled = self.scale[:, None] * v.reshape(len(self.points), -1)
        return Expansion(self.points, (scaled[:, 0], scaled[:, 1:]))

    def take_observation(self, index: Array) -> tuple[Functional, Array]:
        point, row = jnp.divmod(index, 1 + self.dimension)
        return ValuesAndGradients(self.points[point][None], self.scale[point][None]), row


class Differential(Functional):
    """Σₛ Σₚ ⟨aₚ[i, o, s], Dᵖf(xᵢₛ)⟩ for each observation i and output o of an operator.

    Attributes:
        points: The points xᵢₛ at which the operator evaluates f, for each observation in turn.
        coefficients: aₚ, of shape (observations, outputs, sites, d, …, d); None for an order that
            the operator does not use.
    """

    points: Float[Array, "n *point"]
    coefficients: tuple[Array | None, ...]

    @property
    def order(self) -> int:
        return len(self.coefficients) - 1

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.coefficients[-1].shape[:3]  # type: ignore[union-attr, return-value]

    @property
    def size(self) -> int:
        return math.prod(self._shape[:2])

    def contract(self, jets: Jets) -> Array:
        count, output_count, _ = self._shape
        return sum(  # type: ignore[return-value]
            (a.reshape(count, output_count, -1) * jet.reshape(count, 1, -1)).sum(2).ravel()
            for a, jet in zip(self.coefficients, jets, strict=True)
            if a is not None
        )

    def expand(self, v: Array) -> Expansion:
        def contract_outputs(a: Array) -> Array:
            weights = v.reshape(*a.shape[:2], *[1] * (a.ndim - 2))
            return (weights * a).sum(1).reshape(len(self.points), *a.shape[3:])

        return Expansion(self.points, jax.tree.map(contract_outputs, self.coefficients))

    def take_observation(self, index: Array) -> tuple[Functional, Array]:
        count, output_count, site_count = self._shape
        observation, row = jnp.divmod(index, output_count)
        points = self.points.reshape(count, site_count, *self.points.shape[1:])[observation]
        coefficients = jax.tree.map(lambda a: a[observation][None], self.coefficients)
        return Differential(points, coefficients), row


class Stacked(Module):
    """The rows of several functionals, one after another."""

    parts: tuple[Functional, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


type Rows = Functional | Stacked


def split_by_part(rows: Rows, v: Array) -> list[Array]:
    ends = [sum(part.size for part in rows.parts[: i + 1]) for i in range(len(rows.parts) - 1)]
    return jnp.split(v, ends) if ends else [v]


def expand_parts(rows: Rows, v: Float[Array, " size"]) -> list[Expansion]:
    """The terms of L*v."""
    return [part.expand(x) for part, x in zip(rows.parts, split_by_part(rows, v), strict=True)]


def expand_row(part: Functional, index: Int[Array, ""]) -> Expansion:
    """The representer of one row, which is zero for an index outside the functional."""
    observation, row = part.take_observation(jnp.clip(index, 0, part.size - 1))
    is_row = jnp.arange(observation.size, dtype=row.dtype) == row
    return observation.expand(
        (is_row & (index >= 0) & (index < part.size)).astype(part.points.dtype)
    )
