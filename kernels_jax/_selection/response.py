"""From y to targets with Gaussian noise of known relative variance, for each family.

Every family is a Gaussian regression on an increasing transformation of y or on latent variables,
so one collapsed sampler serves all.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import log_ndtr, ndtri, ndtri_exp

from .regression import Regression
from .shapes import ShapeLibrary, compute_ranks
from .table import Table
from .variance import estimate_precisions

type Targets = Float[np.ndarray, "n t"]

_MAX_DISTINCT_CORRELATION = 0.98
"""y is searched besides its normal scores if their correlation is below this."""

_MAX_TIED_FRACTION = 0.2
"""A Gaussian y is ordinal if more of its rows have one value, as when it is censored."""

_CUTPOINT_SAMPLE_SIZE = 20_000
"""The draws from the latent variable's marginal distribution that place the cutpoints."""

_MAX_SCORE_KURTOSIS, _INITIAL_DRAW_COUNT = 4, 30
"""Above this kurtosis, as with a class of under 15%, the search uses latent variables after this
many draws."""

_KNOT_SPACING = 0.4
"""The Gaussianising transformation is linear between knots this far apart in its values."""

_CLIPPING_QUANTILE, _CLIPPING_FACTOR = 0.8, 2.0
"""Studentised residuals are clipped at this factor times this absolute quantile: 2.6 deviations of
Gaussian noise."""

_MIN_LEVERAGE_COMPLEMENT = 0.02

_MAX_OUTPUTS, _MIN_ROWS_PER_OUTPUT, _MIN_COMPONENT_VARIANCE = 10, 10, 1e-4
"""Several outputs are reduced to principal components, within these limits. The last is relative
to the variance of the first component."""


def compute_normal_scores(Y: Targets) -> Targets:
    return ndtri(compute_ranks(Y.T).T)


def _standardise(Y: Targets) -> Targets:
    return (Y - Y.mean(0)) / Y.std(0)


class Transformation(NamedTuple):
    """Standardised targets, and the log Jacobian that makes their likelihood one of y."""

    targets: Targets
    log_jacobian: float = 0.0


def gaussianise(y: Float[np.ndarray, " n"]) -> Transformation:
    """A piecewise linear approximation to the normal scores of the standardised `y`."""
    values, first = np.unique(y, return_index=True)
    scores = compute_normal_scores(y[:, None])[first, 0]
    knots = np.unique(np.floor(scores / _KNOT_SPACING), return_index=True)[1]
    knots = np.union1d(knots, len(values) - 1)
    values, scores = values[knots], scores[knots]
    targets = np.interp(y, values, scores)
    slopes = np.diff(scores) / np.diff(values) / targets.std()
    log_jacobian = np.log(slopes[np.searchsorted(values[1:-1], y)]).sum()
    # Akaike's correction, since each knot was fitted to y.
    return Transformation(_standardise(targets[:, None]), log_jacobian - len(knots))


def _scale_weights(
    weights: Float[np.ndarray, " n"], squares: Float[np.ndarray, " n"] | float = 1.0
) -> Float[np.ndarray, " n"]:
    """Weights that sum to the effective sample size, given the squared residuals.

    At this scale a score's variance under the model equals its sandwich estimate. The size is n
    if the weights are precisions, and Kish's if the noise has one variance.
    """
    scale = np.sum(weights * squares) / np.sum(weights**2 * squares)
    return weights * min(scale, 1 / weights.mean())


def _draw_truncated_normal(rng: np.random.Generator, lower: Targets, upper: Targets) -> Targets:
    """By inversion, in the lower tail and on the log scale, where it is accurate."""
    signs = np.where(lower > -upper, -1, 1)
    log_low, log_high = log_ndtr(np.sort([signs * lower, signs * upper], 0))
    uniform = rng.random(lower.shape)
    relative_mass = np.expm1(log_low - log_high)
    log_fractions = np.log1p(uniform * relative_mass)
    return signs * ndtri_exp(log_high + log_fractions)


class Response:
    """Targets and weights that stay fixed. Subclasses adapt them to a fit, or sample them."""

    is_latent = False

    def __init__(self, targets: Targets, weights: Float[np.ndarray, " n"]) -> None:
        self.targets, self.weights = targets, _scale_weights(weights)
        self.initial_transformations = [Transformation(_standardise(targets))]

    def adapt(self, rng: np.random.Generator, regression: Regression) -> None:
        """Estimate the nuisance parameters from `regression`, a fit of the current targets."""

    def sample_targets(self, rng: np.random.Generator, means: Targets, deviation: float) -> None:
        """Draw the latent variables, given their means and standard deviation."""


