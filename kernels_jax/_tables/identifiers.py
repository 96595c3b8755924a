"""Recognising columns that name rows or subjects, and so say nothing about a new one."""

import re
from typing import Literal

import numpy as np

from .reading import RawTable

type IdentifierRule = Literal["text", "labels", "counters"]
"""Each includes the last: text and categories; whole numbers with a label such as "id"; the
integers 0, …, n − 1 or 1, …, n in any order, unless their label names a time."""

_MAX_DISTINCT_FRACTION = 0.5
"""Text with more distinct values for each row than this is an identifier."""

_MIN_DISTINCT_COUNT = 20
"""The other rules apply only to a column with more distinct values than this."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#")
_IDENTIFIER_WORDS = frozenset({"id", "uid", "uuid", "guid", "identifier"})
"""A label that ends in one of these names an identifier, even if its values repeat."""

_SERIAL_WORDS = re.compile(
    "#|account|case|code|customer|idx|index|key|no|nr|num|number|participant|patient|record|"
    "respondent|row|rowid|rownames|sample|serial|subject|unnamed|user"
)
"""A label that ends in one of these names an identifier if no value repeats."""

_TIME_WORDS = re.compile(
    "t|(age|date|day|epoch|hour|minute|month|period|quarter|second|step|time|timestamp|trend|week|"
    "year)s?"
)
"""A column that counts the rows is a variable if its label holds one of these."""


def _split_words(label: object) -> list[str]:
    return [word.lower() for word in _WORD.findall(str(label))]


def has_identifier_label(label: object) -> bool:
    return not _IDENTIFIER_WORDS.isdisjoint(_split_words(label)[-1:])


def _determines_rows(table: RawTable, index: int) -> bool:
    """Whether rows that agree in this column are copies. One other column is not evidence."""
    values = np.asarray(table.values)
    _, first, inverse = np.unique(values[:, index], return_index=True, return_inverse=True)
    copies = first[inverse]
    return values.shape[1] > 2 and all(
        np.array_equal(column, column[copies], equal_nan=True) for column in values.T
    )


def is_identifier(table: RawTable, index: int, label: object, rule: IdentifierRule) -> bool:
    """Whether a column is an identifier. Numbers without a label never are."""
    column_type = table.types[index]
    is_counter_candidate = rule == "counters" and column_type.kind == "integer"
    words = [] if label is None else _split_words(label)
    is_serial = any(map(_SERIAL_WORDS.fullmatch, words[-1:]))
    is_named = has_identifier_label(label)
    if not (column_type.has_levels or is_named or is_serial or is_counter_candidate):
        return False
    values = np.asarray(table.values[:, index])
    values = values[~np.isnan(values)]
    count = len(np.unique(values))
    has_many = count > _MIN_DISTINCT_COUNT
    if column_type.has_levels:
        is_mostly_distinct = count > max(2, _MAX_DISTINCT_FRACTION * len(values))
        return is_mostly_distinct or (has_many and (is_named or _determines_rows(table, index)))
    is_whole = column_type.kind in ("float", "integer") and not (values % 1).any()
    if rule == "text" or not (has_many and is_whole and len(table.types) > 1):
        return False
    is_counter = is_counter_candidate and values.min() in (0, 1) and np.ptp(values) == count - 1
    is_counter = is_counter and label is not None and not any(map(_TIME_WORDS.fullmatch, words))
    return is_named or (count == len(values) and bool(is_serial or is_counter))
