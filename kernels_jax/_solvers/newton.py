"""Minimise ½xᵀQx + Σₖ hₖ(Aₖx) by truncated Newton steps with a line search.

A nonsmooth hₖ is replaced by its augmented Lagrangian, whose multipliers are updated whenever the
smoothed problem is solved well enough. The steps are then semismooth Newton steps.
"""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from .._linalg import get_epsilon, safe_divide, tree_where
from .._module import Module
from .convex_terms import ColumnPenalty, Envelope, LocalEnvelope, NonsmoothTerm, Split, Term
from .implicit import Equation, Jacobian
from .linear import SolverName
from .progress import iterate
from .termination import (
    Info,
    Stagnation,
    StoppingCriteria,
    compute_relative_gap,
    create_history,
    create_info,
    create_stagnation,
    record_error,
)

_MAX_NEWTON_STEPS, _MAX_CG_STEPS = 1000, 200
"""The limits on the Newton steps, and on the CG steps within one."""

_MIN_FORCING, _MAX_FORCING = 1e-4, 3e-2
"""The range of the squared relative error of a Newton step. Within it, that is the last gap."""

_NEGLIGIBLE_GAP_RATIO = 0.05
"""CG also stops once its error is this fraction of the gap that the solver aims at."""

_SLOPE_REDUCTION, _MAX_STEP_SIZE, _MAX_LINE_SEARCH_STEPS = 0.1, 4, 60
"""The line search reduces the magnitude of the slope by this factor, within these limits."""

_REQUIRED_REDUCTION, _MAX_STAGNANT_STEPS, _MAX_STAGNANT_UPDATES = 0.7, 4, 60
"""A run has stagnated if its gap has not fallen by this factor in this many Newton steps that do
not reduce the objective, or in this many updates of the multipliers at the least smoothing."""

_ACCEPTABLE_UPDATE_WEIGHT = 5
"""Below `stagnation_tol`, each update counts this many times."""

_OBJECTIVE_ROUNDING = 16
"""A smaller relative decrease of the objective, in units of ε, is rounding error."""

_INNER_GAP_RATIO, _MAX_INNER_STEPS = 1, 20
"""Multipliers are updated once the smoothed gap is this multiple of the infeasibility, or after
this many Newton steps."""

_SMOOTHING_DECREASE, _MAX_EASY_STEPS = 0.3, 4
"""The envelopes' steps shrink by this factor after an update that took at most this many steps,
the last of them not short."""

_MIN_SMOOTHING_EXPONENT = 0.45
"""They end at ε to this power, relative to the first. Derivatives use that least step."""

_PENALTY_DERIVATIVE_EXPONENT = 0.65
"""That of a penalty on x in derivatives. They do not use its gradient, which cancels."""

_SHORT_STEP_SIZE, _MAX_DAMPING_GROWTH, _DAMPING_DECREASE = 0.5, 30, 0.1
"""The Levenberg–Marquardt parameter is divided by a shorter step size, and else shrinks."""

_MIN_DAMPING_RATIO = 0.1
"""It is at least this multiple of the gap."""


class Image(NamedTuple):
    """The linear functions of x in the objective: each Aₖx, and Qx."""

    arguments: tuple[Array, ...]
    quadratic: Array


class StepAccuracy(NamedTuple):
    """CG stops at `forcing` times the predicted decrease, at `negligible_gap` or at `max_steps`."""

    forcing: Float[Array, ""]
    negligible_gap: Float[Array, ""]
    max_steps: Int[Array, ""]


class NewtonStep(NamedTuple):
    """A direction from x.

    Attributes:
        gap: The suboptimality of x in the quadratic model, or a bound on it.
        damping_error: The suboptimality that the damping of the model can hide.
    """

    direction: Array
    image: Image
    gap: Float[Array, ""]
    cg_steps: Int[Array, ""]
    damping_error: Float[Array, ""] | float = 0.0


