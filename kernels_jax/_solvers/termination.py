"""When a solver stops, and what it reports."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int

from .._linalg import safe_divide
from .._module import is_traced

_HISTORY_LENGTH, _CONSECUTIVE_STEPS, _STEPS_PER_DOUBLING = 128, 32, 8
"""The history holds each of the first steps, and then a geometric sequence of steps."""

_MIN_FLOAT64_SPREAD_RATIO = 1e-4
"""In float64, a gap is relative to at least this fraction of the objective."""

_NOT_RECORDED = -1
"""Marks an unused entry of the history. NaN would stop a program under `jax.debug_nans`."""


def _compute_history_steps() -> np.ndarray:
    indices = np.arange(_HISTORY_LENGTH)
    geometric = _CONSECUTIVE_STEPS * 2 ** ((indices - _CONSECUTIVE_STEPS) / _STEPS_PER_DOUBLING)
    return np.where(indices < _CONSECUTIVE_STEPS, indices, np.ceil(geometric)).astype(np.int32)


_HISTORY_STEPS = _compute_history_steps()


class StoppingCriteria(NamedTuple):
    """All fields are arrays, so that changing them does not recompile.

    Attributes:
        tol: The relative error to reach. Zero runs `max_steps` steps.
        stagnation_tol: The largest error that is accepted if rounding error stops progress.
        max_steps: The step limit.
        spread_ratio: The standard deviation of each column of targets over its root mean square.
            A linear solve continues to `tol` times this, as far as rounding allows.
    """

    tol: ArrayLike
    stagnation_tol: ArrayLike
    max_steps: ArrayLike
    spread_ratio: ArrayLike = 1.0


class StopReason(enum.IntEnum):
    """Why a solve stopped. `Info.stop_reason` holds these values as an integer array.

    Attributes:
        TOLERANCE: The error reached `tol`.
        STAGNATION: Rounding error stopped progress. `Info.converged` is true if the error is small.
        MAX_STEPS: The solver took `max_steps` steps.
        INACCURATE: The result in float32 is not within 1% of the standard deviation of y.
        NON_FINITE: The solver met NaN or infinity.
        INVALID_INPUT: A check of traced input failed.
        UNKNOWN: The fit was loaded from a file that does not store the reason.
    """

    # The values are stored in files. Of several solves, the largest is reported.
    TOLERANCE = 0
    STAGNATION = 1
    MAX_STEPS = 2
    INACCURATE = 3
    NON_FINITE = 4
    INVALID_INPUT = 5
    UNKNOWN = 6


class Info(NamedTuple):
    """The outcome of a solve.

    Attributes:
        converged: Whether the result is accepted.
        steps: The iterations taken; zero for a direct solve.
        error: The final relative residual, or relative duality gap.
        recorded_errors: The stored form of `history`, negative past the last step.
        stop_reason: The value of a `StopReason`.
    """

    converged: Bool[Array, "*stack"]
    steps: Int[Array, "*stack"]
    error: Float[Array, "*stack"]
    recorded_errors: Float[Array, "*stack 128"]
    stop_reason: Int[Array, "*stack"]

    @property
    def history(self) -> Float[Array, "*stack 128"]:
        """The error at the steps `history_steps`; NaN past the last step."""
        with jax.debug_nans(False):
            return jnp.where(self.recorded_errors >= 0, self.recorded_errors, np.nan)

    @property
    def history_steps(self) -> np.ndarray:
        """Every step up to 32, and then eight for each doubling."""
        return _HISTORY_STEPS.copy()

    def override(self, condition: ArrayLike, reason: StopReason) -> "Info":
        """This outcome, or a failure for `reason` where `condition` holds."""
        return self._replace(
            converged=self.converged & ~jnp.asarray(condition),
            stop_reason=jnp.where(condition, int(reason), self.stop_reason),
        )

    def __repr__(self) -> str:
        reason: object = self.stop_reason
        if isinstance(reason, Array | np.ndarray | np.integer) and not is_traced(reason):
            reason = np.array([member.name for member in StopReason])[np.asarray(reason)]
        return (
            f"Info(converged={self.converged}, steps={self.steps}, error={self.error}, "
            f"stop_reason={reason})"
        )


def create_info(
    criteria: StoppingCriteria,
    steps: ArrayLike,
    error: Float[Array, ""],
    history: Float[Array, " 128"],
    has_stagnated: ArrayLike,
) -> Info:
    """Apply the acceptance rule that all solvers share."""
    meets_tol = error <= criteria.tol
    reason = jnp.where(has_stagnated, np.int32(StopReason.STAGNATION), int(StopReason.MAX_STEPS))
    reason = jnp.where(meets_tol, int(StopReason.TOLERANCE), reason)
    reason = jnp.where(jnp.isfinite(error), reason, int(StopReason.NON_FINITE))
    converged = meets_tol | ((error <= criteria.stagnation_tol) & has_stagnated)
    return Info(converged, jnp.asarray(steps, np.int32), error, history, reason)


def create_direct_info(criteria: StoppingCriteria, error: Float[Array, ""]) -> Info:
    """The outcome of a factorisation, whose error is all due to rounding."""
    return create_info(
        criteria, 0, error, record_error(create_history(error.dtype), 0, error), True
    )


def compute_relative_gap(gap: Array, objective: Array, squared_spread: Array) -> Array:
    """A duality gap over the objective, or over ‖y − ȳ‖² if that is smaller.

    The gap bounds the squared error of the fitted values, and a large mean inflates the objective.
    """
    if gap.dtype.itemsize > 4:
        squared_spread = jnp.maximum(squared_spread, _MIN_FLOAT64_SPREAD_RATIO * objective)
    return safe_divide(gap, jnp.minimum(objective, squared_spread))


def merge_infos(stack: Info) -> Info:
    """The worst outcome along the leading axis."""
    return Info(
        stack.converged.all(),
        stack.steps.max(),
        stack.error.max(),
        stack.recorded_errors[jax.lax.argmax(stack.steps, 0, np.int32)],
        stack.stop_reason.max(),
    )


class Stagnation(NamedTuple):
    """The stagnation rule: count the steps since the error last fell by a given factor.

    Attributes:
        reference_error: The error after that step.
        step_count: The steps since then. Each solver sets its own limit.
    """

    reference_error: Float[Array, "*columns"]
    step_count: Int[Array, "*columns"]

    def update(self, error: Array, reduction: float, increment: ArrayLike = 1) -> "Stagnation":
        has_improved = error < reduction * self.reference_error
        step_count = self.step_count + jnp.asarray(increment, np.int32)
        return Stagnation(
            jnp.where(has_improved, error, self.reference_error),
            jnp.where(has_improved, 0, step_count),
        )


def create_stagnation(like: Array) -> Stagnation:
    """The state before the first step, for errors with the shape and dtype of `like`."""
    return Stagnation(jnp.full_like(like, np.inf), jnp.zeros(like.shape, np.int32))


def create_history(dtype: DTypeLike) -> Float[Array, " 128"]:
    return jnp.full(_HISTORY_LENGTH, _NOT_RECORDED, dtype)


def record_error(history: Array, step: Array | int, error: Array) -> Float[Array, " 128"]:
    return jnp.where(step == _HISTORY_STEPS, error, history)


def is_usable(info: Info, criteria: StoppingCriteria) -> Bool[Array, "*stack"]:
    """Whether a result may be returned: it converged, or `tol=0` asked for a fixed step count."""
    return info.converged | ((criteria.tol == 0) & jnp.isfinite(info.error))
