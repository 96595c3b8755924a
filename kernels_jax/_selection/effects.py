"""How much, and in what shape, a selection's model depends on each variable."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from .._tables.encoder import TableEncoder
from .._tuning.scaling import Scaler
from . import families
from .covariances import Matrix, compute_gram
from .grids import Grid, build_grids, get_observed_values
from .laplace import NewtonSystem, Rows
from .model import SelectionModel

_DERIVATIVE_STEP = 1e-5
"""In standard units. Predictions are in float64, so a forward difference has five digits."""

_MAX_SCORE_ENTRIES, _MIN_SCORE_ROWS = 2**21, 100
"""A score averages over as many rows as give a kernel matrix of this size for each variable."""

_CURVE_ROWS, _BAND_ROWS, _SURFACE_ROWS = 500, 100, 25
"""The rows over which the partial dependence on one variable, the width of its band, and the
partial dependence on two are averaged."""

_MEAN_RANGES = {"gaussian": (-np.inf, np.inf), "poisson": (0, np.inf)}
"""The means of the other families are probabilities."""

_DRAW_COUNT = 200
"""The posterior draws behind a band. Its width then has a standard error of 5%."""


def compute_scores(
    predict: Callable[[Matrix], Matrix],
    encoder: TableEncoder,
    inputs: Scaler,
    rows: Rows,
    variables: list[int],
) -> Float[np.ndarray, " variables"]:
    """The root mean square sensitivity of `predict` to each variable, with x and y standardised.

    For a number it is the derivative. Otherwise it is the standard deviation over the variable's
    values, which for a binary one is the difference quotient. `rows` are encoded but not scaled.
    """
    if not variables:
        return np.zeros(0)
    spread = Scaler.from_moments(rows.Y, rows.weights).scale

    def compute_variance(grid: Grid, frequencies: np.ndarray) -> float:
        X, _, weights = rows.sample(max(_MIN_SCORE_ROWS, 2 * row_count // len(frequencies)))
        values = [
            predict(np.asarray(inputs(grid.substitute(X, g)))) for g in range(len(grid.codes))
        ]
        deviations = (values - np.average(values, 0, frequencies)) / spread
        return np.average(frequencies @ np.square(deviations).mean(2), weights=weights)

    def compute_squared_derivative(column: int) -> float:
        shifted = predict(U + _DERIVATIVE_STEP * (np.arange(U.shape[1]) == column))
        slopes = (shifted - center) / (_DERIVATIVE_STEP * spread)
        return np.average(np.square(slopes).mean(1), weights=sample.weights)

    row_count = max(_MIN_SCORE_ROWS, min(len(rows.X), _MAX_SCORE_ENTRIES // len(rows.X)))
    sample, squares = rows.sample(row_count), np.zeros(len(variables))
    center = predict(U := np.asarray(inputs(sample.X)))
    for index, variable in enumerate(variables):
        for grid in build_grids(encoder, variable, rows.X, rows.weights):
            if grid.frequencies is not None:
                squares[index] += compute_variance(grid, grid.frequencies)
                continue
            squares[index] += compute_squared_derivative(grid.columns[0])
            if encoder.encodings[variable].has_missing_indicator:
                fraction, levels = encoder.fill_values[grid.columns[-1]], np.arange(2.0)
                indicator = Grid(levels, grid.columns[-1:], levels[:, None])
                squares[index] += compute_variance(indicator, np.array([1 - fraction, fraction]))
    return np.sqrt(squares)


class Contrast(NamedTuple):
    """The change in the mean prediction between two values of a variable, and their description."""

    effect: float
    description: str


def format_number(value: float, sign: str = "") -> str:
    """Three significant digits, and no exponent for a large number."""
    return format(value, sign + (".0f" if round(abs(value)) in range(1000, 10**15) else ".3g"))


def format_value(value: object) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "D"))
    return format_number(value) if isinstance(value, float) else str(value)


class PartialDependence:
    """The mean prediction over the training rows, with some variables set to given values.

    Args:
        model: The model.
        rows: A sample of its training rows, encoded but not scaled.
        dispersion: As in `Refit`.
    """

    def __init__(self, model: SelectionModel, rows: Rows, dispersion: float) -> None:
        self.model, self.rows, self.dispersion = model, rows, dispersion

    @property
    def output_names(self) -> list[str]:
        """A name for each output; empty text if there is one."""
        if self.model.family == "multinomial":
            return list(map(str, self.model.class_labels or ()))
        count = self.rows.Y.shape[1]
        return [f"output {index}" for index in range(count)] if count > 1 else [""]

    def build_grids(self, column: int) -> list[Grid]:
        """The grids of the table's column with this index."""
        variable = self.model.columns.index(column)
        return build_grids(self.model.encoder, variable, self.rows.X, self.rows.weights)

    def get_observed_values(self, column: int) -> Float[np.ndarray, " _"]:
        variable = self.model.columns.index(column)
        values = get_observed_values(self.model.encoder, variable, self.rows.X)
        return values[~np.isnan(values)]

    def _convert_units(self, mean: np.ndarray) -> np.ndarray:
        """Classes stay probabilities."""
        is_gaussian = self.model.family == "gaussian"
        return np.asarray(self.model.outputs.invert(mean)) if is_gaussian else mean

    def _evaluate_latent(self, X: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows t"]:
        latent = self.model.evaluate_fit(self.model.inputs(X))
        return np.reshape(latent, (*X.shape[:-1], -1))

    def _average(self, latent: Float[np.ndarray, "*grid n t"], weights: np.ndarray) -> np.ndarray:
        mean = families.compute_mean(self.model.family, latent)
        return self._convert_units(np.average(mean, -2, weights))

    def compute_curve(self, grid: Grid) -> Float[np.ndarray, "g t"]:
        # One call for each value, so that all grids share one compilation.
        X, _, weights = self.rows.sample(_CURVE_ROWS)
        latent = [self._evaluate_latent(grid.substitute(X, g)) for g in range(len(grid.codes))]
        return self._average(np.array(latent), weights)

    def compute_surface(
        self, first: Grid, second: Grid, fixed: Iterable[tuple[Grid, int]] = ()
    ) -> Float[np.ndarray, "g h t"]:
        """`fixed` holds other variables, each at the value of its grid with the given index."""
        X, _, weights = self.rows.sample(_SURFACE_ROWS)
        for grid, index in fixed:
            X = grid.substitute(X, index)
        stack = np.array([second.substitute(X, h) for h in range(len(second.codes))])
        flat = stack.reshape(-1, X.shape[1])
        latent = [
            self._evaluate_latent(first.substitute(flat, g).reshape(stack.shape))
            for g in range(len(first.codes))
        ]
        return self._average(np.array(latent), weights)

    @functools.cached_property
    def _draws(self) -> tuple[Matrix, Float[np.ndarray, "n t draws"]]:
        """Points, and their coefficients in posterior draws of the latent function."""
        model, U = self.model, np.asarray(self.model.inputs(self.rows.X))
        K, precisions = compute_gram(model.fit.kernel, U, U), self.rows.weights / self.dispersion
        system = NewtonSystem(model.family, K, precisions, self._evaluate_latent(self.rows.X))
        coef, _, _ = system.take_step(self.rows.Y)
        return U, coef[:, :, None] + system.draw_deviations(_DRAW_COUNT)

    def compute_band(
        self, grid: Grid, curve: Float[np.ndarray, "g t"], coverage: float
    ) -> tuple[Float[np.ndarray, "g t"], ...]:
        """Pointwise credible bounds on the grid's `curve`, given the selection and the kernel."""
        (points, coef), (X, _, weights) = self._draws, self.rows.sample(_BAND_ROWS)
        model, deviations = self.model, []
        for index in range(len(grid.codes)):
            U = np.asarray(model.inputs(grid.substitute(X, index)))
            latent = np.tensordot(compute_gram(model.fit.kernel, U, points), coef, 1)
            means = self._average(latent.transpose(2, 0, 1), weights)
            deviations.append(means.std(0))
        half_width = ndtri((1 + coverage) / 2) * np.array(deviations)
        limits = _MEAN_RANGES.get(model.family, (0, 1))
        return np.clip(curve - half_width, *limits), np.clip(curve + half_width, *limits)

    def _contrast_values(self, grid: Grid) -> Contrast:
        """From the first of two values to the second, and else from the lowest to the highest."""
        curve = self.compute_curve(grid)
        output = np.ptp(curve, axis=0).argmax()
        means = curve[:, output]
        low, high = (0, 1) if len(means) == 2 else (means.argmin(), means.argmax())
        text = " → ".join(format_value(grid.values[index]) for index in (low, high)) + grid.suffix
        name = self.output_names[output]
        return Contrast(float(means[high] - means[low]), f"{text}, for {name}" if name else text)

    def compute_contrast(self, column: int) -> Contrast:
        """For a number between its quartiles. Of several outputs or cycles, the largest."""
        grids = self.build_grids(column)
        if grids[0].frequencies is None:
            quartiles = np.quantile(self.get_observed_values(column), [0.25, 0.75])
            values = quartiles if np.ptp(quartiles) else grids[0].values[[0, -1]]
            codes = self.model.encoder.encodings[self.model.columns.index(column)].encode(values)
            grids = [grids[0]._replace(values=values, codes=codes)]
        return max(map(self._contrast_values, grids), key=lambda contrast: abs(contrast.effect))
