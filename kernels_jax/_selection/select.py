"""`select_variables`."""

import dataclasses
import functools
from collections.abc import Sequence, Sized
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays, frames
from .._checks.frames import Label
from .._checks.runtime import Checks
from .._kernels.base import Kernel, KernelLike
from .._kernels.properties import prepare_kernel, require_differentiable
from .._tables.columns import is_label, resolve_columns, resolve_groups
from .._tables.encoder import EncoderOptions
from .._tables.reading import as_array, get_precision
from .._tuning.automatic import check_kernel_width
from .._tuning.dataset import Dataset, as_table, check_row_indices, read_weights, validate_dataset
from .._tuning.row_groups import RowGroups, split_by_groups
from .._tuning.scaling import Scaler
from .._tuning.splits import (
    CrossValidation,
    Splits,
    is_built_in,
    is_leave_one_out,
    read_splits,
    split_groups,
)
from .decision import DEFAULT_FDR, check_fdr
from .effects import compute_scores
from .extension import fit_extension
from .families import Target, read_target
from .model import SelectionModel
from .procedure import Decision, Design, Procedure
from .progress import create_progress_bar
from .refit import MAX_DENSE_ROWS, Refit, limit_rows
from .result import Details, Interaction, Selection
from .table import Family
from .validation import DeferredScores, calibrate, count_selections, cross_validate

_MIN_INTERACTION_PROBABILITY = 0.5


def _has_label_for_each_row(groups: Sequence[object], X: frames.TableLike) -> bool:
    """Whether `groups` is meant as in scikit-learn."""
    return (
        isinstance(groups, Sized) and len(groups) == len(X) and all(is_label(g, X) for g in groups)
    )


def _resolve_splits(
    data: Dataset, target: Target, cv: CrossValidation | None, row_groups: RowGroups
) -> Splits | None:
    """None if the posterior alone decides. It takes the place of leave-one-out."""
    if target.family == "multinomial":
        # Splitters stratify on one label a row.
        data = data._replace(y=target.values.argmax(1).astype(np.float64))
    cv = split_by_groups(cv, data, row_groups)
    if cv is None or is_leave_one_out(cv):
        return None
    if not is_built_in(cv):
        return read_splits(cv, len(data.X), data.y)
    used = np.flatnonzero(data.weights)
    splits = split_groups(cv, data.find_first_copies()[used])  # type: ignore[arg-type]
    return [(used[train], used[test]) for train, test in splits]


def _check_kernel(kernel: KernelLike, data: Dataset) -> Kernel:
    check_kernel_width(kernel, data)
    X = jnp.asarray(Scaler.from_moments(data.X, data.weights)(data.X), np.float32)
    kernel = prepare_kernel(kernel, X.shape[1:], X.dtype, checks := Checks())
    require_differentiable("select_variables", kernel, X, checks, 1)
    return kernel


def _check_selected_count(procedure: Procedure, data: Dataset) -> None:
    table, _, _ = procedure.build_table(data)
    count = arrays.check_integer("n_selected", procedure.n_selected, len(table.required_groups))
    if count > table.group_count:
        raise ValueError(
            f"n_selected is {count}, but X has {table.group_count} distinct variables."
        )


def _build_model(
    design: Design, refit: Refit, data: Dataset, target: Target, splits: Splits | None
) -> SelectionModel:
    outputs, classes = design.outputs, target.classes
    if classes is not None and len(classes) == 2 and classes.dtype.kind in "iuf":
        # The mean of a y with two values is the first plus a probability times their difference.
        zeros = np.zeros_like(outputs.center)
        outputs = Scaler(zeros + classes[0], zeros + classes[1] - classes[0], zeros)
    has_intervals = target.family in ("gaussian", "poisson")
    return SelectionModel(
        *(refit.fit, design.inputs, outputs, tuple(design.columns)),
        *(len(data.encoder.encodings), data.labels, design.encoder, target.family),
        None if classes is None else tuple(classes.tolist()),
        calibrate(design, refit, data, splits) if has_intervals else None,
    )


def _list_interactions(decision: Decision) -> tuple[Interaction, ...]:
    return tuple(
        Interaction(
            tuple(sorted(tuple(decision.get_columns({g})) for g in groups)), float(probability)
        )
        for groups, probability in decision.posterior.interactions.items()
        if probability >= _MIN_INTERACTION_PROBABILITY and decision.groups.issuperset(groups)
    )


def _as_storable_label(label: Label) -> Label:
    parts = label if isinstance(label, tuple) else [label]
    return label if all(type(part) in (str, int, float) for part in parts) else str(label)


