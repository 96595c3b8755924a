"""Regularisation paths."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays
from .._kernels.base import KernelLike
from .._models.fit import Fit
from .._operators.inputs import Grid
from .problem import FitFunction, Problem, attach_labels, build_problem, map_sequentially

_DEFAULT_PATH_LENGTH = 30


def compute_default_range(problem: Problem) -> tuple[Float[Array, ""], float]:
    return problem.objective.get_default_range(problem.compute_scales())


def fill_secondary_defaults(problem: Problem) -> Problem:
    """The problem with a value for each regulariser that a path does not vary."""
    defaults = problem.objective.get_secondary_defaults(problem.compute_scales)
    return problem.replace_options(**defaults | problem.options)


def solve_path(problem: Problem) -> Fit:
    name = problem.objective.regulariser_name
    values = problem.options.get(name)
    if values is None:
        largest, decades = compute_default_range(problem)
        values = largest * np.logspace(0, -decades, _DEFAULT_PATH_LENGTH, dtype=largest.dtype)
    values = arrays.as_numeric_array(name, values)
    if values.ndim != 1 or values.size == 0:
        raise ValueError(f"{name} must be a vector of values, but has shape {values.shape}.")
    if problem.objective.is_linear:
        return problem.replace_options(lam=Grid(values)).solve()
    problem = fill_secondary_defaults(problem)

    def solve_from(value: Array, previous: Fit | None) -> Fit:
        return problem.replace_options(**{name: value, "init": previous}).solve()

    # The most regularised fit converges fastest, and each fit warm-starts the next.
    order = jnp.argsort(-values)
    fits = map_sequentially(solve_from, jnp.asarray(values)[order], carry=True)
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], fits)


def path(
    fit: FitFunction, kernel: KernelLike, X: ArrayLike, y: ArrayLike | None, **options: Any
) -> Fit:
    """A stack of fits, one for each value of `lam` (or of `tau`), that share their work.

    Ridge and ℓ² solve for all values at once, with one pass over the kernel matrix a step. The
    other fits are each warm-started from the previous one.

    Args:
        fit: `fit_ridge`, `fit_coefficient` or `fit_derivative_penalty`.
        kernel: The kernel.
        X: The points.
        y: The targets.
        **options: The options of `fit`. `lam` or `tau` is a vector; by default it has 30 values,
            from a nearly flat fit downwards. `nu` defaults to a small value on the data's scale.

    Examples:
        >>> X = jnp.linspace(0, 3, 20)
        >>> fits = kj.path(kj.fit_ridge, kj.Gaussian(), X, jnp.sin(X), lam=[1e-1, 1e-3])
        >>> fits(X).shape, fits[1](X).shape, fits.regularisers["lam"].shape
        ((2, 20), (20,), (2,))
    """
    return attach_labels(solve_path(build_problem(fit, kernel, X, y, options)), X)
