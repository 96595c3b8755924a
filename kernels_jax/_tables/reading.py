"""Reading a data frame or an array into float64 values and the type of each column."""

import datetime
import numbers
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Bool, Float, Shaped

from .._checks import arrays, frames

type SourceKind = Literal["float", "integer", "boolean", "duration", "datetime", "text", "category"]

_EPOCH = datetime.datetime(1970, 1, 1)
_SECOND = np.timedelta64(1, "s")


class ColumnType(NamedTuple):
    """How to interpret the values of a column.

    Attributes:
        kind: A duration is in seconds, and a datetime in seconds of local time since 1970. Text
            and declared categories are indices into `levels`.
        levels: The distinct values as text.
        time_zone: The time zone of a datetime, if it has one.
    """

    kind: SourceKind
    levels: tuple[str, ...] = ()
    time_zone: str | None = None

    @property
    def has_levels(self) -> bool:
        return self.kind in ("text", "category")


FLOAT = ColumnType("float")

type Column = tuple[Float[np.ndarray, " n"], ColumnType]


class RawTable(NamedTuple):
    """The columns of a table as numbers. A missing value is NaN."""

    values: Float[arrays.NumericArray, "*rows d"]
    types: tuple[ColumnType, ...]


def find_missing(values: Any) -> Bool[np.ndarray, " n"]:
    """None, NaN, NaT, pandas.NA and masked entries."""
    if hasattr(values, "isna"):
        return np.asarray(values.isna())
    objects = np.asarray(values, object)
    if pandas := nw.dependencies.get_pandas():
        return pandas.isna(objects) | np.ma.getmask(values)
    return (objects != objects) | np.equal(objects, np.array(None)) | np.ma.getmask(values)


def format_level(value: object) -> str:
    """The text by which a category is matched: 1, 1.0 and " 1" are the same."""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    text = str(int(value) if is_whole else value)  # type: ignore[call-overload]
    return unicodedata.normalize("NFC", text).strip()


def _read_levels(
    objects: Shaped[np.ndarray, " n"], kind: SourceKind, order: Iterable[object] = ()
) -> Column:
    """Levels are in the declared `order`, and else sorted. Blank text is missing."""
    is_present = ~find_missing(objects)
    texts = {value: format_level(value) for value in set(objects[is_present])}
    used = set(texts.values()) - {""}
    levels = tuple(
        dict.fromkeys(text for text in [*map(format_level, order), *sorted(used)] if text in used)
    )
    indices = {level: index for index, level in enumerate(levels)}
    values = np.full(len(objects), np.nan)
    values[is_present] = [indices.get(texts[value], np.nan) for value in objects[is_present]]
    return values, ColumnType(kind, levels)


def _convert_to_seconds(value: datetime.date | datetime.time | datetime.timedelta) -> float:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    return (value.replace(tzinfo=None) - _EPOCH).total_seconds()


def _read_objects(description: str, objects: Shaped[np.ndarray, " n"]) -> Column:
    """A column of Python objects. If their types are mixed it is text."""
    is_present = ~find_missing(objects)
    present, values = objects[is_present], np.full(len(objects), np.nan)
    classes = set(map(type, present))
    has_only = lambda base: all(issubclass(cls, base) for cls in classes)
    if any(issubclass(cls, complex | np.complexfloating) for cls in classes):
        raise ValueError(f"{description} is complex. Pass real and imaginary parts as columns.")
    if classes and has_only(np.datetime64 | np.timedelta64):
        values[is_present], column_type = read_column(description, np.array(list(present)))
        return values, column_type
    if has_only(numbers.Number | np.bool_):
        values[is_present] = present
        return values, ColumnType("boolean") if classes and has_only(bool | np.bool_) else FLOAT
    if has_only(datetime.date) or has_only(datetime.time | datetime.timedelta):
        values[is_present] = list(map(_convert_to_seconds, present))
        return values, ColumnType("datetime" if has_only(datetime.date) else "duration")
    for row, value in enumerate(objects):
        if isinstance(value, list | tuple | dict | set | np.ndarray):
            raise TypeError(
                f"{description} holds a {type(value).__name__} in row {row}. Each value of that "
                "argument must be a string, a date or a number: expand the column or drop it."
            )
    return _read_levels(objects, "text")


def _read_series(description: str, series: nw.Series, time_zone: str | None) -> Column:
    dtype, native = series.dtype, series.to_native()
    if dtype == nw.Categorical or dtype == nw.Enum:
        objects = np.fromiter(series.to_list(), object, len(series))
        is_pandas = nw.dependencies.is_pandas_like_series(native)
        # The order of an Arrow dictionary or a Polars Categorical is that of first appearance.
        order = getattr(native.dtype if is_pandas else dtype, "categories", ())
        return _read_levels(objects, "category", () if order is None else order)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        time_zone = time_zone or dtype.time_zone
        if time_zone != dtype.time_zone:
            series = series.dt.convert_time_zone(time_zone)
        values, _ = _read_series(description, series.dt.replace_time_zone(None), None)
        return values, ColumnType("datetime", time_zone=time_zone)
    if str(getattr(native, "dtype", "")).startswith("period"):
        return read_column(description, native.dt.to_timestamp())
    if dtype.is_nested():
        return _read_objects(description, np.fromiter(series.to_list(), object, len(series)))
    values, column_type = read_column(description, series.to_numpy())
    return values, ColumnType("integer") if dtype.is_integer() else column_type