def select_columns(
    X: frames.TableLike,
    y: frames.TableLike,
    weights: Float[np.ndarray, " n"],
    dtype: np.dtype,
    *,
    fdr: float,
    family: Family | Literal["auto"],
    kernel: KernelLike | None,
    cv: CrossValidation | None,
    row_groups: RowGroups,
    groups: list[list[int]],
    keep: list[int],
    n_selected: int | None,
    resamples: int,
    progress: bool | None,
    identifiers: Sequence[int] = (),
) -> Selection:
    """`select_variables` with checked weights, and columns as indices. The fit is in `dtype`."""
    target = read_target(y, family, weights)
    options = EncoderOptions(kernel is None, "counters", keep, identifiers)
    data = validate_dataset(X, target.values, weights, options)
    resamples = arrays.check_integer("resamples", resamples, 0)
    if kernel is not None:
        kernel = _check_kernel(kernel, data)
    if n_selected is not None:
        n_selected = arrays.check_integer("n_selected", n_selected, 0)
    procedure = Procedure(target.family, check_fdr(fdr), kernel, groups, keep, n_selected, dtype)
    if n_selected is not None:
        _check_selected_count(procedure, data)
    splits = _resolve_splits(data, target, cv, row_groups)
    with create_progress_bar("select_variables", progress) as progress_bar:
        decision = procedure.decide(data, splits, progress_bar.update)
        counts = (
            count_selections(procedure, data, resamples, progress_bar.update) if resamples else None
        )

    selected, scores = decision.get_columns(decision.groups), np.zeros(len(decision.group_index))
    design, refit = procedure.fit_selected(data, selected)
    variables = list(map(design.columns.index, selected))
    scores[selected] = compute_scores(
        refit.predict, design.encoder, design.inputs, design.rows, variables
    )
    # The caller may overwrite X and y before the scores are read.
    snapshot = data._replace(X=data.X.copy(), y=data.y.copy())
    labels, name = frames.get_native_labels(X), getattr(y, "name", None)
    details = Details(
        labels=labels and tuple(map(_as_storable_label, labels)),  # type: ignore[arg-type]
        kinds=tuple(encoding.kind for encoding in data.encoder.encodings),
        target_name=None if name in (None, "") else str(name),
        backend=None if labels is None else type(X).__module__.partition(".")[0],
        fdr=procedure.fdr if n_selected is None else None,
        row_count=int(np.count_nonzero(data.weights)),
        interactions=_list_interactions(decision),
        rows=design.rows.sample(limit_rows(MAX_DENSE_ROWS, target.family, design.rows.Y.shape[1])),
        dispersion=float(refit.dispersion),
        validation=DeferredScores(
            functools.partial(cross_validate, procedure, snapshot, splits, progress)
        ),
    )
    model = _build_model(design, refit, data, target, splits)
    if extension := fit_extension(procedure, data, design, refit, splits):
        model = dataclasses.replace(model, extension=_build_model(*extension, data, target, splits))
    return Selection(
        np.array(selected, int),
        scores,
        model,
        None if counts is None else counts / resamples,
        # The group index of an unused column is −1.
        np.append(decision.posterior.probabilities, 0)[decision.group_index],
        details,
    )


def select_variables(
    X: frames.TableLike,
    y: frames.TableLike,
    *,
    fdr: float = DEFAULT_FDR,
    family: Family | Literal["auto"] = "auto",
    kernel: KernelLike | None = None,
    cv: CrossValidation | None = None,
    row_groups: ArrayLike | Label | None = None,
    groups: Sequence[Sequence[Label]] = (),
    keep: Sequence[Label] = (),
    n_selected: int | None = None,
    resamples: int = 0,
    weights: ArrayLike | None = None,
    progress: bool | None = None,
) -> Selection:
    """Find the columns of X that y depends on, in any smooth way, and fit a model of them.

    Nothing needs tuning, and units and offsets do not matter. Call it outside jit.

    Args:
        X: A table of shape (n, d). A data frame may hold text, categories, booleans and dates,
            and any table missing values.
        y: Numbers of shape (n,) or (n, t), counts, or class labels.
        fdr: The largest posterior expected fraction of false discoveries among the selected.
        family: "gaussian", "binomial", "multinomial" or "poisson". "auto" infers it from y.
        kernel: A definite, twice differentiable kernel on standardised, rescaled columns. The
            default is a Matérn 3/2 plus a function of each column alone.
        cv: Splits, as in `validation_loss`, on which each variable must also lower the error.
            Give blocked splits for dependent rows.
        row_groups: A label for each row, or the name of a column of them. Rows with one label are
            held out together, and a splitter such as `GroupKFold` receives the labels.
        groups: Lists of columns, by label or index, that are selected together or not at all.
        keep: Columns that are always selected.
        n_selected: Select exactly this many variables. A group counts as one.
        resamples: Repeat the search on this many random halves, for `frequencies`.
        weights: The relative weight of each row.
        progress: Whether to show progress. By default a run of over ten seconds does.

    Examples:
        >>> X, y, relevant = kj.datasets.make_problem("xor", seed=0)
        >>> kj.select_variables(X, y, progress=False).indices.tolist() == relevant.tolist()
        True
    """
    check_row_indices(X, y, weights=weights, row_groups=row_groups, groups=groups)
    X, identifiers = as_table(X), []
    if row_groups is None and hasattr(cv, "split") and _has_label_for_each_row(groups, X):
        row_groups, groups = groups, ()  # type: ignore[assignment]
    if row_groups is not None and is_label(row_groups, X):
        (index,) = identifiers = resolve_columns("row_groups", row_groups, X)  # type: ignore[arg-type]
        is_frame = frames.get_native_labels(X) is not None
        row_groups = np.asarray(
            frames.take_columns(X, [index]) if is_frame else X[:, index]
        ).ravel()
    return select_columns(
        *(X, y, read_weights("weights", weights, len(X))),
        arrays.get_working_dtype(np.zeros(0, get_precision(X)), as_array("y", y)),
        fdr=fdr,
        family=family,
        kernel=kernel,
        cv=cv,
        row_groups=RowGroups(row_groups, "row_groups"),  # type: ignore[arg-type]
        groups=resolve_groups("groups", groups, X),
        keep=resolve_columns("keep", keep, X),
        n_selected=n_selected,
        resamples=resamples,
        progress=progress,
        identifiers=identifiers,
    )
