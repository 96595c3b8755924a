"""Convex losses, for `loss=` in `fit_ridge`, `fit_coefficient` and `fit_derivative_penalty`.

A loss ℓ(f(xᵢ), yᵢ) replaces (yᵢ − f(xᵢ))² in the objective. The fit returns f itself: log-odds
for `Logistic`, logits for `Softmax`, and the logarithm of the rate for `Poisson`.
"""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from ._checks import arrays
from ._checks.arrays import NumericArray
from ._checks.runtime import Checks
from ._module import Module, is_traced

__all__ = ["Huber", "Logistic", "Loss", "Poisson", "Quantile", "Softmax", "SquaredError"]


def _read_parameter(name: str, value: ArrayLike) -> Any:
    value = arrays.check_shape(name, value, ())
    return value if isinstance(value, jax.Array) else value.astype(np.float64)


class Loss(Module):
    """The base class of losses. It is an Equinox module, so its array fields are differentiable.

    A subclass defines `evaluate`, which must be convex in the prediction. If its first derivative
    is discontinuous, the subclass must also define `prox`.

    Examples:
        >>> class PseudoHuber(kj.losses.Loss):
        ...     delta: float
        ...
        ...     def evaluate(self, prediction, target):
        ...         return jnp.sqrt(self.delta**2 + (target - prediction) ** 2)
        >>> float(PseudoHuber(3.0).evaluate(0.0, 4.0))
        5.0
    """

    target_description: ClassVar[str] = "finite numbers"
    """What `is_valid_target` accepts, for error messages."""

    has_identity_link: ClassVar[bool] = False
    """Whether predictions have the units of y."""

    is_shift_invariant: ClassVar[bool] = False
    """Whether adding one number to all the outputs of a row leaves the loss unchanged."""

    @abc.abstractmethod
    def evaluate(self, prediction: Array, target: Array) -> Array:
        """ℓ for one prediction and one target. The built-in losses also broadcast."""

    def prox(self, v: Array, target: Array, step: Array) -> Array:
        """The prediction p that minimises step·ℓ(p, target) + ½(p − v)²."""
        raise NotImplementedError(f"{type(self).__name__} does not define prox.")

    @property
    def output_count(self) -> int | None:
        """The length of a row's prediction if it is a vector; None for an elementwise loss."""
        return None

    def compute_lower_bound(self, target: Array) -> Array | None:
        """A lower bound on ℓ over predictions, or None if none is known."""
        return None

    def estimate_constant(self, y: Float[Array, " n"], weights: Float[Array, " n"]) -> Array:
        """A constant prediction of low loss, from which default scales are derived."""
        y, weights = jax.lax.sort((y, weights), num_keys=1)
        # The weighted median.
        return jnp.where(2 * jnp.cumsum(weights) >= weights.sum(), y, np.inf).min()

    def is_valid_target(self, y: NumericArray) -> Bool[NumericArray, "..."]:
        """Which entries of y, all finite, are in the domain of the loss."""
        return np.ones(y.shape, bool)

    def prepare(self, y: NumericArray, checks: Checks) -> Self:
        """Check the parameters, and infer those that depend on y."""
        return self


class _NonnegativeLoss(Loss):
    def compute_lower_bound(self, target: Array) -> Array:
        return jnp.zeros_like(target)


class SquaredError(_NonnegativeLoss):
    """(y − f)², the default."""

    has_identity_link: ClassVar[bool] = True

    def evaluate(self, prediction: Array, target: Array) -> Array:
        return jnp.square(target - prediction)


class Huber(_NonnegativeLoss):
    """r² for |r| ≤ δ, and 2δ|r| − δ² beyond, where r = y − f.

    Args:
        delta: δ, greater than zero, in the units of y.

    Examples:
        >>> kj.losses.Huber(delta=1.0).evaluate(0.0, jnp.array([0.5, 3.0])).tolist()
        [0.25, 5.0]
    """

    delta: Float[Array, ""]
    has_identity_link: ClassVar[bool] = True

    def __init__(self, delta: ArrayLike = 1.0) -> None:
        self.delta = _read_parameter("delta", delta)
        Checks().require_positive("delta", self.delta)

    def evaluate(self, prediction: Array, target: Array) -> Array:
        r, delta = target - prediction, self.delta
        return jnp.where(jnp.abs(r) <= delta, jnp.square(r), delta * (2 * jnp.abs(r) - delta))

    def prepare(self, y: NumericArray, checks: Checks) -> Self:
        checks.require_positive("delta", self.delta)
        return self


