"""A fit function with its data and options, from which the tuners take rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree, Shaped

from .._checks import arrays, frames
from .._kernels.base import Kernel, KernelLike
from .._linalg import safe_sqrt
from .._models.coefficient import Coefficient, fit_coefficient
from .._models.derivative_penalty import DerivativePenalty, fit_derivative_penalty
from .._models.fit import Fit, as_columns, get_row_weights
from .._models.gaussian_process.regression import MarginalLikelihood, fit_gaussian_process
from .._models.loss_data import (
    LossTerm,
    estimate_loss_scales,
    normalise_loss,
    read_loss_and_targets,
)
from .._models.objective import Objective, Scales
from .._models.ridge import Ridge, fit_ridge
from .._module import Module, is_traced, is_under_jit, jit_with_options
from .._operators.inputs import Inputs
from .._operators.sharding import replicate_traced_arrays
from ..losses import Loss
from .duplicates import Rows, merge_duplicates
from .splits import Indices

type FitFunction = Callable[..., Fit]

_OBJECTIVES: dict[FitFunction, type[Objective]] = {
    fit_ridge: Ridge,
    fit_coefficient: Coefficient,
    fit_derivative_penalty: DerivativePenalty,
    fit_gaussian_process: MarginalLikelihood,
}

_ROW_OPTIONS = ("weights", "gradients", "gradient_weights", "noise_variance")
_COLUMN_OPTIONS = ("centers", "gradients", "gradient_weights")

_SCALE_SAMPLE_ROWS = 64
"""The kernel's magnitude is estimated on at most this many rows."""


class Problem(Module):
    """The arguments of a fit. Those with one entry a row are in `rows`, the rest in `options`."""

    fit: FitFunction = eqx.field(static=True)
    kernel: Kernel
    rows: Rows
    options: dict[str, Any]

    def __len__(self) -> int:
        return len(self.rows["X"])

    @property
    def objective(self) -> Objective:
        return _OBJECTIVES[self.fit].from_options(self.fit.__name__, self.options)

    @property
    def output_shape(self) -> tuple[int, ...]:
        if self.rows["y"] is not None:
            return self.rows["y"].shape[1:]
        gradients = self.rows["gradients"]
        return gradients.shape[1 : gradients.ndim - self.rows["X"].ndim + 1]

    @property
    def is_float32(self) -> bool:
        return self.rows["X"].dtype == np.float32

    def take_rows(
        self, indices: Indices, counts: Shaped[arrays.NumericArray, " _"] | None = None
    ) -> "Problem":
        """The problem on some of the rows, each taken `counts` times. Padding has zero."""
        take = lambda x: (jnp.asarray(x) if is_traced(indices) else x)[indices]
        rows = jax.tree.map(take, self.rows)
        if counts is not None:
            rows["weights"] = counts.astype(rows["X"].dtype) * rows.get("weights", 1)
        return Problem(self.fit, self.kernel, rows, self.options)

    def merge_duplicates(self) -> "Problem":
        """The problem with the same solution in which no two rows in use are identical."""
        return Problem(self.fit, self.kernel, merge_duplicates(self.rows), self.options)

    def replace_options(self, **options: Any) -> "Problem":
        """The problem with other values for some options, or for `kernel`."""
        kernel = options.pop("kernel", self.kernel)
        return Problem(self.fit, kernel, self.rows, self.options | options)

    def solve(self) -> Fit:
        return self.fit(self.kernel, **self.rows, **self.options)

    def compute_scales(self) -> Scales:
        y = self.rows["gradients"] if self.rows["y"] is None else self.rows["y"]
        weights, loss = self.rows.get("weights"), self.options.get("loss")
        return _compute_scales(self.kernel, self.rows["X"], y, weights, loss)


