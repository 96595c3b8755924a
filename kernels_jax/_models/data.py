"""The data term of an objective, Σᵢ wᵢ (Lᵢf − yᵢ)², for each kind of observation."""

import abc
import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from .._checks.arrays import NumericArray, check_row_count
from .._module import Module
from .._operators.expansion import concatenate_coefficients
from .._operators.functionals import (
    Functional,
    Rows,
    Stacked,
    Values,
    ValuesAndGradients,
    expand_parts,
)
from .._operators.inputs import Inputs
from .._operators.jets import Coefficients
from .fit import as_columns, get_row_weights


class DataTerm(NamedTuple):
    """One row for each scalar observation, and one column for each output.

    Attributes:
        offset_mask: Which rows are values, and so share the mean of y; None for all.
    """

    rows: Rows
    targets: Float[Array, "size t"]
    weights: Float[Array, " size"]
    offset_mask: Bool[Array, " size"] | None


class Data(Module):
    """Checked observations, as the user gave them. Their layout is changed inside a jitted core.

    Attributes:
        weights: The weight of each training point, or None.
    """

    weights: Float[Array, " n"] | None = eqx.field(kw_only=True)
    has_warm_start: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def points(self) -> Float[Array, "m *point"]:
        """The centers of the exact fit."""

    @property
    @abc.abstractmethod
    def output_shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of scalar observations of each output."""

    @property
    @abc.abstractmethod
    def order(self) -> int:
        """The highest order of differentiation."""

    @property
    def regulariser_shape(self) -> tuple[int, ...]:
        """The shape of a regulariser with one value for each separate fit."""
        return self.output_shape

    @property
    def may_have_zero_weights(self) -> bool:
        return True

    def get_sampling_weights(self) -> Float[Array, " n"] | None:
        """The weights with which `centers=` samples the points that the user gave."""
        return self.weights

    @abc.abstractmethod
    def build_term(self) -> DataTerm: ...

    def flatten_coefficients(self, init: Coefficients) -> Float[Array, "size t"] | None:
        """The inverse of `expand_solution`, for a warm start; None where there is none."""
        return None

    def expand_solution(self, rows: Rows, solution: Float[Array, "*path size t"]) -> Coefficients:
        """The coefficients of the function Σᵢ cᵢ Lᵢk, in the shapes of a `KernelFunction`."""
        if solution.ndim > 2:
            return jax.vmap(lambda c: self.expand_solution(rows, c))(solution)

        def expand_column(column: Array) -> Coefficients:
            terms = expand_parts(rows, column)
            counts = [len(term.centers) for term in terms]
            return concatenate_coefficients([term.coefficients for term in terms], counts)

        values, *derivatives = jax.vmap(expand_column, 1, 1)(solution)
        count, *point = (
            sum(len(part.points) for part in rows.parts),
            *rows.parts[0].points.shape[1:],
        )
        shape = (count, *self.output_shape)
        return (
            jnp.zeros(shape, solution.dtype) if values is None else values.reshape(shape),
            *(
                None if c is None else c.reshape(*shape, *(point if c.ndim == 3 else c.shape[2:]))
                for c in derivatives
            ),
        )


class ValueData(Data):
    """Σᵢ wᵢ (f(xᵢ) − yᵢ)² / Σᵢ wᵢ."""

    X: Float[Array, "n *point"]
    y: Float[Array, "n *outputs"]

    @property
    def points(self) -> Array:
        return self.X

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.y.shape[1:]

    @property
    def size(self) -> int:
        return len(self.X)

    @property
    def order(self) -> int:
        return 0

    @property
    def may_have_zero_weights(self) -> bool:
        return self.weights is not None

    def build_term(self) -> DataTerm:
        weights = get_row_weights(self.weights, self.X)
        return DataTerm(Values(self.X), as_columns(self.y), weights / weights.sum(), None)

    def flatten_coefficients(self, init: Coefficients) -> Array | None:
        return None if init[0] is None else as_columns(init[0])


class GradientData(Data):
    """Σᵢ wᵢ ((f(xᵢ) − yᵢ)² + Σₐ γᵢₐ (∂ₐf(xᵢ) − gᵢₐ)²) / Σᵢ wᵢ. The values may be absent."""

    X: Float[Array, "n *point"]
    y: Float[Array, "n *outputs"] | None
    gradients: Float[Array, "n ..."]
    gradient_weights: Float[Array, "#n *#point"]

    @property
    def points(self) -> Array:
        return self.X

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.gradients.shape[1 : 1 - self.X.ndim]

    @property
    def size(self) -> int:
        return len(self.X) + self.X.size

    @property
    def order(self) -> int:
        return 1

    def build_term(self) -> DataTerm:
        n, dtype = len(self.X), self.X.dtype
        rows = ValuesAndGradients(self.X, jnp.ones(n, dtype))
        y = jnp.zeros((n, *self.output_shape), dtype) if self.y is None else self.y
        gamma = jnp.broadcast_to(self.gradient_weights, self.X.shape)
        factors = _interleave(jnp.full(n, self.y is not None, dtype), gamma).reshape(n, -1)
        weights = get_row_weights(self.weights, self.X)
        weights = ((weights / weights.sum())[:, None] * factors).ravel()
        is_value = jnp.arange(rows.size) % (1 + rows.dimension) == 0
        return DataTerm(rows, _interleave(y, self.gradients), weights, is_value)

    def flatten_coefficients(self, init: Coefficients) -> Array | None:
        return None if init[0] is None or init[1] is None else _interleave(init[0], init[1])


def _interleave(values: Float[Array, "n ..."], gradients: Float[Array, "n ..."]) -> Array:
    """One column for each output, in the row order of `ValuesAndGradients`."""
    values = as_columns(values)[:, :, None]
    both = jnp.concatenate([values, gradients.reshape(*values.shape[:2], -1)], 2)
    return both.swapaxes(1, 2).reshape(-1, values.shape[1])


class OperatorGroup(NamedTuple):
    """n observations of an operator with o outputs, for t outputs of f."""

    functional: Functional
    targets: Float[Array, "n t o"]
    weights: Float[Array, "n o"]

    def get_row_mask(self) -> Float[Array, " n"]:
        """One for each row with a nonzero weight, and zero for the others."""
        return self.weights.any(1).astype(self.weights.dtype)

    def get_point_mask(self) -> Float[Array, " m"]:
        """`get_row_mask` for each of the points at which the operator evaluates f."""
        return self.get_row_mask().repeat(len(self.functional.points) // len(self.weights))


class OperatorData(Data):
    """The sum over groups of the mean over each group's rows of w·‖L f(xᵢ) − yᵢ‖²."""

    groups: tuple[OperatorGroup, ...]
    outputs: tuple[int, ...] = eqx.field(static=True)
    has_warm_start: ClassVar[bool] = False

    def get_sampling_weights(self) -> Array:
        return jnp.concatenate([group.get_row_mask() for group in self.groups])

    @property
    def points(self) -> Array:
        return jnp.concatenate([group.functional.points for group in self.groups])

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.outputs

    @property
    def size(self) -> int:
        return sum(group.functional.size for group in self.groups)

    @property
    def order(self) -> int:
        return max(group.functional.order for group in self.groups)

    def build_term(self) -> DataTerm:
        parts, targets, weights = zip(*self.groups, strict=True)
        return DataTerm(
            Stacked(parts),
            jnp.concatenate(
                [y.swapaxes(1, 2).reshape(-1, math.prod(self.outputs)) for y in targets]
            ),
            jnp.concatenate([w.ravel() / len(w) for w in weights]),
            jnp.asarray(np.repeat([isinstance(p, Values) for p in parts], [p.size for p in parts])),
        )


def read_value_data(inputs: Inputs, y: NumericArray | None, weights: ArrayLike | None) -> ValueData:
    checked = inputs.read_finite("y", check_row_count("y", y, len(inputs)))
    return ValueData(inputs.X, checked, weights=inputs.read_weights(weights))
