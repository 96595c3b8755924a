"""What the regressors share: predictions and their conformal intervals."""

from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from .. import losses
from .._checks import arrays, frames
from .._tables.labels import check_class_text
from .._tuning.automatic import standardise_targets
from .._tuning.conformal import Calibration, CalibrationData, predict_held_out
from .._tuning.dataset import check_row_indices
from .._tuning.problem import FitFunction, build_problem
from .._tuning.splits import is_built_in
from ._base import BaseKernelEstimator


class BaseRegressor(RegressorMixin, BaseKernelEstimator):
    loss: Any
    _calibration: Calibration | CalibrationData

    def _get_fit_function(self) -> tuple[FitFunction, dict[str, Any]]:
        """The function that gave `model_.fit`, and its options other than the regularisers."""
        raise NotImplementedError

    def fit(
        self,
        X: frames.TableLike,
        y: frames.TableLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit to X and y.

        Args:
            X: The table, of shape (n, d).
            y: The targets, of shape (n,) or (n, t).
            sample_weight: The weight of each row, or one number. Only ratios matter.
            groups: A label for each row. Rows with the same label are held out together, and a
                splitter such as `GroupKFold` receives the labels.
        """
        X, weights = self._read_arguments(X, y, sample_weight, groups)
        self._fit_table(X, y, weights, groups)
        return self

    def _fit_table(
        self,
        X: frames.TableLike,
        y: frames.TableLike,
        weights: Float[np.ndarray, " n"],
        groups: ArrayLike | None,
    ) -> None:
        if isinstance(self.loss, losses.Logistic | losses.Softmax):
            raise ValueError(f"loss={self.loss!r} is for class labels. Use KernelClassifier.")
        try:
            y = arrays.as_numeric_array("y", y)
        except arrays.NonNumericError as error:
            check_class_text(np.asarray(y, object))
            raise ValueError(f"{error} For class labels, use KernelClassifier.") from None
        data, cv = self._fit_numeric_targets(X, y, weights, groups)
        model, dtype = self.model_, self.model_.fit.coef.dtype
        X, y = model.inputs(data.X), standardise_targets(model.outputs, data.y, self.loss)
        arrays_in_dtype = (np.asarray(a, dtype) for a in (X, y, data.weights))
        self._calibration = CalibrationData(*arrays_in_dtype, None if is_built_in(cv) else cv)  # type: ignore[call-arg, arg-type]
        # A fit with centers holds no training rows, and its estimator should not either.
        if self.route_ != "exact":
            self._calibrate()

    @property
    def _predicts_counts(self) -> bool:
        return isinstance(self.loss, losses.Poisson)

    def _compute_means(self, values: np.ndarray) -> np.ndarray:
        return np.exp(values) if self._predicts_counts else values

    def _calibrate(self) -> Calibration:
        if not hasattr(self, "_calibration"):
            raise ValueError("This estimator is from release 0.1, which kept no targets. Refit it.")
        if isinstance(data := self._calibration, Calibration):
            return data
        fit, (function, options) = self.model_.fit, self._get_fit_function()
        options |= fit.regularisers | {"centers": None if self.route_ == "exact" else fit.centers}
        with jax.enable_x64(data.X.dtype == np.float64):
            problem = build_problem(
                function, fit.kernel, data.X, data.y, options | {"weights": data.weights}
            )
            *rows, weights = predict_held_out(problem, data.cv)
        outputs = self.model_.outputs
        y, values = (np.asarray(outputs.invert(a)) for a in rows)
        y = rows[0] * np.exp(outputs.center) if self._predicts_counts else y
        means = self._compute_means(values)
        self._calibration = Calibration.from_predictions(y, means, weights, self._predicts_counts)
        return self._calibration

    def predict(self, X: frames.TableLike) -> Float[np.ndarray, "n ..."]:
        """The predictions of y. With the Poisson loss they are expected counts, not logarithms."""
        return self._compute_means(self._evaluate_model(X))

    def predict_interval(
        self, X: frames.TableLike, coverage: float = 0.9
    ) -> tuple[Float[np.ndarray, "n ..."], Float[np.ndarray, "n ..."]]:
        """Lower and upper bounds that contain a new y with probability `coverage`.

        They are the predictions plus quantiles of held-out residuals, from the splits in `cv` or
        `groups` if there are any. The first call refits on those splits. A bound is infinite if
        there are fewer than (1 + coverage)/(1 − coverage) rows.
        """
        predictions = self.predict(X)
        return self._calibrate().compute_interval(predictions, coverage, self._predicts_counts)

    def score(
        self, X: frames.TableLike, y: frames.TableLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """The R² of the predictions at X. Masked entries count as NaN, and so raise."""
        check_row_indices(X, y, sample_weight=sample_weight)
        return super().score(X, arrays.fill_masked(y), arrays.fill_masked(sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
