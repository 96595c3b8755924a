"""The map from the columns of a table to the numbers that a kernel takes."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from .._checks import arrays, frames
from .._module import Module, is_traced
from .identifiers import IdentifierRule, has_identifier_label, is_identifier
from .reading import FLOAT, ColumnType, RawTable, describe_column, format_level, read_table
from .text import check_text

DAY = 86400.0
WEEK, YEAR = 7 * DAY, 365.2425 * DAY

_MIN_CYCLE_COUNT = 2
"""A datetime column gets the phase of each period that it spans this many times."""

_MIN_PHASE_SPREAD = 0.01
"""The circular variance below which a phase is constant, as that of the day is for dates."""

_MIN_LEVEL_ROWS, _MAX_LEVEL_COUNT = 2, 100
"""Levels in fewer rows, and those beyond this many of the most frequent, are pooled."""

MIN_MISSING_ROWS = 5
"""A number that is missing in fewer rows gets no indicator, which would only fit their noise."""


class ColumnEncoding(NamedTuple):
    """How one column of a table becomes encoded columns.

    Attributes:
        kind: A number, boolean or duration gives its value, a datetime its value and the sine and
            cosine of each phase, a category its indicators, and an identifier nothing.
        levels: The levels of a category that have an indicator.
        pooled_levels: Its other levels, for which all indicators are zero.
        periods: The periods of a datetime's phases, in seconds.
        time_zone: The time zone of a datetime, if it had one.
        has_missing_indicator: Whether a last encoded column is one where the value is missing.
    """

    kind: Literal["number", "boolean", "duration", "datetime", "category", "identifier"]
    levels: tuple[str, ...] = ()
    pooled_levels: tuple[str, ...] = ()
    periods: tuple[float, ...] = ()
    time_zone: str | None = None
    has_missing_indicator: bool = False

    @property
    def numeric_width(self) -> int:
        """The number of encoded columns that are not indicators. They come first."""
        return 0 if self.kind in ("category", "identifier") else 1 + 2 * len(self.periods)

    @property
    def width(self) -> int:
        return self.numeric_width + len(self.levels) + self.has_missing_indicator

    def encode[T: arrays.NumericArray](
        self, values: Float[T, "*rows"], levels: Sequence[str] = ()
    ) -> Float[T, "*rows width"]:
        """The encoded columns, with NaN where they are unknown. A category indexes `levels`."""
        xp: Any = jnp if is_traced(values) else np
        is_missing = xp.isnan(values)
        if self.kind == "category":
            indices = dict.fromkeys(self.pooled_levels, -1) | {
                level: index for index, level in enumerate(self.levels)
            }
            missing_index = -1 if self.has_missing_indicator else np.nan
            lookup = np.array([*(indices.get(level, np.nan) for level in levels), missing_index])
            matched = lookup[np.where(is_missing, -1, values).astype(int)]
            indicators = [matched == index for index in range(len(self.levels))]
            indicators += [is_missing] * self.has_missing_indicator
            parts = [np.where(np.isnan(matched), np.nan, indicator) for indicator in indicators]
        else:
            angles = [2 * np.pi * (values % period) / period for period in self.periods]
            parts = [values, *(wave(angle) for angle in angles for wave in (xp.sin, xp.cos))]
            parts += [is_missing] * self.has_missing_indicator
        return xp.stack(parts, -1) if parts else xp.zeros((*values.shape, 0))


NUMBER, _IDENTIFIER = ColumnEncoding("number"), ColumnEncoding("identifier")


def _infer_category(codes: Float[np.ndarray, " n"], levels: tuple[str, ...]) -> ColumnEncoding:
    is_missing = np.isnan(codes)
    counts = np.bincount(codes[~is_missing].astype(int), minlength=len(levels))
    has_indicator = np.zeros(len(levels), bool)
    has_indicator[np.argsort(-counts, stable=True)[:_MAX_LEVEL_COUNT]] = True
    has_indicator &= counts >= _MIN_LEVEL_ROWS
    if len(used := np.flatnonzero(counts)) <= 2 or not has_indicator.any():
        # One indicator distinguishes two levels.
        has_indicator = np.isin(np.arange(len(levels)), used[-1:])
    select_levels = lambda mask: tuple(levels[index] for index in np.flatnonzero(mask))
    return ColumnEncoding(
        "category",
        select_levels(has_indicator),
        select_levels(~has_indicator & (counts > 0)),
        has_missing_indicator=bool(is_missing.sum() >= _MIN_LEVEL_ROWS or not len(used)),
    )


def _select_periods(seconds: Float[np.ndarray, " n"]) -> tuple[float, ...]:
    return tuple(
        period
        for period in (YEAR, WEEK, DAY)
        if len(seconds)
        and np.ptp(seconds) >= _MIN_CYCLE_COUNT * period
        and 1 - abs(np.exp(seconds * complex(0, 2 * np.pi / period)).mean()) > _MIN_PHASE_SPREAD
    )


def _infer_encoding(
    values: Float[np.ndarray, " n"], column_type: ColumnType, marks_missing: bool
) -> ColumnEncoding:
    if column_type.has_levels:
        return _infer_category(values, column_type.levels)
    present, kind = values[~np.isnan(values)], column_type.kind
    return ColumnEncoding(
        kind if kind in ("boolean", "duration", "datetime") else "number",  # type: ignore[arg-type]
        periods=_select_periods(present) if kind == "datetime" else (),
        time_zone=column_type.time_zone,
        has_missing_indicator=marks_missing and 0 < len(present) <= len(values) - MIN_MISSING_ROWS,
    )


def _match_type(
    description: str, values: Any, column_type: ColumnType, encoding: ColumnEncoding
) -> tuple[Any, tuple[str, ...]]:
    """The arguments of `encoding.encode` for a new column. Raises if its type is another."""
    kind, levels = column_type.kind, column_type.levels
    if encoding.kind == "category" and is_traced(values):
        raise TypeError(f"{description} is categorical, so call the model outside jit and grad.")
    if is_traced(values) or np.isnan(values).all():
        return values, levels
    if encoding.kind == "category":
        if column_type.has_levels:
            return values, levels
        # Integer codes lose their categorical type in a file or an array.
        distinct, codes = np.unique(values, return_inverse=True)
        levels = tuple(map(format_level, distinct.astype(bool) if kind == "boolean" else distinct))
        known = encoding.levels + encoding.pooled_levels
        if not set(levels).isdisjoint(known) or all(level.lstrip("-").isdigit() for level in known):
            return np.where(np.isnan(values), np.nan, codes.reshape(values.shape)), levels
    elif column_type.has_levels:
        check_text(description, np.ravel(values), levels)
    elif kind == encoding.kind or {kind, encoding.kind}.isdisjoint({"datetime", "duration"}):
        return values, levels
    example = f", such as {levels[0]!r}" if column_type.has_levels else ""
    raise ValueError(
        f"{description} holds {kind} values{example}, but was a {encoding.kind} column in "
        "training. Convert it to the type that it had."
    )


def _check_no_infinity(name: str, values: np.ndarray, labels: Sequence[object]) -> None:
    if (is_infinite := np.isinf(values).reshape(-1, values.shape[-1])).any():
        row, column = np.argwhere(is_infinite)[0].tolist()
        raise ValueError(
            f"{describe_column(name, labels[column])} holds infinity, first in row {row}. Replace "
            "it by a finite number, or by NaN if the value is missing."
        )


class TableEncoder(Module):
    """Encodes the columns of a table, and imputes missing values and unseen categories.

    Attributes:
        fill_values: The training mean of each encoded column, which replaces an unknown value.
        encodings: One for each column of the table.
    """

    fill_values: Float[np.ndarray, " width"]
    encodings: tuple[ColumnEncoding, ...] = eqx.field(static=True)

    @property
    def is_identity(self) -> bool:
        return self.encodings.count(NUMBER) == len(self.encodings)

    @property
    def sources(self) -> Int[np.ndarray, " width"]:
        """For each encoded column, the index of the table's column."""
        widths = np.array([encoding.width for encoding in self.encodings], int)
        return np.arange(len(widths)).repeat(widths)

    @property
    def is_indicator(self) -> Bool[np.ndarray, " width"]:
        if self.is_identity:
            return np.zeros(len(self.encodings), bool)
        flags = [index >= e.numeric_width for e in self.encodings for index in range(e.width)]
        return np.array(flags, bool)

    def take(self, indices: Sequence[int]) -> Self:
        """The encoder of the table's columns `indices`, which ascend."""
        if len(indices) == len(self.encodings):
            return self
        encodings = tuple(self.encodings[index] for index in indices)
        return type(self)(self.fill_values[np.isin(self.sources, indices)], encodings)

    def impute(self, encoded: Float[arrays.NumericArray, "*rows width"]) -> arrays.NumericArray:
        xp: Any = jnp if is_traced(encoded) or is_traced(self.fill_values) else np
        return xp.where(
            xp.isnan(encoded), xp.broadcast_to(self.fill_values, encoded.shape), encoded
        )

    def __call__(
        self, name: str, table: frames.TableLike, labels: Sequence[object]
    ) -> Float[arrays.NumericArray, "*rows width"]:
        """Encode the argument `name`, whose columns are in order and are called `labels`."""
        time_zones = None if self.is_identity else [e.time_zone for e in self.encodings]
        values, types = read_table(name, table, labels, time_zones)
        is_plain = self.is_identity and types.count(FLOAT) == len(types)
        if not is_traced(values):
            values = np.asarray(values, np.float64)
            if is_plain and np.isfinite(values).all():
                return values
            _check_no_infinity(name, values, labels)
        if is_plain:
            return self.impute(values)
        blocks = [
            e.encode(*_match_type(describe_column(name, label), values[..., a], types[a], e))
            for a, (e, label) in enumerate(zip(self.encodings, labels, strict=True))
            if e.width
        ]
        return self.impute((jnp if is_traced(values) else np).concatenate(blocks, -1))


