"""Class labels and the labels of groups of rows."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from .reading import find_missing, read_column
from .text import check_text

_MAX_DIGIT_CLASSES = 20
"""Up to this many distinct strings of digits, such as "0" and "1", are class labels."""


def check_class_text(labels: Shaped[np.ndarray, " n"]) -> None:
    """Raise if y is numbers or dates that arrived as text."""
    if labels.dtype.kind not in "OU":
        return
    codes, (kind, levels, _) = read_column("y", labels)
    are_digits = all(level.removeprefix("-").isdigit() for level in levels)
    if kind == "text" and not (are_digits and len(levels) <= _MAX_DIGIT_CLASSES):
        check_text("y", codes, levels)


def index_labels(
    name: str, labels: Any, weights: Float[np.ndarray, " n"]
) -> tuple[Shaped[np.ndarray, " k"], Int[np.ndarray, " n"]]:
    """The sorted distinct labels of the rows of nonzero weight, and the index of each row's."""
    if np.shape(labels) != weights.shape:
        raise ValueError(
            f"{name} has shape {np.shape(labels)}, but X has {len(weights)} rows. Pass one label "
            "a row."
        )
    is_used = weights > 0
    if (rows := np.flatnonzero(find_missing(labels) & is_used)).size:
        raise ValueError(
            f"{name} is missing or masked in row {rows[0]}. Give every row a label, or set its "
            "weight to zero."
        )
    values, indices = np.asarray(labels)[is_used], np.zeros(len(weights), int)
    # NumPy infers a type that sorts: text if the labels mix it with numbers.
    values = np.array(values.tolist()) if values.dtype == object else values
    distinct, indices[is_used] = np.unique(values, return_inverse=True)
    return distinct, indices