def _compute_whitening(residuals: Targets) -> Float[np.ndarray, "t components"]:
    variances, directions = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    variances = np.maximum(variances, _MIN_COMPONENT_VARIANCE * variances[-1])
    return directions / np.sqrt(variances)


def _decorrelate_outputs(outputs: list[Transformation]) -> Transformation:
    """The leading principal components of the outputs, with unit variance."""
    Y = np.hstack([output.targets for output in outputs])
    variances, directions = (a[..., ::-1] for a in np.linalg.eigh(Y.T @ Y / len(Y)))
    count = np.sum(variances > _MIN_COMPONENT_VARIANCE * variances[0])
    count = min(count, _MAX_OUTPUTS, max(1, len(Y) // _MIN_ROWS_PER_OUTPUT))
    log_jacobian = sum(output.log_jacobian for output in outputs)
    log_jacobian -= len(Y) / 2 * np.log(variances[:count]).sum()
    return Transformation(Y @ directions[:, :count] / np.sqrt(variances[:count]), log_jacobian)


class ContinuousResponse(Response):
    """y or its normal scores, with outliers clipped, rows weighted and outputs decorrelated."""

    def __init__(self, Y: Targets, weights: Float[np.ndarray, " n"], library: ShapeLibrary) -> None:
        self._row_weights, self._library = weights, library
        Y = _standardise(Y)
        outputs = [gaussianise(y) for y in Y.T]
        transformed, raw = map(_decorrelate_outputs, (outputs, [Transformation(Y)]))
        # Likelihoods are comparable only if no component was dropped.
        is_comparable = transformed.targets.shape == raw.targets.shape == Y.shape
        self._transformations = [transformed, raw] if is_comparable else [transformed]
        super().__init__(transformed.targets, weights)
        correlations = np.mean(np.hstack([output.targets for output in outputs]) * Y, 0)
        if correlations.min() < _MAX_DISTINCT_CORRELATION:
            self.initial_transformations = self._transformations

    def adapt(self, rng: np.random.Generator, regression: Regression) -> None:
        features = regression.statistics.features[regression.active]
        whitened, root_weights = (
            regression.inverse_factor @ features,
            np.sqrt(self.weights)[:, None],
        )
        complements = 1 - regression.compute_leverages()[:, None]
        complements = np.maximum(complements, _MIN_LEVERAGE_COMPLEMENT)

        def compute_residuals(Y: Targets) -> Targets:
            """Leave-one-out residuals."""
            Y = root_weights * (Y - np.average(Y, 0, self.weights))
            return (Y - whitened.T @ (whitened @ Y)) / (complements * root_weights)

        def compute_loss(transformation: Transformation) -> float:
            errors = compute_residuals(transformation.targets)
            errors *= np.sqrt(complements * self._row_weights[:, None])
            log_determinant = np.linalg.slogdet(errors.T @ errors)[1]
            return len(errors) / 2 * log_determinant - transformation.log_jacobian

        Y = min(self._transformations, key=compute_loss).targets
        residuals = compute_residuals(Y)
        studentised = residuals * np.sqrt(complements)
        precisions = estimate_precisions(self._library, studentised, Y - residuals)
        scores = studentised * np.sqrt(precisions)[:, None]
        limits = _CLIPPING_FACTOR * np.quantile(np.abs(scores), _CLIPPING_QUANTILE, axis=0)
        magnitudes = np.abs(scores).clip(np.finfo(float).eps)
        fractions = np.minimum(1, limits / magnitudes)
        whitening = _compute_whitening(fractions * scores)
        self.targets = (Y - (1 - fractions) * residuals) @ whitening
        squares = np.square((fractions * studentised) @ whitening).sum(1)
        self.weights = _scale_weights(self._row_weights * precisions, squares)


class LatentResponse(Response):
    """Targets that are sampled. They start at a score for each value of y."""

    is_latent = True

    def __init__(self, scores: Targets, weights: Float[np.ndarray, " n"]) -> None:
        super().__init__(scores, weights)
        # With a rare class the search would fit single rows, and the chain would not leave that
        # mode. Latent variables that are drawn under the null model have Gaussian tails.
        if np.mean(_standardise(scores) ** 4, 0).max() > _MAX_SCORE_KURTOSIS:
            rng = np.random.default_rng(0)
            for _ in range(_INITIAL_DRAW_COUNT):
                self.sample_targets(rng, 0 * scores + self.targets.mean(0), 1)
            self.initial_transformations = [Transformation(_standardise(self.targets))]


class OrdinalResponse(LatentResponse):
    """The ordered probit model of one output: y is the interval that a latent variable falls in."""

    def __init__(self, Y: Targets, weights: Float[np.ndarray, " n"]) -> None:
        _, self._levels, counts = np.unique(Y[:, 0], return_inverse=True, return_counts=True)
        self._fractions: Float[np.ndarray, " _"] = counts.cumsum()[:-1] / len(Y)
        self._set_cutpoints(ndtri(self._fractions))
        super().__init__(compute_normal_scores(Y), weights)

    def _set_cutpoints(self, cutpoints: Float[np.ndarray, " _"]) -> None:
        edges = np.r_[-np.inf, cutpoints, np.inf][:, None]
        self._lower, self._upper = edges[self._levels], edges[self._levels + 1]

    def adapt(self, rng: np.random.Generator, regression: Regression) -> None:
        """Match the cutpoints to the frequencies of the levels. One cutpoint is arbitrary."""
        if len(self._fractions) > 1:
            means = regression.predict(regression.coef)
            deviation = np.sqrt(regression.residual_squares / regression.statistics.row_count)
            noise = rng.standard_normal((len(means), 1 + _CUTPOINT_SAMPLE_SIZE // len(means)))
            self._set_cutpoints(np.quantile(means + deviation * noise, self._fractions))
            self.sample_targets(rng, means, deviation)

    def sample_targets(self, rng: np.random.Generator, means: Targets, deviation: float) -> None:
        bounds = (self._lower - means) / deviation, (self._upper - means) / deviation
        self.targets = means + deviation * _draw_truncated_normal(rng, *bounds)


class MultinomialResponse(LatentResponse):
    """The multinomial probit model: y is the class with the largest latent utility.

    The targets are orthonormal contrasts of the utilities, whose sum carries no information.
    """

    def __init__(self, Y: Targets, weights: Float[np.ndarray, " n"]) -> None:
        labels = np.unique(Y, axis=0, return_inverse=True)[1].ravel()
        self._is_observed = labels[:, None] == np.arange(labels.max() + 1)
        class_count = self._is_observed.shape[1]
        self._contrasts = np.linalg.svd(np.ones((1, class_count)))[2][1:].T
        super().__init__(self._is_observed @ self._contrasts, weights)

    def sample_targets(self, rng: np.random.Generator, means: Targets, deviation: float) -> None:
        means, is_observed = means @ self._contrasts.T / deviation, self._is_observed
        utilities = self.targets @ self._contrasts.T / deviation
        utilities += rng.standard_normal((len(means), 1)) / np.sqrt(means.shape[1])
        lower = np.where(is_observed, -np.inf, utilities).max(1) - means[is_observed]
        largest = means[is_observed] + _draw_truncated_normal(rng, lower, lower + np.inf)
        upper = largest[:, None] - means
        utilities = means + _draw_truncated_normal(rng, upper - np.inf, upper)
        utilities[is_observed] = largest
        self.targets = deviation * utilities @ self._contrasts


def _get_varying_outputs(table: Table) -> Targets:
    return table.Y[:, np.ptp(table.Y, axis=0) > 0].astype(float)


def create_continuous_response(table: Table, library: ShapeLibrary) -> Response:
    return ContinuousResponse(_get_varying_outputs(table), table.weights.astype(float), library)


def create_response(table: Table, library: ShapeLibrary) -> Response:
    Y, weights = _get_varying_outputs(table), table.weights.astype(float)
    if table.family == "multinomial":
        return MultinomialResponse(Y, weights)
    is_tied = np.unique(Y[:, 0], return_counts=True)[1].max() > max(_MAX_TIED_FRACTION * len(Y), 1)
    if Y.shape[1] == 1 and (table.family != "gaussian" or is_tied):
        return OrdinalResponse(Y, weights)
    return create_continuous_response(table, library)