class EncoderOptions(NamedTuple):
    """What the caller of `fit_encoder` decides.

    Attributes:
        marks_missing: Whether a number with missing values gets an indicator. Without one, a table
            of numbers keeps its width, as a kernel with a parameter for each column requires.
        identifier_rule: Which columns are identifiers.
        variables: The indices of columns that are never identifiers.
        identifiers: The indices of columns that always are.
    """

    marks_missing: bool = True
    identifier_rule: IdentifierRule = "labels"
    variables: Collection[int] = ()
    identifiers: Collection[int] = ()


def fit_encoder(
    table: RawTable,
    labels: Sequence[object] | None,
    weights: Float[np.ndarray, " n"],
    options: EncoderOptions,
) -> tuple[TableEncoder, Float[np.ndarray, "n width"]]:
    """The encoder of X, learnt from the rows of nonzero weight, and the encoded rows."""
    values, is_used = np.ascontiguousarray(table.values, np.float64), weights > 0
    names, is_complete = labels or range(values.shape[1]), np.isfinite(values).all(0)
    is_plain = table.types.count(FLOAT) == len(names) and is_complete.all()
    if is_plain and labels is None and not options.identifiers:
        return TableEncoder(weights @ values / weights.sum(), (NUMBER,) * len(names)), values
    values = np.where(np.isinf(values) & ~is_used[:, None], np.nan, values)
    _check_no_infinity("X", values, names)
    used, encodings = table._replace(values=np.asfortranarray(values[is_used])), []
    for index, (name, column_type) in enumerate(zip(names, table.types, strict=True)):
        is_excluded = index in options.identifiers
        if column_type.kind == "text" and not (is_excluded or has_identifier_label(name)):
            codes = np.where(is_used, values[:, index], np.nan)
            check_text(describe_column("X", name), codes, column_type.levels)
        if is_excluded or (
            index not in options.variables
            and is_identifier(used, index, name if labels else None, options.identifier_rule)
        ):
            encodings.append(_IDENTIFIER)
        elif column_type == FLOAT and is_complete[index]:
            encodings.append(NUMBER)
        else:
            column = np.asarray(used.values[:, index])
            encodings.append(_infer_encoding(column, column_type, options.marks_missing))
    if not any(encoding.width for encoding in encodings):
        raise ValueError(
            f"X has no variables: its columns {list(names[:10])} are identifiers. Check the "
            "delimiter with which the file was read."
        )
    if encodings.count(NUMBER) < len(encodings):
        blocks = [
            encoding.encode(values[:, index], table.types[index].levels)
            for index, encoding in enumerate(encodings)
            if encoding.width
        ]
        values = np.concatenate(blocks, 1)
    totals = np.maximum(weights @ ~np.isnan(values), np.finfo(float).tiny)
    # Relative to one value, so that a constant column is imputed exactly and stays constant.
    origin = np.nan_to_num(np.fmax.reduce(values[is_used]))
    encoder = TableEncoder(
        origin + weights @ np.nan_to_num(values - origin) / totals, tuple(encodings)
    )
    return encoder, np.asarray(encoder.impute(values))
