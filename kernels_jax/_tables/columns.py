"""Arguments that name columns of X by label or by index."""

from collections.abc import Iterable

import numpy as np

from .._checks import frames
from .._checks.frames import Label


def is_label(value: object, X: frames.TableLike) -> bool:
    """Whether `value` names one column. A tuple does if X has it as a label."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    return not is_collection or (
        isinstance(value, tuple) and value in (frames.get_native_labels(X) or ())
    )


def resolve_columns(name: str, columns: Iterable[Label] | Label, X: frames.TableLike) -> list[int]:
    """The indices of `columns`. An integer is a label if X has any such, and else an index."""
    labels, d = frames.get_native_labels(X) or [], X.shape[1]
    is_integer = lambda value: isinstance(value, int | np.integer) and not isinstance(value, bool)
    has_integer_labels, texts, indices = any(map(is_integer, labels)), list(map(str, labels)), []
    for column in [columns] if is_label(columns, X) else columns:  # type: ignore[union-attr]
        column = column.item() if getattr(column, "shape", None) == () else column  # type: ignore[union-attr]
        if is_integer(column) and not has_integer_labels and column in range(-d, d):
            indices.append(column % d)  # type: ignore[operator]
        elif texts.count(str(column)) == 1:
            indices.append(texts.index(str(column)))
        else:
            raise ValueError(
                f"{name} holds {column!r}, which is not the label"
                f"{'' if has_integer_labels else ' or index'} of one column of X."
            )
    return indices


def resolve_groups(
    name: str, groups: Iterable[Iterable[Label]], X: frames.TableLike
) -> list[list[int]]:
    groups = [groups] if isinstance(groups, str) else list(groups)  # type: ignore[list-item]
    if any(is_label(group, X) for group in groups):
        raise ValueError(
            f"{name} must be a list of lists of columns, but is {groups!r:.60}. For one group, "
            f"pass {name}=[[...]]. Labels of rows go in row_groups, or in an estimator's fit."
        )
    resolved = [resolve_columns(name, group, X) for group in groups]
    if len(columns := [a for group in resolved for a in group]) > len(set(columns)):
        raise ValueError(f"{name} overlap: {groups!r:.200}. Put each column in at most one group.")
    return resolved
