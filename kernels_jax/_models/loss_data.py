"""The data term Σᵢ wᵢ ℓ(f(xᵢ), yᵢ) / Σᵢ wᵢ for a loss other than the squared error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays
from .._checks.arrays import NumericArray
from .._kernels.tracing import Closure
from .._linalg import get_epsilon, safe_divide, safe_sqrt
from .._module import Module, is_traced
from .._operators.inputs import Inputs
from .._solvers.convex_terms import NonsmoothTerm, Term, compute_row_hessians
from ..losses import Loss, SquaredError
from .data import ValueData, read_value_data

type LossLike = Loss | Callable[[Array, Array], Array]

_CONSTANT_TARGET_RATIO = 16
"""A spread below this many ε of the constant prediction is rounding error."""

_OUTLIER_RATIO = 30
"""In a scale estimate, values are capped at this multiple of their geometric mean."""


class PromotableClosure(Module):
    """A user's function, traced for the working dtype and for the stages that run in float64."""

    closures: tuple[Closure, ...]

    @classmethod
    def from_function(
        cls, fn: Callable[..., Array], shapes: list[tuple[int, ...]], dtype: np.dtype
    ) -> "PromotableClosure":
        def bind(dtype: Any) -> Closure:
            return Closure.from_function(fn).bind(*(jax.ShapeDtypeStruct(s, dtype) for s in shapes))

        if dtype == np.float64:
            return cls((bind(dtype),))
        working = bind(dtype)
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            return cls((working, bind(np.float64)))

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.closures[0].result.shape

    def __call__(self, *args: Array) -> Array:
        dtype = args[0].dtype
        return self.closures[-1 if dtype == np.float64 else 0](*args).astype(dtype)


class FunctionLoss(Loss):
    """A plain function `fn(prediction, target)`, which must have a continuous derivative."""

    fn: PromotableClosure

    def evaluate(self, prediction: Array, target: Array) -> Array:
        return self.fn(prediction, target)


def has_prox(loss: Loss) -> bool:
    return type(loss).prox is not Loss.prox


def get_failure_hint(loss: LossLike | None) -> str:
    """What a convergence error adds for a loss that the user wrote."""
    if loss is None or type(loss).__module__ == Loss.__module__:
        return ""
    return (
        " The loss must be convex, and if its first derivative is discontinuous it must be a "
        "subclass of kj.losses.Loss that defines prox."
    )


def normalise_loss(loss: LossLike | None) -> LossLike | None:
    """None for the squared error, which has its own solvers."""
    if loss is None or type(loss) is SquaredError:
        return None
    if isinstance(loss, type) or not (isinstance(loss, Loss) or callable(loss)):
        raise TypeError(
            "loss must be an instance such as kj.losses.Huber(delta=1.0), or a function "
            f"loss(prediction, target), but is {loss!r}."
        )
    return loss


def _read_loss(inputs: Inputs, loss: LossLike, y: NumericArray) -> Loss:
    """The loss with its parameters checked, and cast to the working dtype."""
    if not isinstance(loss, Loss):
        loss = FunctionLoss(PromotableClosure.from_function(loss, [(), ()], inputs.dtype))
    if isinstance(loss, FunctionLoss):
        shape = loss.fn.result_shape
        if shape:
            raise ValueError(f"loss must return one number for two numbers, not shape {shape}.")
        return loss
    for leaf in jax.tree.leaves(loss):
        if not eqx.is_array_like(leaf):
            raise TypeError(
                f"{type(loss).__name__} has the field value {leaf!r}, which is not an array. "
                "Declare that field with equinox.field(static=True)."
            )
    is_float = lambda x: isinstance(x, float) or eqx.is_inexact_array(x)
    cast = lambda x: arrays.cast_array(x, inputs.dtype) if is_float(x) else x
    return jax.tree.map(cast, loss.prepare(y, inputs.checks))


def read_loss_and_targets(
    inputs: Inputs, loss: LossLike, y: NumericArray, weights: NumericArray | None
) -> tuple[Loss, Any]:
    """The checked loss, and the finite `y` with any invalid row of zero weight replaced."""
    xp: Any = jnp if is_traced(y) or is_traced(weights) else np
    y, original = xp.asarray(y), y
    is_used = np.ones(len(y), bool) if weights is None else xp.asarray(weights) > 0
    is_used = is_used.reshape(-1, *[1] * (y.ndim - 1))
    fill = lambda is_kept: xp.where(is_kept, y, y[is_used.argmax()][None])
    loss = _read_loss(inputs, loss, original if is_traced(weights) else fill(is_used))
    is_valid = loss.is_valid_target(y)

    def describe_first_failure() -> str:
        index = np.unravel_index(np.argmin(is_valid | ~is_used), y.shape)
        return f", but row {index[0]} holds {y[index]:g}"

    inputs.checks.require(
        (is_valid | ~is_used).all(),
        f"With loss={type(loss).__name__}, y must hold {loss.target_description}{{}}.",
        describe_first_failure,
    )
    return loss, original if weights is None else fill(is_valid | is_used)