class Quantile(_NonnegativeLoss):
    """The pinball loss max(level·r, (level − 1)·r), where r = y − f.

    Args:
        level: The quantile of y given x that f estimates, strictly between 0 and 1.

    Examples:
        >>> kj.losses.Quantile(level=0.75).evaluate(0.0, jnp.array([-1.0, 1.0])).tolist()
        [0.25, 0.75]
    """

    level: Float[Array, ""]
    has_identity_link: ClassVar[bool] = True

    def __init__(self, level: ArrayLike = 0.5) -> None:
        self.level = _read_parameter("level", level)
        self._check_level(Checks())

    def _check_level(self, checks: Checks) -> None:
        level = self.level if is_traced(self.level) else np.asarray(self.level)
        checks.require(
            (level > 0) & (level < 1),
            "level must be strictly between 0 and 1{}.",
            lambda: f", but is {float(level):g}",
        )

    def evaluate(self, prediction: Array, target: Array) -> Array:
        r = target - prediction
        return jnp.maximum(self.level * r, (self.level - 1) * r)

    def prox(self, v: Array, target: Array, step: Array) -> Array:
        return jnp.clip(target, v - step * (1 - self.level), v + step * self.level)

    def prepare(self, y: NumericArray, checks: Checks) -> Self:
        self._check_level(checks)
        return self


class Logistic(_NonnegativeLoss):
    """log(1 + eᶠ) − yf, for labels 0 and 1 or proportions. `jax.nn.sigmoid(f(x))` is P(y = 1)."""

    target_description: ClassVar[str] = "labels 0 and 1, or proportions between them"

    def evaluate(self, prediction: Array, target: Array) -> Array:
        # This form does not cancel for a large, correct prediction.
        softplus = jax.nn.softplus
        return target * softplus(-prediction) + (1 - target) * softplus(prediction)

    def estimate_constant(self, y: Array, weights: Array) -> Array:
        return jnp.zeros((), y.dtype)

    def is_valid_target(self, y: NumericArray) -> NumericArray:
        return (y >= 0) & (y <= 1)


class Softmax(_NonnegativeLoss):
    """log Σₖ exp(fₖ) − f_y, for integer labels y. `jax.nn.softmax(f(x))` gives the probabilities.

    f has one output for each class, and its penalty covers all of them.

    Args:
        class_count: The number of classes. The default is the largest label plus one, which is
            not known if y is traced.
    """

    class_count: int | None = eqx.field(static=True)
    target_description: ClassVar[str] = "integer labels from 0 to class_count − 1"
    is_shift_invariant: ClassVar[bool] = True

    def __init__(self, class_count: int | None = None) -> None:
        is_given = class_count is not None
        self.class_count = arrays.check_integer("class_count", class_count, 2) if is_given else None

    @property
    def output_count(self) -> int | None:
        return self.class_count

    def evaluate(self, prediction: Array, target: Array) -> Array:
        is_label = jax.nn.one_hot(jnp.int32(target), prediction.shape[-1], dtype=bool)
        return -jnp.where(is_label, jax.nn.log_softmax(prediction), 0).sum(-1)

    def estimate_constant(self, y: Array, weights: Array) -> Array:
        return jnp.zeros((), y.dtype)

    def is_valid_target(self, y: NumericArray) -> NumericArray:
        return (y >= 0) & (y < (self.class_count or np.inf)) & (y % 1 == 0)

    def prepare(self, y: NumericArray, checks: Checks) -> Self:
        if y.ndim != 1:
            raise ValueError(
                f"y has shape {y.shape}, but Softmax takes one integer label for each row. For "
                "one-hot rows, pass y.argmax(1)."
            )
        if self.class_count is not None:
            return self
        if is_traced(y):
            raise ValueError(
                "Softmax cannot count the classes of a traced y. Pass Softmax(class_count=...)."
            )
        return type(self)(max(2, int(np.max(np.asarray(y))) + 1))


class Poisson(Loss):
    """eᶠ − yf, for counts or rates y ≥ 0. `jnp.exp(f(x))` is the expected count."""

    target_description: ClassVar[str] = "counts or rates of at least zero"

    def evaluate(self, prediction: Array, target: Array) -> Array:
        return jnp.exp(prediction) - target * prediction

    def compute_lower_bound(self, target: Array) -> Array:
        return target - jax.scipy.special.xlogy(target, target)

    def estimate_constant(self, y: Array, weights: Array) -> Array:
        mean = jnp.average(y, 0, weights)
        return jnp.log(jnp.where(mean > 0, mean, 1))

    def is_valid_target(self, y: NumericArray) -> NumericArray:
        return y >= 0