@jit_with_options
def _compute_scales(
    kernel: Kernel,
    X: Float[Array, "n ..."],
    y: Float[Array, "n ..."],
    weights: Float[Array, " n"] | None,
    loss: Loss | None,
) -> Scales:
    """Differentiable, since default regularisers, and so the fits, depend on the result."""
    X = X.reshape(len(X), *X.shape[1:] or (1,))
    sample = X[:: 1 + len(X) // _SCALE_SAMPLE_ROWS]
    if weights is not None:
        # At quantiles of the weight, so that padding is never sampled.
        cumulative = jnp.cumsum(weights)
        levels = (jnp.arange(len(sample), dtype=X.dtype) + 0.5) / len(sample)
        sample = X[jnp.searchsorted(cumulative, levels * cumulative[-1], method="compare_all")]
    K = kernel.tile(*kernel.features(sample, sample))
    centered = X - jnp.average(X, 0, weights, keepdims=True)
    compute_rms = lambda a: safe_sqrt(jnp.average(a**2, 0, weights).max())
    scales = Scales(jnp.abs(K).max(1).mean(), compute_rms(y), compute_rms(centered))
    if loss is not None:
        w = get_row_weights(weights, X)
        estimate = lambda y: estimate_loss_scales(LossTerm(loss, y, w / w.sum()))
        columns = jax.vmap(estimate)(y[None] if loss.output_count else as_columns(y).T)
        scales = scales._replace(y=columns.size.max(), curvature=columns.curvature.max() / 2)
    return jax.tree.map(lambda scale: jnp.where(scale > 0, scale, 1).astype(X.dtype), scales)


def build_problem(
    fit: FitFunction,
    kernel: KernelLike,
    X: frames.TableLike,
    y: frames.TableLike | None,
    options: dict[str, Any],
    *,
    allows_likelihood: bool = False,
) -> Problem:
    """Check the data once and as a whole, so that errors give the caller's row indices."""
    if isinstance(fit, functools.partial):
        options = fit.keywords | options
        return build_problem(fit.func, kernel, X, y, options, allows_likelihood=allows_likelihood)
    if not callable(fit) or fit not in _OBJECTIVES:
        raise TypeError(
            "fit must be fit_ridge, fit_coefficient or fit_derivative_penalty, or for tune "
            f"fit_gaussian_process, not {fit!r:.60}."
        )
    if _OBJECTIVES[fit].has_marginal_likelihood and not allows_likelihood:
        raise TypeError(
            f"{fit.__name__} is tuned by its marginal likelihood, and has no path or validation "
            "loss. For those, use fit_ridge with lam = noise_variance / n, which has its mean."
        )
    options = options | {"loss": normalise_loss(options.get("loss"))}
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() & _COLUMN_OPTIONS:
        if frames.get_column_labels(options[name]) is not None:
            aligned = frames.align_frame(name, options[name], frames.get_column_labels(X))
            options[name] = arrays.as_numeric_array(name, aligned)
    rows: Rows = {
        name: arrays.as_numeric_array(name, options[name])
        for name in _ROW_OPTIONS
        if name in options
    }
    weights = rows.pop("weights", None)
    rows = {name: value for name, value in rows.items() if value.ndim}
    if y is not None or "gradients" not in rows:
        rows["y"] = arrays.as_numeric_array("y", y)
    inputs = Inputs(kernel, X, rows.get("y"), rows.get("gradients"), weights=weights)
    for name, value in rows.items():
        value = arrays.check_shape(name, value, (len(inputs), *value.shape[1:]))
        rows[name] = inputs.read_finite(name, value)
    if weights is not None:
        rows["weights"] = inputs.read_weights(weights)
    if "loss" in options and "y" in rows:
        # A fold may lack a class, so the loss is prepared on all rows.
        targets = rows["y"], rows.get("weights")
        options["loss"], rows["y"] = read_loss_and_targets(inputs, options["loss"], *targets)
    rows = {"X": inputs.X if inputs.point_ndim else inputs.X[:, 0], "y": None} | rows
    options = {name: value for name, value in options.items() if name not in rows}
    return Problem(fit, inputs.kernel, replicate_traced_arrays(rows), options)


def attach_labels(fit: Fit, X: frames.TableLike) -> Fit:
    """`fit` with the column labels of X, which a `Problem` drops so that they never recompile."""
    labels = frames.get_column_labels(X)
    return fit if labels is None else dataclasses.replace(fit, column_labels=labels)


def map_sequentially[T](
    step: Callable[[PyTree, T | None], T], items: PyTree, carry: bool = False
) -> T:
    """Stack `step(item, previous)` over the leading axis of `items`.

    `previous` is the last result if `carry`, and None otherwise. Under jit this is a scan,
    which compiles the step once. Outside it a Python loop reuses the fits' compiled programs.
    """
    get_item = lambda index: jax.tree.map(lambda x: x[index], items)
    count = len(jax.tree.leaves(items)[0])
    if count == 1 or not is_under_jit():
        results: list[T] = []
        for index in range(count):
            results.append(step(get_item(index), results[-1] if carry and results else None))
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
    if not carry:
        return jax.lax.map(lambda item: step(item, None), items)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: step(get_item(0), None)))
    return jax.lax.scan(lambda previous, item: (step(item, previous),) * 2, zero, items)[1]
