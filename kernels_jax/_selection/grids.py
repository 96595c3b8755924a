"""The values over which a variable is varied to measure and to plot its effect."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from .._tables.encoder import DAY, MIN_MISSING_ROWS, WEEK, YEAR, ColumnEncoding, TableEncoder

_GRID_SIZE = 41

_TAIL_FRACTION = 0.01
"""The grid of a number leaves out this fraction of the rows at each end."""

_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_FIRST_MONDAY = 4 * DAY
_HOURS_PER_DAY = 24


class Grid(NamedTuple):
    """Values of a variable, or of one cycle of a datetime.

    Attributes:
        values: As the user knows them: numbers, datetimes or the labels of levels.
        columns: The indices of the encoded columns that vary.
        codes: The entries of those columns for each value.
        frequencies: The fraction of rows at each value; None for a continuous number.
        suffix: What to append to the variable's name.
    """

    values: Shaped[np.ndarray, " g"]
    columns: Int[np.ndarray, " c"]
    codes: Float[np.ndarray, "g c"]
    frequencies: Float[np.ndarray, " g"] | None = None
    suffix: str = ""

    @property
    def has_levels(self) -> bool:
        return self.values.dtype.kind == "U"

    def substitute(self, X: Float[np.ndarray, "n width"], index: int) -> np.ndarray:
        """X with the variable at `values[index]` in every row."""
        X = X.copy()
        X[:, self.columns] = self.codes[index]
        return X


def _build_level_grid(
    labels: list[str], columns: np.ndarray, codes: np.ndarray, X: np.ndarray, weights: np.ndarray
) -> Grid:
    totals = np.array([weights @ (X[:, columns] == code).all(1) for code in codes])
    is_present = totals > 0
    frequencies = totals[is_present] / totals.sum()
    return Grid(np.array(labels)[is_present], columns, codes[is_present], frequencies)


def _list_categories(encoding: ColumnEncoding) -> tuple[list[str], np.ndarray]:
    pooled = encoding.pooled_levels
    levels = (*pooled[:1], *encoding.levels)
    indices = [*range(len(levels)), *[np.nan] * encoding.has_missing_indicator]
    labels = ["(other)", *encoding.levels] if len(pooled) > 1 else list(levels)
    labels += ["(missing)"] * encoding.has_missing_indicator
    return labels, encoding.encode(np.array(indices, float), levels)


def _build_datetime_grids(
    encoding: ColumnEncoding, columns: np.ndarray, seconds: Float[np.ndarray, " n"]
) -> list[Grid]:
    """The trend with the season, and then the day of the week and the hour if they are encoded."""

    def build_grid(values: np.ndarray, times: np.ndarray, mask: np.ndarray, suffix: str) -> Grid:
        uniform = np.full(len(times), 1 / len(times))
        return Grid(values, columns[mask], encoding.encode(times)[:, mask], uniform, suffix)

    # The trend and the missing indicator vary together with the season.
    periods = np.r_[YEAR, np.repeat(encoding.periods, 2), [YEAR] * encoding.has_missing_indicator]
    times = np.linspace(
        seconds.min(), seconds.max(), _GRID_SIZE * (1 + 2 * (YEAR in encoding.periods))
    )
    grids = [build_grid((1e6 * times).astype("datetime64[us]"), times, periods == YEAR, "")]
    if WEEK in encoding.periods:
        times = _FIRST_MONDAY + np.median(seconds % DAY) + DAY * np.arange(len(_WEEKDAYS))
        grids.append(build_grid(np.array(_WEEKDAYS), times, periods == WEEK, " (day of week)"))
    if DAY in encoding.periods:
        hours = np.arange(_HOURS_PER_DAY, dtype=float)
        grids.append(build_grid(hours, hours * DAY / len(hours), periods == DAY, " (hour)"))
    return grids


def get_observed_values(
    encoder: TableEncoder, variable: int, X: Float[np.ndarray, "n width"]
) -> Float[np.ndarray, " n"]:
    """The column of a variable that is not a category, with NaN where it was imputed."""
    columns = np.flatnonzero(encoder.sources == variable)
    values = X[:, columns[0]]
    if encoder.encodings[variable].has_missing_indicator:
        is_imputed = X[:, columns[-1]] == 1
    else:
        is_imputed = values == encoder.fill_values[columns[0]]
        is_imputed &= is_imputed.sum() < MIN_MISSING_ROWS
    return values if is_imputed.all() else np.where(is_imputed, np.nan, values)


def build_grids(
    encoder: TableEncoder,
    variable: int,
    X: Float[np.ndarray, "n width"],
    weights: Float[np.ndarray, " n"],
) -> list[Grid]:
    """The grids of one of the encoder's variables, given encoded rows. A datetime has several."""
    encoding, columns = encoder.encodings[variable], np.flatnonzero(encoder.sources == variable)
    if encoding.kind == "category":
        labels, codes = _list_categories(encoding)
        return [_build_level_grid(labels, columns, codes, X, weights)]
    values = get_observed_values(encoder, variable, X)
    values = values[~np.isnan(values)]
    if encoding.kind == "datetime":
        return _build_datetime_grids(encoding, columns, values)
    if len(distinct := np.unique(values)) <= 2:
        labels = [str(bool(v)) if encoding.kind == "boolean" else f"{v:g}" for v in distinct]
        labels += ["(missing)"] * encoding.has_missing_indicator
        codes = encoding.encode(np.r_[distinct, [np.nan] * encoding.has_missing_indicator])
        codes = np.where(np.isnan(codes), encoder.fill_values[columns], codes)
        return [_build_level_grid(labels, columns, codes, X, weights)]
    low, high = np.quantile(values, [_TAIL_FRACTION, 1 - _TAIL_FRACTION])
    low, high = (low, high) if low < high else (distinct[0], distinct[-1])
    points = np.linspace(low, high, _GRID_SIZE)
    suffix = " (seconds)" * (encoding.kind == "duration")
    return [Grid(points, columns, encoding.encode(points), None, suffix)]
