"""Matching the columns of pandas, Polars and PyArrow tables, and of pandas rows, by label."""

from collections.abc import Hashable
from typing import Any

type ColumnLabels = tuple[str, ...]
type Label = Hashable
type TableLike = Any
"""An array, a nested list, a data frame or a Series."""


def get_native_labels(table: TableLike) -> list[Any] | None:
    """The column labels of a data frame as they are, or None for any other input."""
    # Looked up on the class, since pandas and Polars also expose columns as attributes.
    for attribute in ("column_names", "columns"):
        if hasattr(type(table), attribute):
            return list(getattr(table, attribute))
    return None


def get_column_labels(table: TableLike) -> ColumnLabels | None:
    """The column labels of a data frame as strings, or None for any other input."""
    labels = get_native_labels(table)
    return None if labels is None else tuple(map(str, labels))


def describe_column(table: TableLike, index: int) -> str:
    """The label of a column for an error message, or its index if it has no label."""
    labels = get_column_labels(table)
    return repr(labels[index]) if labels else str(index)


def _is_series(table: TableLike) -> bool:
    return hasattr(type(table), "iloc") and table.ndim == 1


def _is_series_list(table: TableLike) -> bool:
    return isinstance(table, list | tuple) and bool(table) and _is_series(table[0])


def get_point_labels(table: TableLike) -> ColumnLabels | None:
    """The labels of a data frame's columns or of a pandas row; None for any other input."""
    return tuple(map(str, table.index)) if _is_series(table) else get_column_labels(table)


def check_row_labels(name: str, table: TableLike) -> None:
    """Raise if `table`, which is read by position, is a list of Series whose indices differ."""
    if not _is_series_list(table):
        return
    for row_index, row in enumerate(table):
        if _is_series(row) and not row.index.equals(table[0].index):
            raise ValueError(
                f"Rows 0 and {row_index} of {name} are Series with different labels, or with their "
                f"labels in another order. Pass pandas.DataFrame({name}), which aligns them."
            )


def check_same_index(name: str, value: TableLike, X: TableLike, *, strict: bool = True) -> None:
    """Raise if `value` and X are pandas objects of one length whose row indices differ.

    Unless `strict`, only the same labels in another order raise.
    """
    if not all(hasattr(type(table), "iloc") for table in (value, X)) or len(value) != len(X):
        return
    if value.index.equals(X.index) or not (strict or value.index.isin(X.index).all()):
        return
    raise ValueError(
        f"The index of {name}, {list(value.index[:5])}…, differs from that of X, "
        f"{list(X.index[:5])}…. Pass {name}.loc[X.index] to match rows by label, or "
        f"{name}.to_numpy() to match them by position."
    )


def take_columns(table: TableLike, indices: list[int]) -> TableLike:
    """Some columns of a data frame, or some entries of a pandas row, by position."""
    if hasattr(type(table), "iloc"):
        return table.take(indices, axis=table.ndim - 1)
    labels = get_native_labels(table) or []
    return table.select([labels[index] for index in indices])


def check_unlabelled(name: str, value: TableLike) -> None:
    """Raise if `value`, which is read by position, is a Series with an index other than 0, 1, …."""
    if _is_series(value) and (index := list(value.index)) != list(range(len(value))):
        raise ValueError(
            f"{name} is a Series with the index {index[:10]}, but is read by position. Pass "
            f"{name}[labels].to_numpy(), with the labels in the order of the data's columns."
        )


def align_columns(
    name: str,
    table: TableLike,
    labels: ColumnLabels | None,
    indices: tuple[int, ...] | None = None,
) -> tuple[TableLike, bool]:
    """Select the columns of `table` that have the training labels, in the training order.

    A pandas Series is one row, labelled by its index. With a single training column it may
    also be that column. A list of Series is a list of rows.

    Args:
        name: The argument's name, for errors.
        table: The input.
        labels: The labels of the training columns, or None if they had none.
        indices: The positions in `labels` that are required. By default all are.

    Returns:
        The selected columns and True, or `table` and False if it is to be read by position:
        either side has no labels, or the labels are equal.
    """
    if labels is None:
        return table, False
    if _is_series_list(table):
        return [align_columns(name, row, labels)[0] for row in table], False
    given = get_point_labels(table)
    if _is_series(table) and len(labels) == 1 and labels[0] not in (given or ()):
        given = None if table.name is None else (str(table.name),)
    if given is None or given == labels:
        return table, False
    required = labels if indices is None else [labels[index] for index in indices]
    positions = {label: index for index, label in enumerate(given)}
    has_duplicates = len(positions) < len(given) or len(set(labels)) < len(labels)
    if unmatched := [
        label
        for label in required
        if label not in positions
        or (has_duplicates and given.count(label) * labels.count(label) > 1)
    ]:
        raise ValueError(
            f"{name} must have exactly one column for each label of the training data, but these "
            f"are missing or repeated: {unmatched[:10]}. Rename its columns, or pass "
            f"{name}.to_numpy() to match them by position."
        )
    return take_columns(table, [positions[label] for label in required]), True


def align_frame(name: str, table: TableLike, labels: ColumnLabels | None) -> TableLike:
    """`align_columns` for an argument in which a Series is a column, and so has no labels."""
    is_labelled = get_column_labels(table) is not None or _is_series_list(table)
    return align_columns(name, table, labels)[0] if is_labelled else table


def check_same_order(name: str, labels: ColumnLabels | None, expected: ColumnLabels | None) -> None:
    """Raise unless two objects that hold points read their columns in the same order."""
    if labels is not None and expected is not None and labels != expected:
        raise ValueError(
            f"{name} was built on the columns {list(labels[:10])}, but {list(expected[:10])} are "
            "expected. Build both from data frames with the same columns in the same order."
        )
