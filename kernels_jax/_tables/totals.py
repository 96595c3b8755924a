"""Recognising the row of totals with which a spreadsheet ends."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

_MIN_ROW_COUNT = 10

_RELATIVE_TOL = 1e-3
"""A total may have been rounded, or computed before its terms were."""


def check_no_total_row(values: Float[np.ndarray, "n d"], names: Sequence[object]) -> None:
    """Raise if the last row is the sum of the others in at least two columns, and half of all."""
    if len(values) < _MIN_ROW_COUNT:
        return
    last, others = values[-1], np.where(np.isfinite(values[:-1]), values[:-1], 0)
    is_total = np.isclose(others.sum(0), last, _RELATIVE_TOL, 0)
    # Small whole numbers equal a sum by chance, but then seldom exceed all of its terms.
    is_extreme = is_total & (np.abs(last) > 2 * np.abs(others).max(0))
    if is_extreme.any() and is_total.sum() >= max(2, np.isfinite(last).sum() / 2):
        raise ValueError(
            f"The last row of X is the total of the others, as in column "
            f"{names[int(is_extreme.argmax())]!r}. Drop that row from X and y."
        )