class Formulation(Module):
    """An objective, with the linear algebra of its Newton steps. The first term is the data's.

    Attributes:
        row_curvatures: About the Hessian of the data term in each row.
        constant_loss: The data term of a constant prediction, which caps the gap's denominator
            unless it is zero.
        sampling_keys: One exponential draw for each row of a matrix that is sampled.
    """

    terms: tuple[Term, ...]
    row_curvatures: Float[Array, " n"]
    constant_loss: Float[Array, ""]
    sampling_keys: Float[Array, " rows"]
    solver: SolverName = eqx.field(static=True)

    @property
    def is_smooth(self) -> bool:
        return not any(isinstance(term, NonsmoothTerm) for term in self.terms)

    @abc.abstractmethod
    def apply(self, x: Array) -> Image: ...

    @abc.abstractmethod
    def estimate_gradients(self, x: Array) -> tuple[Array, ...]:
        """The gradient of each term if x is the solution, or zeros where that is not known."""

    def estimate_bias(self, x: Array) -> Array | float:
        """About the suboptimality due to any perturbation of Q that keeps it definite."""
        return 0.0

    def create_iterate(self, x: Array) -> "Iterate":
        splits = (
            Split(
                jnp.zeros_like(gradient), safe_divide(gradient, jnp.asarray(term.metric, x.dtype))
            )
            if isinstance(term, NonsmoothTerm)
            else None
            for term, gradient in zip(self.terms, self.estimate_gradients(x), strict=False)
        )
        return Iterate(x, tuple(splits))

    @abc.abstractmethod
    def prepare(self) -> "Formulation":
        """A copy with the stored matrices and factors that all Newton steps share."""

    @abc.abstractmethod
    def compute_step(
        self, terms: Sequence[Term], x: Array, image: Image, damping: Array, accuracy: StepAccuracy
    ) -> NewtonStep:
        """The Newton step for the smooth `terms`. `damping` may weigh their envelopes' secants."""

    @abc.abstractmethod
    def compute_stationarity(self, terms: Sequence[Term], x: Array, image: Image) -> Array:
        """A function with the shape of x that is zero at the minimiser."""

    @abc.abstractmethod
    def prepare_jacobian(self, terms: Sequence[Term], image: Image) -> Jacobian:
        """Solves with the Jacobian of `compute_stationarity`, on flattened columns."""


class Iterate(NamedTuple):
    """x, and a `Split` for each nonsmooth term, with None for the others."""

    x: Array
    splits: tuple[Split | None, ...]


class _CGState[T](NamedTuple):
    outputs: T
    r: Array
    p: Array
    rz: Float[Array, ""]
    energy: Float[Array, ""]
    steps: Int[Array, ""]
    is_running: Bool[Array, ""]


def run_truncated_cg[T](
    multiply: Callable[[Array], tuple[Array, T]],
    precondition: Callable[[Array], Array],
    rhs: Array,
    zero: T,
    measure: Callable[[T, Array, Array], tuple[Array, Array]],
    accuracy: StepAccuracy,
) -> tuple[T, Float[Array, ""], Int[Array, ""]]:
    """CG for H x = b. Unlike `run_cg`, it leaves the true residual to the next Newton step.

    Args:
        multiply: `multiply(p)` is H p, and any linear functions of p.
        precondition: An approximation to H⁻¹.
        rhs: b.
        zero: Those linear functions at zero.
        measure: `measure(outputs, r, energy)` is the decrease that the step predicts, and the
            decrease that remains. `energy` is xᵀb.
        accuracy: When to stop.

    Returns:
        The linear functions of x, the sum of the two decreases, and the step count.
    """

    def step(s: _CGState[T]) -> _CGState[T]:
        z = precondition(s.r)
        rz = (s.r * z).sum()
        p = z + safe_divide(rz, s.rz) * s.p
        Hp, outputs = multiply(p)
        curvature = (p * Hp).sum()
        size = safe_divide(rz, jnp.maximum(curvature, 0))
        outputs = jax.tree.map(lambda total, term: total + size * term, s.outputs, outputs)
        r, energy = s.r - size * Hp, s.energy + size * rz
        decrease, remainder = measure(outputs, r, energy)
        target = jnp.maximum(accuracy.forcing * decrease, accuracy.negligible_gap)
        is_running = (remainder > target) & (size > 0) & (s.steps + 1 < accuracy.max_steps)
        return _CGState(outputs, r, p, rz, energy, s.steps + 1, is_running)

    scalar = jnp.zeros((), rhs.dtype)
    start = _CGState(zero, rhs, jnp.zeros_like(rhs), scalar, scalar, jnp.int32(0), jnp.array(True))
    end = iterate(lambda s: s.is_running, step, start)
    decrease, remainder = measure(end.outputs, end.r, end.energy)
    return end.outputs, decrease + remainder, end.steps