class LossData(ValueData):
    """Σᵢ wᵢ ℓ(f(xᵢ), yᵢ) / Σᵢ wᵢ. With an elementwise loss, each output is a separate fit."""

    loss: Loss

    @property
    def output_shape(self) -> tuple[int, ...]:
        count = self.loss.output_count
        return self.y.shape[1:] if count is None else (count,)

    @property
    def regulariser_shape(self) -> tuple[int, ...]:
        return self.y.shape[1:] if self.loss.output_count is None else ()


def read_data(
    inputs: Inputs, y: NumericArray | None, weights: ArrayLike | None, loss: LossLike | None
) -> ValueData:
    data = read_value_data(inputs, y, weights)
    if loss is None:
        return data
    checked, targets = read_loss_and_targets(inputs, loss, data.y, data.weights)
    return LossData(data.X, targets, checked, weights=data.weights)


def apply_to_rows(loss: Loss, fn: Callable[[Array, Array], Array], z: Array, y: Array) -> Array:
    """`fn(prediction, target)` for each row of z, which has one column for an elementwise loss."""
    return jax.vmap(fn)(z[:, 0] if loss.output_count is None else z, y)


def compute_row_lower_bounds(loss: Loss, y: Array) -> Array | None:
    return jax.vmap(loss.compute_lower_bound)(stop_gradient(y))


class LossTerm(Term):
    """The data term above its lower bound, for weights that sum to one."""

    loss: Loss
    y: Float[Array, "n ..."]
    weights: Float[Array, " n"]

    def evaluate_rows(self, z: Float[Array, "n t"]) -> Float[Array, " n"]:
        values = apply_to_rows(self.loss, self.loss.evaluate, z, self.y)
        bounds = compute_row_lower_bounds(self.loss, self.y)
        return values if bounds is None else values - bounds

    def evaluate(self, z: Float[Array, "n t"]) -> Array:
        return (self.weights * self.evaluate_rows(z)).sum()


class NonsmoothLossTerm(NonsmoothTerm):
    term: LossTerm

    @property
    def metric(self) -> Array:
        return self.term.weights[:, None]

    def evaluate(self, z: Array) -> Array:
        return self.term.evaluate(z)

    def prox(self, v: Array, step: Array) -> Array:
        loss, y = self.term.loss, self.term.y
        return apply_to_rows(loss, lambda v, y: loss.prox(v, y, step), v, y).reshape(v.shape)


class LossScales(NamedTuple):
    """The squared error that resembles a loss, near a constant prediction.

    Attributes:
        constant: That prediction.
        constant_loss: The data term there without its outliers, or zero if y is constant.
        curvature: The typical second derivative of the loss, which is 2 for the squared error.
        spread: The counterpart of the standard deviation of y, in the units of f.
        size: That of the root mean square of y.
    """

    constant: Float[Array, ""]
    constant_loss: Float[Array, ""]
    curvature: Float[Array, ""]
    spread: Float[Array, ""]
    size: Float[Array, ""]


def compute_largest_rms(V: Float[Array, "n t"], weights: Float[Array, " n"]) -> Float[Array, ""]:
    """The largest root mean square of a column, for weights that sum to one."""
    return safe_sqrt((weights[:, None] * jnp.square(V)).sum(0).max())


def _compute_winsorised_mean(values: Float[Array, " n"], weights: Float[Array, " n"]) -> Array:
    """An outlier-resistant mean of nonnegative values, for weights that sum to one."""
    shares = jnp.where(values > 0, weights, 0)
    log_mean = safe_divide((shares * jnp.log(jnp.where(values > 0, values, 1))).sum(), shares.sum())
    return (weights * jnp.minimum(values, _OUTLIER_RATIO * jnp.exp(log_mean))).sum()


def estimate_loss_scales(term: LossTerm) -> LossScales:
    y, w = term.y.reshape(len(term.y), -1)[:, 0], term.weights
    zero = jnp.zeros((len(y), term.loss.output_count or 1), y.dtype)
    constant = term.loss.estimate_constant(y, w)
    constant = jnp.where(term.evaluate(zero + constant) <= term.evaluate(zero), constant, 0)
    unweighted = LossTerm(term.loss, term.y, jnp.ones_like(w))
    measure = lambda z: compute_largest_rms(unweighted.compute_gradient(z), w)
    slope, slope_at_zero = jax.vmap(measure)(jnp.stack([zero + constant, zero]))
    blocks = compute_row_hessians(term, zero + constant)
    curvature = jnp.trace(blocks.sum(0)) / zero.shape[1]
    deviation, magnitude = _compute_winsorised_mean(jnp.abs(y - constant), w), jnp.abs(constant)
    threshold = _CONSTANT_TARGET_RATIO * get_epsilon(y) * magnitude
    secant = safe_divide(slope, jnp.where(deviation > threshold, deviation, magnitude))
    curvature = jnp.where((curvature > 0) & (not has_prox(term.loss)), curvature, secant)
    curvature = jnp.where(curvature > 0, curvature, 1)
    has_spread = slope / curvature > threshold
    spread = jnp.where(has_spread, slope / curvature, magnitude)
    constant_loss = _compute_winsorised_mean(jnp.abs(term.evaluate_rows(zero + constant)), w)
    constant_loss = jnp.where(has_spread, constant_loss, 0)
    return LossScales(constant, constant_loss, curvature, spread, slope_at_zero / curvature)
