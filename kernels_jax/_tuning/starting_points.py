"""Starting points in the units of the data, for maximising a marginal likelihood.

Descent changes a parameter by a limited factor. From a kernel in other units than the data's, it
ends where the noise explains all of y.
"""

import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree

from .._checks.runtime import ConvergenceError
from .._kernels.algebra import Constant, Product, Scaled, Sum
from .._kernels.base import Kernel
from .._kernels.radial import Radial
from .._linalg import get_epsilon
from .problem import Problem

_MAX_MISMATCH = 10
"""A kernel whose parameters are within this factor of the data's scales needs no alternative."""

_LENGTHSCALE_RATIOS = (1, 1 / 4, 1 / 16, 1 / 64)
"""The length scales to compare, over the spread of X."""

_NOISE_RATIO, _MIN_NOISE_EPSILONS = 0.1, 1000
"""The noise variance is this fraction of the variance of y, and at least this many ε of its mean
square, so that the factorisation succeeds."""


class _Moments(NamedTuple):
    column_deviations: Float[np.ndarray, "*point"]
    y_variance: float
    y_mean_square: float
    min_noise_variance: float


def _compute_moments(problem: Problem) -> _Moments:
    X, y = (np.asarray(problem.rows[name], np.float64) for name in ("X", "y"))
    weights = np.asarray(problem.rows.get("weights", np.ones(len(X))), np.float64)
    average = lambda values: np.average(values, 0, weights)
    # Relative to one row, so that a constant column has a variance of exactly zero.
    shifted = (values - values[weights.argmax()] for values in (X, y))
    X_variance, y_variance = (average((values - average(values)) ** 2) for values in shifted)
    mean_square = float(np.mean(average(y**2))) or 1.0
    variance = float(np.mean(y_variance)) or mean_square
    min_noise = _MIN_NOISE_EPSILONS * float(get_epsilon(problem.rows["X"].dtype)) * mean_square
    return _Moments(np.sqrt(X_variance), variance, mean_square, min_noise)


def check_target_offset(problem: Problem) -> None:
    """Raise if the mean of y is so large that rounding error bounds the noise variance."""
    moments = _compute_moments(problem)
    if moments.min_noise_variance > moments.y_variance:
        ratio = (moments.y_mean_square / moments.y_variance) ** 0.5
        remedy = ", or use float64 (jax_enable_x64)" if problem.is_float32 else ""
        raise ConvergenceError(
            f"Fits in tune failed because the mean of y is {ratio:.0f} times its standard "
            f"deviation, and the prior has mean zero. Subtract the mean from y{remedy}."
        )


def _replace_field(kernel: Kernel, name: str, value: Any) -> Kernel:
    old = getattr(kernel, name)
    new = np.broadcast_to(value, old.shape).astype(old.dtype)
    return eqx.tree_at(operator.attrgetter(name), kernel, new)


def _find_radial_parts(kernel: Kernel, mask: PyTree) -> list[Radial]:
    """The radial kernels with a trainable length scale that act on the columns of X themselves."""
    if isinstance(kernel, Sum | Product | Scaled):
        pairs = zip(kernel.children(), mask.children(), strict=True)
        return [part for pair in pairs for part in _find_radial_parts(*pair)]
    return [kernel] if isinstance(kernel, Radial) and mask.lengthscale else []


def _match_lengthscales(kernel: Kernel, mask: PyTree, deviations: np.ndarray) -> Kernel:
    """Length scales at which typical rows are about one apart. The parts keep their ratios."""
    compute_level = lambda part: np.log(np.asarray(part.lengthscale)).mean()
    levels = [compute_level(part) for part in _find_radial_parts(kernel, mask)]

    def match_part(part: Kernel, mask: PyTree) -> Kernel:
        if isinstance(part, Sum | Product | Scaled):
            masks = iter(mask.children())
            return part.map_children(lambda child: match_part(child, next(masks)))
        if not _find_radial_parts(part, mask):
            return part
        assert isinstance(part, Radial)
        old = np.asarray(part.lengthscale)
        is_per_column = old.shape == deviations.shape
        spread = deviations * old.size**0.5 if is_per_column else np.linalg.norm(deviations.ravel())
        new = spread * np.exp(compute_level(part) - np.mean(levels))
        return _replace_field(part, "lengthscale", np.where(new > 0, new, old))

    return match_part(kernel, mask)


def _multiply_variance(kernel: Kernel, mask: PyTree, factor: float) -> Kernel | None:
    """`factor * kernel` with the same structure, or None if no trainable field can express it."""
    if isinstance(kernel, Scaled) and mask.scale:
        return _replace_field(kernel, "scale", factor * np.asarray(kernel.scale, np.float64))
    if isinstance(kernel, Product | Scaled):
        for name in ("kernel",) if isinstance(kernel, Scaled) else ("left", "right"):
            get_part = operator.attrgetter(name)
            if (part := _multiply_variance(get_part(kernel), get_part(mask), factor)) is not None:
                return eqx.tree_at(get_part, kernel, part)
    return None


def _match_variances(problem: Problem, kernel: Kernel, mask: PyTree, moments: _Moments) -> Kernel:
    """A constant term gets the mean square of y, and each other term what no constant explains."""
    has_constant = any(isinstance(part, Constant) for part in kernel.walk())
    variance = moments.y_variance if has_constant else moments.y_mean_square

    def match_term(term: Kernel, mask: PyTree) -> Kernel:
        if isinstance(term, Sum):
            masks = iter(mask.children())
            return term.map_children(lambda child: match_term(child, next(masks)))
        if isinstance(term, Constant):
            return _replace_field(term, "value", moments.y_mean_square) if mask.value else term
        magnitude = float(problem.replace_options(kernel=term).compute_scales().kernel)
        return _multiply_variance(term, mask, variance / magnitude) or term

    return match_term(kernel, mask)


def propose_starting_points(problem: Problem, mask: PyTree) -> list[dict[str, PyTree]]:
    """Kernels and noise variances on the data's scales; none if the given kernel is on them.

    `mask` is the kernel's pytree with True at each trainable leaf. Other leaves are not changed.
    """
    moments, given = _compute_moments(problem), problem.kernel

    def build_kernel(ratio: float | None) -> Kernel:
        if ratio is None:
            return _match_variances(problem, given, mask, moments)
        kernel = _match_lengthscales(given, mask, ratio * moments.column_deviations)
        return _match_variances(problem, kernel, mask, moments)

    is_far = lambda is_trainable, a, b: (
        is_trainable
        and np.any(np.maximum(np.abs(a), np.abs(b)) > _MAX_MISMATCH * np.abs(np.minimum(a, b)))
    )
    if not any(jax.tree.leaves(jax.tree.map(is_far, mask, given, build_kernel(1)))):
        return []
    noise_variance = max(_NOISE_RATIO * moments.y_variance, moments.min_noise_variance)
    noise = np.asarray(noise_variance, problem.rows["X"].dtype)
    ratios = (None, *_LENGTHSCALE_RATIOS) if _find_radial_parts(given, mask) else (None,)
    return [{"kernel": build_kernel(ratio), "noise_variance": noise} for ratio in ratios]
