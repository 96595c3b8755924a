"""A log-linear model of the noise variance, by forward selection."""

import numpy as np
from jaxtyping import Float

from .shapes import ShapeLibrary, center_values, compute_ranks

_MAX_PREDICTORS = 4

_SIGNIFICANCE_MARGIN = 6
"""A predictor's squared z-score must exceed −2·log(its prior weight) by this."""

_FITTED_WEIGHTS = (1.0, 0.4)
"""The prior weights of the fitted value's rank and of its square."""

_EPSILON = 1e-12

_OFFSET_FRACTION = 0.05
"""This fraction of the median squared residual is added to each, to bound its logarithm."""

_MIN_RELATIVE_VARIANCE = 0.05
"""Variances are raised to this fraction of their mean, so that no few rows dominate the fit."""


def estimate_precisions(
    library: ShapeLibrary, residuals: Float[np.ndarray, "n t"], fitted: Float[np.ndarray, "n t"]
) -> Float[np.ndarray, " n"]:
    """The relative precision of each row, as a function of the fitted value and of a few shapes."""
    squares = np.square(residuals / (residuals.std(0) + _EPSILON)).mean(1)
    offset = _OFFSET_FRACTION * np.median(squares) + _EPSILON
    logs = center_values(np.log(squares + offset))
    ranks = compute_ranks(fitted.T[:1])[0] - 0.5
    of_fitted = center_values(np.array([ranks, ranks**2]))
    of_fitted /= of_fitted.std(1, keepdims=True) + _EPSILON
    shape_weights = library.main_weights / (library.groups.max() + 1)
    log_weights = np.log(np.r_[_FITTED_WEIGHTS, shape_weights] + _EPSILON)
    design, remainder = np.zeros((0, len(logs))), logs
    for _ in range(_MAX_PREDICTORS):
        scores = np.r_[of_fitted @ remainder, library.values @ remainder.astype(np.float32)]
        statistics = scores**2 / (remainder @ remainder + _EPSILON) + 2 * log_weights
        if statistics[best := statistics.argmax()] < _SIGNIFICANCE_MARGIN:
            break
        index = best - len(of_fitted)
        design = np.vstack([design, of_fitted[best] if index < 0 else library.values[index]])
        remainder = logs - np.linalg.lstsq(center_values(design).T, logs)[0] @ center_values(design)
    variances = np.exp(logs - remainder)
    return 1 / np.maximum(variances, _MIN_RELATIVE_VARIANCE * variances.mean())