def _search_line(
    terms: Sequence[Term], x: Array, image: Image, step: NewtonStep, negligible_slope: Array
) -> Float[Array, ""]:
    """A step size near the minimum, by bisection on the slope. It takes no product."""
    constant, linear = ((v * step.image.quadratic).sum() for v in (x, step.direction))

    def compute_slope(size: Array) -> Array:
        triples = zip(terms, image.arguments, step.image.arguments, strict=True)
        slopes = [(term.compute_gradient(z + size * dz) * dz).sum() for term, z, dz in triples]
        return sum(slopes, constant + size * linear)

    def bisect(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, size, threshold, count = state
        slope = compute_slope(size)
        # The first pass measures the slope at zero, so that the slope compiles once.
        threshold = jnp.where(count == 0, _SLOPE_REDUCTION * jnp.abs(slope), threshold)
        is_accepted = (count > 0) & (jnp.abs(slope) <= threshold + negligible_slope)
        # NaN, from overflow, counts as too long a step.
        low = jnp.where((slope < 0) | is_accepted, size, low)
        high = jnp.where((count == 0) | ((slope < 0) & ~is_accepted), high, size)
        size = jnp.where(jnp.isfinite(high), (low + high) / 2, jnp.maximum(2 * low, 1))
        return low, high, size, threshold, count + 1

    def is_running(state: tuple[Array, ...]) -> Array:
        low, high, *_, count = state
        return (low < jnp.minimum(high, _MAX_STEP_SIZE)) & (count < _MAX_LINE_SEARCH_STEPS)

    zero = jnp.zeros((), x.dtype)
    start: tuple[Array, ...] = zero, zero + np.inf, zero, zero, jnp.int32(0)
    return jax.lax.while_loop(is_running, bisect, start)[0]


def _smooth_terms(
    terms: Sequence[Term], splits: Sequence[Split | None], smoothing: Array
) -> list[Term]:
    return [
        Envelope(term, split.multiplier, smoothing * term.initial_step)
        if isinstance(term, NonsmoothTerm) and split is not None
        else term
        for term, split in zip(terms, splits, strict=True)
    ]


def _split_terms(terms: Sequence[Term], arguments: Sequence[Array]) -> tuple[Split | None, ...]:
    pairs = zip(terms, arguments, strict=True)
    return tuple(term.split(z) if isinstance(term, Envelope) else None for term, z in pairs)


def _evaluate(terms: Sequence[Term], x: Array, image: Image) -> Float[Array, ""]:
    values = [term.evaluate(z) for term, z in zip(terms, image.arguments, strict=True)]
    return sum(values, (x * image.quadratic).sum() / 2)


def get_solution(formulation: Formulation, point: Iterate) -> Array:
    """x, or with a penalty on x the output of its prox, whose zeros are exact."""
    split = point.splits[-1]
    has_prox = isinstance(formulation.terms[-1], ColumnPenalty)
    return split.point if has_prox and split is not None else point.x


class _State(NamedTuple):
    """`smoothing` multiplies the initial steps of the envelopes."""

    point: Iterate
    best: Iterate
    values: Float[Array, "n t"]
    smoothing: Float[Array, ""]
    damping: Float[Array, ""]
    least_objective: Float[Array, ""]
    inner_steps: Int[Array, ""]
    newton_steps: Int[Array, ""]
    stagnation: Stagnation
    info: Info


def _measure_objective(
    formulation: Formulation, terms: Sequence[Term], x: Array, image: Image
) -> tuple[Array, Array, Array]:
    """The augmented Lagrangian, the excess of the objective over it, and the infeasibility."""
    lagrangian = _evaluate(terms, x, image)
    if formulation.is_smooth:
        return lagrangian, 0 * lagrangian, lagrangian + np.inf
    pairs = zip(terms, image.arguments, strict=True)
    infeasibility = sum(h.compute_infeasibility(z) for h, z in pairs if isinstance(h, Envelope))
    splits, penalty = _split_terms(terms, image.arguments), jnp.zeros_like(lagrangian)
    if isinstance(formulation.terms[-1], ColumnPenalty) and splits[-1] is not None:
        x, image = splits[-1].point, formulation.apply(splits[-1].point)
        # For Σ|x|^q this is q times the penalty.
        penalty = jnp.abs((x * splits[-1].multiplier).sum())
    objective = _evaluate(formulation.terms, x, image)
    # Far from the solution, the loss at the output of the prox can overflow.
    excess = jnp.fmin(jnp.abs(objective - lagrangian), jnp.abs(lagrangian) + penalty)
    return lagrangian + penalty, excess, jnp.asarray(infeasibility)


def minimise(
    formulation: Formulation, start: Iterate, criteria: StoppingCriteria
) -> tuple[Iterate, Float[Array, "n t"], Info]:
    """The minimiser, about the argument of the data term there, and the outcome.

    The error is the relative gap, and the steps are those of CG.
    """
    formulation, is_smooth = formulation.prepare(), formulation.is_smooth
    eps, tol = get_epsilon(start.x), jnp.asarray(criteria.tol)
    max_stagnant_count = _MAX_STAGNANT_STEPS if is_smooth else _MAX_STAGNANT_UPDATES

    def take_step(s: _State) -> _State:
        x, image = s.point.x, formulation.apply(s.point.x)
        terms = _smooth_terms(formulation.terms, s.point.splits, s.smoothing)
        objective, excess, infeasibility = _measure_objective(formulation, terms, x, image)
        # A loss with no known lower bound may be negative.
        scale = jnp.maximum(jnp.abs(objective), (x * image.quadratic).sum() / 2)
        cap = jnp.where(formulation.constant_loss > 0, formulation.constant_loss, scale)
        negligible_gap = jnp.minimum(tol * jnp.minimum(scale, cap), infeasibility)
        accuracy = StepAccuracy(
            jnp.clip(s.info.error, _MIN_FORCING, _MAX_FORCING),
            _NEGLIGIBLE_GAP_RATIO * negligible_gap,
            jnp.minimum(criteria.max_steps - s.info.steps, _MAX_CG_STEPS),
        )
        step = formulation.compute_step(terms, x, image, s.damping, accuracy)
        size = _search_line(terms, x, image, step, accuracy.negligible_gap)
        point = s.point._replace(x=x + jnp.where(size > 0, size * step.direction, 0))
        error = compute_relative_gap(step.gap + step.damping_error + excess, scale, cap)
        error = jnp.where((scale == 0) & (step.gap > 0), 1, error)
        smoothing, inner_steps = s.smoothing, s.inner_steps + 1

        if is_smooth:
            best, least = point, error
            increment = objective >= s.least_objective - _OBJECTIVE_ROUNDING * eps * scale
        else:
            current = Iterate(x, _split_terms(terms, image.arguments))
            best, least = tree_where(
                error >= s.info.error, (s.best, s.info.error), (current, error)
            )
            increment = step.gap <= _INNER_GAP_RATIO * infeasibility
            increment |= inner_steps >= _MAX_INNER_STEPS
            arguments = jax.tree.map(lambda z, dz: z + size * dz, image, step.image).arguments
            splits = tree_where(increment, _split_terms(terms, arguments), point.splits)
            point = point._replace(splits=splits)
            smaller = jnp.maximum(_SMOOTHING_DECREASE * smoothing, eps**_MIN_SMOOTHING_EXPONENT)
            is_easy = increment & (inner_steps <= _MAX_EASY_STEPS) & (size >= _SHORT_STEP_SIZE)
            smoothing = jnp.where(is_easy, smaller, smoothing)
            inner_steps = jnp.where(increment, 0, inner_steps)
            is_acceptable = least <= criteria.stagnation_tol
            weight = jnp.where(
                is_acceptable, _ACCEPTABLE_UPDATE_WEIGHT, jnp.int32(s.smoothing == smaller)
            )
            increment = jnp.where(increment, weight, 0)

        stagnation = s.stagnation.update(error, _REQUIRED_REDUCTION, increment)
        steps = s.info.steps + step.cg_steps
        history = record_error(s.info.recorded_errors, steps, least)
        has_stagnated = (stagnation.step_count >= max_stagnant_count) & (tol > 0)
        growth = jnp.minimum(1 / size, _MAX_DAMPING_GROWTH)
        damping = s.damping * jnp.where(size < _SHORT_STEP_SIZE, growth, _DAMPING_DECREASE)
        damping = jnp.clip(damping, _MIN_DAMPING_RATIO * jnp.clip(least, eps, 1), 1)
        return _State(
            point=point,
            best=best,
            values=image.arguments[0],
            smoothing=smoothing,
            damping=damping,
            least_objective=jnp.minimum(objective, s.least_objective),
            inner_steps=inner_steps,
            newton_steps=s.newton_steps + 1,
            stagnation=stagnation,
            info=create_info(criteria, steps, least, history, has_stagnated),
        )

    def is_running(s: _State) -> Array:
        has_stagnated = (s.stagnation.step_count >= max_stagnant_count) & (tol > 0)
        has_steps_left = (s.info.steps < criteria.max_steps) & (s.newton_steps < _MAX_NEWTON_STEPS)
        return (s.info.error > tol) & ~has_stagnated & has_steps_left

    one, zero = jnp.ones((), start.x.dtype), jnp.int32(0)
    info = create_info(criteria, 0, one * np.inf, create_history(one.dtype), False)
    scalars = one, one * _MIN_DAMPING_RATIO, info.error, zero, zero
    values = jnp.zeros((len(formulation.row_curvatures), start.x.shape[1]), one.dtype)
    state = _State(start, start, values, *scalars, create_stagnation(one), info)
    end = iterate(is_running, take_step, state, lambda s: s.info.error, has_costly_steps=True)
    return end.best, end.values, end.info


class OptimalityConditions(Equation):
    """Stationarity, with the active set of each nonsmooth term held constant.

    The unknown is x as one column, and `aux` is the solver's `Iterate`.
    """

    formulation: Formulation

    def _linearise_terms(self, point: Iterate) -> list[Term]:
        terms = []
        for term, split in zip(self.formulation.terms, point.splits, strict=True):
            if isinstance(term, NonsmoothTerm) and split is not None:
                is_penalty = isinstance(term, ColumnPenalty)
                exponent = _PENALTY_DERIVATIVE_EXPONENT if is_penalty else _MIN_SMOOTHING_EXPONENT
                step = get_epsilon(point.x) ** exponent * jax.lax.stop_gradient(term.initial_step)
                term = LocalEnvelope(term, split.multiplier, step, split.point)
            terms.append(term)
        return terms

    def compute_residual(self, x: Array, aux: PyTree) -> Array:
        x = x.reshape(aux.x.shape)
        terms, image = self._linearise_terms(aux), self.formulation.apply(x)
        return self.formulation.compute_stationarity(terms, x, image).reshape(-1, 1)

    def prepare_jacobian(self, x: Array, aux: PyTree) -> Jacobian:
        image = self.formulation.apply(x.reshape(aux.x.shape))
        return self.formulation.prepare_jacobian(self._linearise_terms(aux), image)
