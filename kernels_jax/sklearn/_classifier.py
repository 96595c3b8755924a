"""`KernelClassifier`."""

from typing import Self

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Shaped
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d

from .. import losses
from .._checks import frames
from .._kernels.base import KernelLike
from .._models.ridge import fit_ridge
from .._tables.labels import check_class_text
from .._tables.reading import find_missing
from .._tuning.automatic import AutomaticConfig, Centers, fit_automatically
from .._tuning.dataset import Dataset, check_row_indices
from .._tuning.scaling import StandardisedModel
from .._tuning.splits import CrossValidation
from ._base import BaseKernelEstimator


class KernelClassifier(ClassifierMixin, BaseKernelEstimator):
    """Kernel logistic regression: `fit_ridge` with the logistic or the softmax loss.

    It takes any labels, and the arguments of `KernelRidgeRegressor` except `loss`. What is not
    given is tuned for held-out log loss, so the probabilities need no separate calibration.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        kernel_: The kernel used, without the intercept's constant.
        lam_: The λ used.
        route_: "exact", or how many centers were used.
        model_: The log-odds, or the logits, with the scaler of X.

    Examples:
        >>> from kernels_jax.sklearn import KernelClassifier
        >>> X, y = np.arange(6.0)[:, None], ["low"] * 3 + ["high"] * 3
        >>> KernelClassifier(kj.Gaussian(), 1e-2).fit(X, y).predict([[0.5], [4.5]]).tolist()
        ['low', 'high']
    """

    def __init__(
        self,
        kernel: KernelLike | None = None,
        lam: float | None = None,
        *,
        cv: CrossValidation | None = None,
        learn_kernel: bool = False,
        standardize: bool = True,
        fit_intercept: bool = True,
        centers: Centers = "auto",
    ) -> None:
        self.kernel, self.lam, self.cv, self.learn_kernel = kernel, lam, cv, learn_kernel
        self.standardize, self.fit_intercept, self.centers = standardize, fit_intercept, centers

    def fit(
        self,
        X: frames.TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit to X and one label for each row. The other arguments are as for the regressors."""
        X, weights = self._read_arguments(X, y, sample_weight, groups)
        labels = column_or_1d(y, warn=True)
        if (rows := np.flatnonzero(find_missing(y))).size:
            raise ValueError(f"y is NaN, missing or masked in row {rows[0]}. Drop those rows.")
        assert_all_finite(labels, input_name="y")
        check_class_text(labels)
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        self._fit_numeric_targets(X, indices, weights, groups)
        return self

    def _fit_model(self, data: Dataset, cv: CrossValidation | None) -> StandardisedModel:
        class_count = len(self.classes_)
        if class_count < 2:
            raise ValueError(f"y has one class, {self.classes_[0]!r}. Pass rows of at least two.")
        loss = losses.Logistic() if class_count == 2 else losses.Softmax(class_count)
        options = {"lam": self.lam, "loss": loss}
        config = AutomaticConfig.from_estimator(self, cv)
        model = fit_automatically(fit_ridge, self.kernel, data, options, config)
        self.lam_ = float(model.fit.regularisers["lam"])
        return model

    def score(
        self, X: frames.TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """The accuracy of the predictions at X."""
        check_row_indices(X, y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)

    def decision_function(self, X: frames.TableLike) -> Float[np.ndarray, "n ..."]:
        """The log-odds of `classes_[1]` for two classes, and else one logit for each class."""
        return self._evaluate_model(X)

    def predict_log_proba(self, X: frames.TableLike) -> Float[np.ndarray, "n classes"]:
        scores = self.decision_function(X)
        logits = scores if scores.ndim == 2 else np.column_stack([np.zeros_like(scores), scores])
        return log_softmax(logits, axis=1)

    def predict_proba(self, X: frames.TableLike) -> Float[np.ndarray, "n classes"]:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: frames.TableLike) -> Shaped[np.ndarray, " n"]:
        indices = self.predict_log_proba(X).argmax(1)
        return self.classes_[indices]
