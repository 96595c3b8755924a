"""Recognising numbers and dates that arrived as text, which must not become categories."""

import re
import unicodedata

import numpy as np
from jaxtyping import Float

_MIN_MATCHING_FRACTION = 0.5
"""A column is rejected if this fraction of its rows, or of its distinct values, match."""

_MAX_LEVELS_WITH_UNITS = 10
"""Up to this many whole numbers with a unit, such as "1st" or "10 mg", are categories."""

_MAX_TESTED_LEVELS = 2000

_DIGITS = r"(?:\d[\d.,'’_ ]*|[.,]\d+)(?:e[-+−]?\d+)?"
_CURRENCY = r"(?:[a-z]{0,2}[$€£¥₹₩₽]|usd|eur|gbp|chf|jpy|cad|aud|kr\.?|zł|rs\.?)"
_PREFIX = rf"(?:[-+−–(<>≤≥~≈='\" ]|{_CURRENCY})*"
_NUMBER = re.compile(rf"{_PREFIX}{_DIGITS}(?:[-−)%‰*'\" ]|{_CURRENCY})*", re.IGNORECASE)
_QUANTITY = re.compile(rf"{_PREFIX}{_DIGITS}[°/]?[^\W\d][\w/°%. ]{{0,11}}", re.IGNORECASE)
_DECIMAL = re.compile(r"\d[.,]\d")

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_FORMS = (
    r"\d{1,4}[-/.年] ?\d{1,2}[-/.月] ?\d{1,4}(?![\d-])",
    r"\d{1,2}(?:st|nd|rd|th|\.)?[-/ ]?(?:de )?[^\W\d]{3,10}\.?[-/, ]+(?:de )?\d{2,4}\b",
    rf"{_MONTH}[-/ ]?\d{{1,4}}",
    rf"\d{{1,4}}[-/ ]?{_MONTH}(?:[-/ ]?\d{{1,4}})?$",
    r"(?:19|20)\d\d(?:[-/](?:0?[1-9]|1[0-2])|[- ]?[qw]\d{1,2})$",
    r"(?:\d{1,2}/|q[1-4][- ])(?:19|20)\d\d$",
    r"\d{8}t\d{4}",
    r"\d{1,3}:\d\d",
)
# An optional weekday comes first.
_DATE = re.compile(rf"'?(?:[^\W\d]{{2,10}}\.?,? )?(?:{'|'.join(_DATE_FORMS)})", re.IGNORECASE)

_NUMBER_REMEDY = (
    "Convert it to numbers: pandas.read_csv takes decimal=, thousands= and na_values=, and "
    "pandas.to_numeric takes errors='coerce'."
)
_DATE_REMEDY = "Convert it to dates, as with pandas.to_datetime(column, format=...)."


def _is_zero_padded_code(levels: list[str]) -> bool:
    """Digits of one width with leading zeros, such as postal codes."""
    has_one_width = len(set(map(len, levels))) == 1 and len(levels[0]) > 1
    return has_one_width and all(map(str.isdigit, levels)) and min(levels).startswith("0")


def check_text(description: str, codes: Float[np.ndarray, " n"], levels: tuple[str, ...]) -> None:
    """Raise if a text column, given as indices into `levels`, holds mostly numbers or dates."""
    rows = np.flatnonzero(~np.isnan(codes))
    used, first, counts = np.unique(codes[rows].astype(int), return_index=True, return_counts=True)
    sample = slice(None, None, 1 + len(used) // _MAX_TESTED_LEVELS)
    used, first_rows, counts = used[sample], rows[first[sample]], counts[sample]
    # NFKC maps no-break spaces and full-width digits to ASCII.
    texts = [unicodedata.normalize("NFKC", levels[index]) for index in used]
    if not texts or _is_zero_padded_code(texts):
        return
    has_many_levels = len(texts) > _MAX_LEVELS_WITH_UNITS
    is_date = np.array([bool(_DATE.match(text)) for text in texts])
    is_plain = np.array([bool(_NUMBER.fullmatch(text)) for text in texts])
    has_unit = np.array(
        [bool(_QUANTITY.fullmatch(t) and (has_many_levels or _DECIMAL.search(t))) for t in texts]
    )
    matches = is_date | is_plain | has_unit
    if max(matches.mean(), np.average(matches, weights=counts)) < _MIN_MATCHING_FRACTION:
        return
    holds_dates = 2 * is_date.sum() > matches.sum()

    def quote_first(mask: np.ndarray) -> str:
        index = np.flatnonzero(mask)[first_rows[mask].argmin()]
        return f"{levels[used[index]]!r} in row {first_rows[index]}"

    exception = "" if matches.all() else f", beside {quote_first(~matches)}"
    raise ValueError(
        f"{description} holds {'dates' if holds_dates else 'numbers'} as text, such as "
        f"{quote_first(matches)}{exception}. {_DATE_REMEDY if holds_dates else _NUMBER_REMEDY} If "
        "the values are categories, give the column a categorical type."
    )
