"""The steps from checked data to selected columns and their fit, which validation repeats."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from .._kernels.base import Kernel
from .._tables.encoder import TableEncoder
from .._tuning.dataset import Dataset
from .._tuning.scaling import Scaler
from .._tuning.splits import Splits
from .covariances import Covariance, CustomCovariance, DefaultCovariance, LinearCovariance
from .decision import select_groups
from .laplace import Rows
from .posterior import Posterior, compute_posterior
from .pruning import prune_by_validation
from .refit import ConstantRefit, KernelRefit, Refit
from .table import UNUSED, Family, Table, build_table, drop_copies

type ProgressCallback = Callable[[], object]


class Decision(NamedTuple):
    """The outcome of a selection.

    Attributes:
        group_index: For each column of the user's table, its group in `posterior`, or `UNUSED`.
        groups: The selected groups.
    """

    posterior: Posterior
    group_index: Int[np.ndarray, " d"]
    groups: frozenset[int]

    def get_columns(self, groups: frozenset[int] | set[int]) -> list[int]:
        return np.flatnonzero(np.isin(self.group_index, list(groups))).tolist()


class Design(NamedTuple):
    """The rows of a fit, and the maps that lead to them from the user's table.

    Attributes:
        columns: The indices of the table's columns that the fit reads.
        is_read: The same for the encoded columns.
        rows: With X encoded but not scaled, and Y scaled.
    """

    columns: list[int]
    is_read: Bool[np.ndarray, " width"]
    encoder: TableEncoder
    inputs: Scaler
    outputs: Scaler
    rows: Rows

    def standardise(self, data: Dataset) -> Rows:
        """The rows of `data` as the fit takes them."""
        Y = np.reshape(self.outputs(data.y), (len(data.y), -1))
        return Rows(np.asarray(self.inputs(data.X[:, self.is_read])), Y, data.weights)


def _find_repeated_variables(data: Dataset, candidates: list[int]) -> list[int]:
    """The candidates that equal an earlier one, for categories up to the names of the levels."""
    sources, signatures, repeated = data.encoder.sources, set(), []
    for variable in candidates:
        block = data.X[:, sources == variable][data.weights > 0]
        if data.encoder.encodings[variable].kind == "category":
            codes = block @ np.arange(1, block.shape[1] + 1)
            _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
            block = first[inverse]
        if (signature := block.tobytes()) in signatures:
            repeated.append(variable)
        signatures.add(signature)
    return repeated


def _tie_hyperparameters(
    encoder: TableEncoder, is_selected: Bool[np.ndarray, " width"]
) -> Int[np.ndarray, " width"]:
    """The `ties` of a `Covariance`."""
    is_indicator, ties = encoder.is_indicator, np.full(len(is_selected), -1)
    keys = np.where(is_indicator, -1 - encoder.sources, np.arange(len(is_selected)))
    ties[is_selected] = np.unique(keys[is_selected], return_inverse=True)[1]
    return ties


@dataclasses.dataclass(frozen=True)
class Procedure:
    """The checked options of `select_variables`. Columns are indices into the user's table.

    Attributes:
        dtype: The precision of the final fit.
    """

    family: Family
    fdr: float
    kernel: Kernel | None
    groups: list[list[int]]
    keep: list[int]
    n_selected: int | None
    dtype: np.dtype

    def build_table(self, data: Dataset) -> tuple[Table, Scaler, Scaler]:
        """The table in which the encoded columns of a variable, or of a group, form one group."""
        sources, grouped = data.encoder.sources, {a for group in self.groups for a in group}
        expand = lambda columns: np.flatnonzero(np.isin(sources, columns)).tolist()
        wide = [a for a in np.flatnonzero(np.bincount(sources) > 1).tolist() if a not in grouped]
        kept_first = sorted(wide, key=lambda a: a not in self.keep)
        if repeated := set(_find_repeated_variables(data, kept_first)) - set(self.keep):
            data = data._replace(X=np.where(np.isin(sources, list(repeated)), 0, data.X))
        groups = [*map(expand, self.groups), *map(expand, wide)]
        return build_table(data, groups, expand(self.keep), self.family)

    def decide(self, data: Dataset, splits: Splits | None, progress: ProgressCallback) -> Decision:
        """Select from the rows of nonzero weight. `splits` index the rows of `data`."""
        table, inputs, outputs = self.build_table(data)
        posterior = compute_posterior(table, self.kernel, progress)
        groups = select_groups(table, posterior, self.fdr, self.n_selected)
        if self.n_selected is None and splits:
            X, Y = np.asarray(inputs(data.X)), np.reshape(outputs(data.y), (len(data.y), -1))
            unmerged = dataclasses.replace(table, X=X, Y=Y, weights=data.weights)
            groups = prune_by_validation(unmerged, groups, splits, self.kernel)
        group_index = np.full(len(data.encoder.encodings), UNUSED)
        np.maximum.at(group_index, data.encoder.sources, table.group_index)
        return Decision(posterior, group_index, groups)

    def build_design(self, data: Dataset, columns: list[int]) -> Design:
        data, is_read = drop_copies(data), np.isin(data.encoder.sources, columns)
        encoder, X = data.encoder.take(columns), data.X[:, is_read]
        inputs = Scaler.from_quantiles(X, data.weights).reset_scale(encoder.is_indicator)
        is_gaussian = self.family == "gaussian"
        outputs = Scaler.from_moments(data.y, data.weights, center=is_gaussian, scale=is_gaussian)
        Y = np.reshape(outputs(data.y), (len(X), -1))
        return Design(columns, is_read, encoder, inputs, outputs, Rows(X, Y, data.weights))

    def _fit_design(self, design: Design, covariance: Covariance | None) -> Refit:
        rows = design.rows._replace(X=np.asarray(design.inputs(design.rows.X)))
        shape = np.shape(design.outputs.center)
        if covariance is None:
            return ConstantRefit(self.family, rows, shape, self.dtype)
        return KernelRefit.from_rows(covariance, self.family, rows, shape, self.dtype)

    def fit_selected(self, data: Dataset, selected: list[int]) -> tuple[Design, Refit]:
        # A custom kernel may have a parameter for each column, so it receives all of them.
        reads_all = self.kernel is not None and bool(selected)
        columns = np.unique(data.encoder.sources).tolist() if reads_all else selected
        design = self.build_design(data, columns)
        if not selected:
            return design, self._fit_design(design, None)
        is_selected = np.isin(data.encoder.sources[design.is_read], selected)
        ties = _tie_hyperparameters(design.encoder, is_selected)
        if self.kernel is not None:
            return design, self._fit_design(design, CustomCovariance(ties, self.kernel))
        return design, self._fit_design(
            design, DefaultCovariance(ties, design.encoder.is_indicator)
        )

    def fit_linear(self, data: Dataset) -> tuple[Design, Refit]:
        """The baseline: a ridge-penalised generalised linear model of all columns."""
        design = self.build_design(data, np.unique(data.encoder.sources).tolist())
        return design, self._fit_design(design, LinearCovariance(np.arange(data.X.shape[1])))
