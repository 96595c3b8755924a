"""`DerivativePenaltyRegressor`."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted

from .._checks import frames
from .._kernels.base import KernelLike
from .._kernels.stationary import Gaussian
from .._models.derivative_penalty import fit_derivative_penalty
from .._models.loss_data import LossLike
from .._selection.decision import DEFAULT_FDR
from .._selection.model import SelectionModel
from .._selection.select import select_columns
from .._selection.table import Family
from .._tables.columns import resolve_columns, resolve_groups
from .._tables.reading import get_precision, has_only_numbers
from .._tuning.automatic import AutomaticConfig, fit_automatically
from .._tuning.dataset import Dataset
from .._tuning.problem import FitFunction
from .._tuning.row_groups import RowGroups
from .._tuning.scaling import Scaler, StandardisedModel
from .._tuning.splits import CrossValidation
from ._regressor import BaseRegressor

_MIN_SELECTED_DERIVATIVE_NORM = 0.01
"""With a fixed τ, the derivative norm, in standard units, above which a column is selected."""


class DerivativePenaltyRegressor(SelectorMixin, BaseRegressor):
    """`select_variables` as a regressor and a feature selector.

    It takes that function's `fdr`, `family`, `kernel`, `cv`, `groups` (as `column_groups`), `keep`
    and `n_selected`, and `predict` gives the mean of y. Given `tau`, it instead makes one
    `fit_derivative_penalty` on standardised data, and selects the columns whose derivative norm is
    over 1% of y's standard deviation. That fit also takes a `loss`.

    Attributes:
        support_: Whether each column is selected.
        feature_importances_: Each column's `Selection.scores`, or its derivative norm.
        inclusion_probabilities_: Each column's posterior probability. It is not set with `tau`.
        model_: The fit with its scalers.
        route_: "exact", or how many centers were used.
    """

    def __init__(
        self,
        kernel: KernelLike | None = None,
        *,
        fdr: float = DEFAULT_FDR,
        family: Family | Literal["auto"] = "auto",
        tau: float | None = None,
        nu: float = 0.1,
        cv: CrossValidation | None = None,
        column_groups: Sequence[Sequence[frames.Label]] = (),
        keep: Sequence[frames.Label] = (),
        n_selected: int | None = None,
        loss: LossLike | None = None,
    ) -> None:
        self.kernel, self.tau, self.nu, self.cv = kernel, tau, nu, cv
        self.column_groups, self.keep, self.n_selected = column_groups, keep, n_selected
        self.fdr, self.family, self.loss = fdr, family, loss

    def _get_fit_function(self) -> tuple[FitFunction, dict[str, Any]]:
        return fit_derivative_penalty, {"loss": self.loss}

    def _fit_table(
        self,
        X: frames.TableLike,
        y: frames.TableLike,
        weights: Float[np.ndarray, " n"],
        groups: ArrayLike | None,
    ) -> None:
        if self.tau is not None:
            return super()._fit_table(X, y, weights, groups)
        if self.loss is not None:
            raise ValueError(
                f"loss={self.loss!r:.60} needs a fixed tau. Pass tau or family, or follow this "
                "selector by KernelRidgeRegressor(loss=...) in a pipeline."
            )
        with jax.enable_x64(get_precision(X) == np.float64):
            selection = select_columns(
                *(X, y, weights, get_precision(X)),
                fdr=self.fdr,
                family=self.family,
                kernel=self.kernel,
                cv=self.cv,
                row_groups=RowGroups(groups, "groups"),
                groups=resolve_groups("column_groups", self.column_groups, X),
                keep=resolve_columns("keep", self.keep, X),
                n_selected=self.n_selected,
                resamples=0,
                progress=False,
            )
        self._store_model(selection.model)
        self.feature_importances_ = selection.scores
        self.inclusion_probabilities_ = selection.inclusion_probabilities
        self.support_ = np.isin(np.arange(X.shape[1]), selection.indices)

    def _fit_model(self, data: Dataset, cv: CrossValidation | None) -> StandardisedModel:
        if len(self.column_groups) or len(self.keep) or self.n_selected is not None:
            raise ValueError(
                f"column_groups, keep and n_selected apply to the search, which tau={self.tau} "
                "disables. Leave tau as None."
            )
        kernel = Gaussian(np.sqrt(data.X.shape[1])) if self.kernel is None else self.kernel
        options = {"tau": self.tau, "nu": self.nu, "loss": self.loss}
        model = fit_automatically(fit_derivative_penalty, kernel, data, options, AutomaticConfig())
        squares = np.square(np.ravel(model.fit.derivative_norms()))
        norms = np.sqrt(np.bincount(data.encoder.sources, squares, model.column_count))
        # With a loss, y keeps its units.
        is_in_units_of_y = self.loss is not None and not self._predicts_counts
        spread = Scaler.from_moments(np.asarray(model.outputs(data.y)), data.weights).scale
        self.feature_importances_ = norms / spread.item() if is_in_units_of_y else norms
        self.support_ = self.feature_importances_ > _MIN_SELECTED_DERIVATIVE_NORM
        return model

    def predict_interval(
        self, X: frames.TableLike, coverage: float = 0.9
    ) -> tuple[Float[np.ndarray, "n ..."], Float[np.ndarray, "n ..."]]:
        """Lower and upper bounds that contain a new y with probability `coverage`."""
        X = self._prepare_table(X)
        if not isinstance(self.model_, SelectionModel):
            return super().predict_interval(X, coverage)
        return self.model_.predict_interval(self._validate_table(X, reset=False), coverage)

    def transform(self, X: frames.TableLike) -> frames.TableLike:
        """The selected columns of X."""
        X = self._prepare_table(X)
        if frames.get_native_labels(X) is None or has_only_numbers(X):
            return super().transform(X)
        # An array would lose the types of the columns.
        indices = self.get_support(indices=True).tolist()
        return frames.take_columns(self._validate_table(X, reset=False), indices)

    def _get_support_mask(self) -> Bool[np.ndarray, " d"]:
        check_is_fitted(self)
        return self.support_