def read_column(description: str, column: Any, time_zone: str | None = None) -> Column:
    """A Series or a vector. Datetimes with a time zone are converted to `time_zone`, if given."""
    if not isinstance(column, np.ndarray):
        series = nw.from_native(column, series_only=True, pass_through=True)
        if isinstance(series, nw.Series):
            return _read_series(description, series, time_zone)
        column = np.asarray(as_array(description, column))
    column = arrays.fill_masked(column).ravel()
    match column.dtype.kind:
        case "M":
            return (column - np.datetime64(0, "s")) / _SECOND, ColumnType("datetime")
        case "m":
            return column / _SECOND, ColumnType("duration")
        case "b":
            return column.astype(np.float64), ColumnType("boolean")
        case "i" | "u":
            return column.astype(np.float64), ColumnType("integer")
        case "f":
            return column.astype(np.float64), FLOAT
    return _read_objects(description, column.astype(object))


def describe_column(name: str, label: object) -> str:
    return f"Column {label!r} of {name}"


def get_precision(table: frames.TableLike) -> np.dtype:
    """For a data frame or an array: float32 if it has floats and none is wider, else float64."""
    if frames.get_native_labels(table) is None:
        dtypes = [table.dtype]
    elif nw.dependencies.is_pandas_like_dataframe(table):
        dtypes = table.dtypes
    else:
        dtypes = nw.from_native(table).schema.dtypes()
    floats = {text for dtype in set(dtypes) if "float" in (text := str(dtype).lower())}
    is_narrow = floats and not any("64" in text or "128" in text for text in floats)
    return np.dtype(np.float32 if is_narrow else np.float64)


def _split_frame(table: frames.TableLike) -> list[Any]:
    """The columns. A NumPy-backed number column skips narwhals' overhead."""
    if nw.dependencies.is_pandas_like_dataframe(table):
        is_plain = lambda dtype: isinstance(dtype, np.dtype) and dtype.kind in "biuf"
        return [c.to_numpy() if is_plain(c.dtype) else c for _, c in table.items()]
    return [c.to_native() for c in nw.from_native(table, eager_only=True).iter_columns()]


def has_only_numbers(frame: frames.TableLike) -> bool:
    if nw.dependencies.is_pandas_like_dataframe(frame):
        return all(dtype.kind in "biuf" for dtype in frame.dtypes)
    dtypes = nw.from_native(frame).schema.dtypes()
    return all(dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes)


def _is_float_frame(table: frames.TableLike) -> bool:
    return nw.dependencies.is_pandas_like_dataframe(table) and all(
        isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in set(table.dtypes)
    )


def as_array(name: str, table: frames.TableLike) -> arrays.NumericArray:
    """Input other than a data frame as an array: of numbers if possible, and else of objects."""
    if not isinstance(table, np.ndarray) or table.dtype.kind not in "OUSMm":
        try:
            return arrays.as_numeric_array(name, table)
        except arrays.NonNumericError:
            table = np.array(arrays.fill_masked(table), object)
    return arrays.fill_masked(table)


def read_table(
    name: str,
    table: frames.TableLike,
    labels: Sequence[object] | None = None,
    time_zones: Sequence[str | None] | None = None,
) -> RawTable:
    """A data frame, or an array whose last axis is the columns. Numbers may be traced.

    Args:
        name: The argument's name, for errors.
        table: The input.
        labels: The names of the columns in errors. By default the table's own, or the indices.
        time_zones: For each column, the time zone to convert to.
    """
    own_labels = frames.get_native_labels(table)
    if own_labels is None or _is_float_frame(table):
        array = as_array(name, table)
        if array.dtype.kind not in "OUSMm":
            return RawTable(array, (FLOAT,) * array.shape[-1])
        shape, columns = array.shape, list(array.reshape(-1, array.shape[-1]).T)
    else:
        columns = _split_frame(table)
        shape = len(table), len(columns)
    labels = labels or own_labels or range(len(columns))
    values, types = np.empty((len(columns), *shape[:-1])), []
    for index, column in enumerate(columns):
        time_zone = time_zones[index] if time_zones else None
        numeric, column_type = read_column(describe_column(name, labels[index]), column, time_zone)
        values[index] = numeric.reshape(shape[:-1])
        types.append(column_type)
    return RawTable(np.moveaxis(values, 0, -1), tuple(types))
