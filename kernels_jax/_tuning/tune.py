"""Learning a kernel's parameters and the regulariser by gradient descent on a validation loss."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, PyTree
from tqdm import trange

from .._checks import arrays, frames
from .._checks.runtime import Checks, ConvergenceError
from .._kernels.base import Kernel, KernelLike
from .._linalg import get_epsilon
from .._models.fit import Fit
from .._module import jit_with_options
from . import likelihood
from .constraints import constrain, map_fields, unconstrain
from .fit_strategy import fit_with_retries, select_lam
from .path import compute_default_range, fill_secondary_defaults
from .problem import FitFunction, Problem, attach_labels, build_problem
from .splits import CrossValidation, Indices, is_built_in
from .starting_points import check_target_offset, propose_starting_points
from .validation import (
    ResolvedSplits,
    compute_held_out_losses,
    compute_held_out_lower_bound,
    resolve_splits,
    select_default_cv,
)

type Frozen = str | Sequence[str] | Callable[[Kernel], PyTree]
type Parameters = dict[str, PyTree]
"""The kernel and the regularisers, by option name."""

_DEFAULT_OPTIMIZER = optax.adam(0.1, b2=0.95)

_LOG_REGULARISER_BACKOFF = 0.5
"""Added to the logarithm of the regulariser after a step whose fit failed."""

_REFINEMENT_GRID_SIZE, _REFINEMENT_HOLD_OUT = 8, 0.2
"""The values of λ that are compared on all rows after tuning on batches, and the default split."""

_REFINEMENT_MARGIN_BELOW, _REFINEMENT_MARGIN_ABOVE, _REFINEMENT_MIN_RATIO = 3, 2, 30
"""That grid extends by these factors past the expected range, and spans at least this ratio."""

_PROGRESS_DELAY_SECONDS = 2


class Tuned(NamedTuple):
    """The result of `tune`.

    Attributes:
        model: The fit to all rows. `model.kernel` and `model.regularisers` hold what was learnt.
        history: The validation loss at each step, or the negative log marginal likelihood for
            each target value; NaN where a fit failed and was skipped.
    """

    model: Fit
    history: Float[np.ndarray, " steps"]


class _StaticArguments(NamedTuple):
    """The hashable arguments of a step. The trees are stored as (structure, leaves)."""

    non_arrays: Hashable
    trainable_mask: Hashable
    optimizer: optax.GradientTransformation


def _freeze_tree(tree: PyTree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(leaves)


def _thaw_tree(frozen: Any) -> PyTree:
    return jax.tree.unflatten(*frozen)


def _build_trainable_mask(parameters: Parameters, frozen: Frozen) -> Parameters:
    """True at each leaf that is to be learnt."""
    mask = jax.tree.map(eqx.is_inexact_array, parameters)
    mask["kernel"] = map_fields(mask["kernel"], lambda k: k.fixed, lambda *_: False)
    if callable(frozen):
        freeze = lambda part: jax.tree.map(lambda _: False, part)
        return mask | {"kernel": eqx.tree_at(frozen, mask["kernel"], replace_fn=freeze)}
    names = {frozen} if isinstance(frozen, str) else set(frozen)
    get_names = lambda path: set(jax.tree_util.keystr(path, simple=True, separator="/").split("/"))
    known = set().union(*(get_names(path) for path, _ in jax.tree.leaves_with_path(mask)))
    if unknown := names - known:
        raise ValueError(f"frozen names {sorted(unknown)}, but there are only {sorted(known)}.")
    return jax.tree.map_with_path(
        lambda path, is_trainable: is_trainable and not get_names(path) & names, mask
    )


def _apply_parameters(problem: Problem, raw: Parameters, mask: Parameters) -> Problem:
    """The problem with its trainable parameters set from `raw`. Frozen ones keep every bit."""
    learnt = {name: constrain(x) if name == "kernel" else jnp.exp(x) for name, x in raw.items()}
    given = {name: problem.kernel if name == "kernel" else problem.options[name] for name in raw}
    select = lambda is_trainable, new, old: new if is_trainable else old
    return problem.replace_options(**jax.tree.map(select, mask, learnt, given))


def _unconstrain_parameters(parameters: Parameters, mask: Parameters) -> Parameters:
    # Frozen leaves are never read back, so their signs do not matter.
    select = lambda is_trainable, x: x if is_trainable else jnp.abs(x)
    kernel = unconstrain(jax.tree.map(select, mask["kernel"], parameters["kernel"]))
    return {name: kernel if name == "kernel" else jnp.log(parameters[name]) for name in mask}


def _drop_redundant_centers(problem: Problem, batch: int) -> Problem:
    """A batch is fitted exactly if it has no more rows than there are to be centers."""
    options = dict(problem.options)
    if np.ndim(options.get("centers", 0)) == 0 and options.get("centers", 0) >= batch:
        del options["centers"]
    return Problem(problem.fit, problem.kernel, problem.rows, options)


def _generate_batches(
    splits: ResolvedSplits | None, row_count: int, batch: int
) -> Iterator[tuple[Indices | None, ResolvedSplits | None]]:
    """For each step, the rows to use (None for all) and the splits of those rows."""
    rng = np.random.default_rng(0)
    draw = lambda rows, count: np.sort(rng.choice(rows, count, replace=False))
    if row_count <= batch:
        return itertools.repeat((None, splits))
    if splits is None or isinstance(splits, str):
        return ((draw(row_count, batch), splits) for _ in itertools.count())
    train_size, test_size = (min(batch, *map(len, parts)) for parts in zip(*splits, strict=True))
    return (
        (None, [(draw(train, train_size), draw(test, test_size))])
        for train, test in itertools.cycle(splits)
    )


def _take_step(
    trainable: Parameters, state: optax.OptState, dynamic: PyTree, static: _StaticArguments
) -> tuple[Parameters, optax.OptState, Float[Array, ""], Bool[Array, ""]]:
    """The next parameters and state, the loss, and whether it and its gradient are finite."""
    raw, problem, (indices, splits) = eqx.combine(dynamic, _thaw_tree(static.non_arrays))
    mask = _thaw_tree(static.trainable_mask)
    problem = problem if indices is None else problem.take_rows(indices)
    problem = problem.replace_options(throw=False)

    def compute_objective(trainable: Parameters) -> tuple[Array, Array]:
        candidate = _apply_parameters(problem, eqx.combine(trainable, raw), mask)
        if splits is None:
            return (likelihood.compute_loss(candidate),) * 2
        loss = compute_held_out_losses(candidate, splits, is_path=False).mean()
        if (bound := compute_held_out_lower_bound(problem, splits)) is None:
            return loss, loss
        # On a log scale the steps do not depend on the units of y.
        return jnp.log(jnp.maximum(loss - bound, 0) + jnp.finfo(loss.dtype).tiny), loss

    (value, loss), grad = jax.value_and_grad(compute_objective, has_aux=True)(trainable)
    # Optax raises a float to the power of its integer step count, which strict promotion rejects.
    with jax.numpy_dtype_promotion("standard"):
        updates, state = optax.with_extra_args_support(static.optimizer).update(
            grad,
            state,
            trainable,
            value=value,
            grad=grad,
            value_fn=lambda p: compute_objective(p)[0],
        )
    is_finite = jnp.isfinite(value + sum(g.sum() for g in jax.tree.leaves(grad)))
    return optax.apply_updates(trainable, updates), state, loss, is_finite


_take_jitted_step = jit_with_options(_take_step, static_argnums=3)


def _refine_lam(problem: Problem, cv: CrossValidation, batch: int) -> Problem:
    """Select λ again on all rows, since its optimum decreases with the number of rows."""
    power, lam = problem.objective.lam_exponent, problem.options["lam"]
    # Below this the shift is lost in the rounding of K, which a small batch does not reveal.
    scales = problem.compute_scales()
    rounding_limit = scales.curvature * (get_epsilon(lam) * scales.kernel) ** power
    low = max(
        lam.min() * (batch / len(problem)) ** power / _REFINEMENT_MARGIN_BELOW, rounding_limit
    )
    high = max(_REFINEMENT_MARGIN_ABOVE * lam.max(), _REFINEMENT_MIN_RATIO * low)
    lams = np.geomspace(high, low, _REFINEMENT_GRID_SIZE, dtype=lam.dtype)
    cv = _REFINEMENT_HOLD_OUT if is_built_in(cv) else cv
    return select_lam(problem, lams, cv, per_output=lam.ndim > 0)


def _get_initial_regularisers(problem: Problem) -> Parameters:
    """The given regularisers, checked, and the middle of the default range for a missing one."""
    name, options = problem.objective.regulariser_name, fill_secondary_defaults(problem).options
    if name not in options | problem.rows:
        largest, decades = compute_default_range(problem)
        options = options | {name: largest * 10 ** (-0.5 * decades)}
    values = {}
    for key in sorted(options.keys() & {name, "nu"}):
        frames.check_unlabelled(key, options[key])
        value = arrays.as_numeric_array(key, options[key])
        value = arrays.check_shape(key, value, problem.output_shape if value.ndim else ())
        values[key] = jnp.asarray(value, problem.rows["X"].dtype)
        Checks().require_positive(key, values[key])
    return values


def _descend(
    problem: Problem,
    splits: ResolvedSplits | None,
    starts: list[Parameters],
    mask: Parameters,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch: int,
    progress: bool | None,
) -> tuple[Parameters, Float[np.ndarray, " steps"]]:
    """The best parameters and the losses. Without `splits`, the loss is the marginal likelihood.

    It descends from the member of `starts` of least loss. They differ only in trainable leaves.
    """
    name, is_batched = problem.objective.regulariser_name, len(problem) > batch
    raw, candidates = starts[0], [eqx.filter(start, mask) for start in starts]
    state, history = optimizer.init(candidates[0]), np.full(steps, np.nan)
    batches = _generate_batches(splits, len(problem), batch)

    def take_step(current: Parameters, state: optax.OptState, rows: PyTree) -> tuple[Any, ...]:
        dynamic, non_arrays = eqx.partition((raw, problem, rows), eqx.is_array)
        static = _StaticArguments(_freeze_tree(non_arrays), _freeze_tree(mask), optimizer)
        return _take_jitted_step(current, state, dynamic, static)

    current = candidates[0]
    if len(candidates) > 1:
        rows = next(batches)
        results = (take_step(candidate, state, rows)[2:] for candidate in candidates)
        current = candidates[
            np.argmin([loss if is_finite else np.inf for loss, is_finite in results])
        ]
        state = optimizer.init(current)
    best = last_finite = current
    delay = 0 if progress else _PROGRESS_DELAY_SECONDS
    progress_bar = trange(steps, desc="tune", disable=progress is False, delay=delay, leave=False)
    for step in progress_bar:
        proposal, next_state, loss, is_finite = take_step(current, state, next(batches))
        if is_finite:
            history[step] = loss
            # The losses of different batches are not comparable.
            best = current if is_batched or history[step] <= np.nanmin(history) else best
            last_finite, current, state = current, proposal, next_state
            progress_bar.set_postfix(loss=history[step], refresh=False)
            continue
        if step == 0:
            # Outside jit, the fit raises if its input is invalid.
            first_rows = problem.take_rows(np.arange(min(len(problem), batch)))
            first_rows.replace_options(throw=False).solve()
        current = jax.tree.map(lambda a, b: (a + b) / 2, last_finite, current)
        if mask.get(name):
            current[name] += _LOG_REGULARISER_BACKOFF
            last_finite = last_finite | {name: last_finite[name] + _LOG_REGULARISER_BACKOFF}
    if np.isnan(history).all():
        raise ConvergenceError(
            f"All {steps} fits in tune failed. Start from a larger {name}, or use float64."
        )
    return eqx.combine(best, raw), history


def tune(
    fit: FitFunction,
    kernel: KernelLike,
    X: ArrayLike,
    y: ArrayLike | None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 80,
    cv: CrossValidation | None = None,
    frozen: Frozen = (),
    batch: int = 1000,
    progress: bool | None = None,
    **options: Any,
) -> Tuned:
    """Learn the kernel's parameters and the regulariser, then fit all rows with them.

    Positive parameters stay positive. What a plain function closes over is not learnt: pass it
    through `Function`. This is a Python loop, so call it outside jit.

    Args:
        fit: `fit_ridge`, `fit_coefficient`, `fit_derivative_penalty`, or `fit_gaussian_process`,
            whose marginal likelihood is maximised in place of validation.
        kernel: The starting point. Give a length scale for each column to learn one for each.
            For a Gaussian process, one that is far from the scales of X and y is compared with
            rescaled copies, and the one of highest likelihood is the starting point.
        X: The points.
        y: The targets.
        optimizer: Any optax optimiser, applied to the logarithm of the validation loss above
            `Loss.compute_lower_bound`, or without a bound to that loss itself. The default is
            Adam with a rate of 0.1, which suits length scales; a network needs a smaller one.
        steps: The number of steps.
        cv: As in `validation_loss`. The default is leave-one-out where exact, and else 4 folds.
        frozen: What to hold fixed: names such as "lam" or "period", or a function that selects
            parts of the kernel, as `lambda k: k.left` does.
        batch: With more distinct rows than this, each step uses a random batch of them, and λ
            is then chosen again on all rows. A Gaussian process takes 16 more steps on all rows.
        progress: Whether to show a progress bar. By default a run of over two seconds does.
        **options: The options of `fit`. `lam`, `tau` and `nu` are starting values. A `lam` with
            one value for each output learns one for each.

    Examples:
        >>> X = jnp.linspace(0, 3, 40)
        >>> t = kj.tune(kj.fit_ridge, kj.Gaussian(0.2), X, jnp.sin(X), progress=False)
        >>> bool(t.model.kernel.lengthscale > 0.5)
        True
    """
    steps, batch = arrays.check_integer("steps", steps), arrays.check_integer("batch", batch, 2)
    all_rows = build_problem(fit, kernel, X, y, options, allows_likelihood=True)
    if (uses_likelihood := all_rows.objective.has_marginal_likelihood) and cv is not None:
        raise ValueError(f"tune maximises the marginal likelihood of this fit. Omit cv={cv!r:.40}.")
    should_merge = not uses_likelihood and (cv is None or is_built_in(cv))
    problem = all_rows.merge_duplicates() if should_merge else all_rows
    name, regularisers = problem.objective.regulariser_name, _get_initial_regularisers(problem)
    problem = problem.replace_options(**regularisers)
    batch_problem, is_batched = _drop_redundant_centers(problem, batch), len(problem) > batch
    if cv is None:
        cv = select_default_cv(batch_problem)
    splits = None if uses_likelihood else resolve_splits(problem, cv)

    given = regularisers | {"kernel": problem.kernel}
    mask = _build_trainable_mask(given, frozen)
    starts = [_unconstrain_parameters(given, mask)]
    if uses_likelihood:
        proposals = propose_starting_points(problem, mask["kernel"])
        starts += [_unconstrain_parameters(proposal, mask) for proposal in proposals]
    batch_optimizer = optimizer or _DEFAULT_OPTIMIZER
    raw, history = _descend(
        batch_problem, splits, starts, mask, batch_optimizer, steps, batch, progress
    )
    if uses_likelihood and is_batched:
        # The optimum depends on the density of the rows, which a batch does not have.
        settings = (
            optimizer or likelihood.OPTIMIZER,
            min(steps, likelihood.STEP_COUNT),
            len(problem),
        )
        raw, last = _descend(
            likelihood.relax_solver(problem), None, [raw], mask, *settings, progress
        )
        history = np.concatenate([history, last])
    if uses_likelihood and np.isnan(history).any():
        check_target_offset(problem)

    problem = _apply_parameters(problem, raw, mask)
    if splits is not None and mask[name] and is_batched and problem.objective.has_quadratic_penalty:
        problem = _refine_lam(problem, cv if cv is not None and is_built_in(cv) else splits, batch)
    if len(problem) < len(all_rows):
        problem = problem.replace_options(init=all_rows.options.get("init"))
    problem = all_rows.replace_options(kernel=problem.kernel, **problem.options)
    model = fit_with_retries(problem) if mask.get(name) else problem.solve()
    return Tuned(attach_labels(model, X), history)
