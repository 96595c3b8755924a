"""`KernelRidgeRegressor`."""

from typing import Any

import numpy as np

from .._kernels.base import KernelLike
from .._models.loss_data import LossLike
from .._models.ridge import fit_ridge
from .._tuning.automatic import AutomaticConfig, Centers, fit_automatically
from .._tuning.dataset import Dataset
from .._tuning.problem import FitFunction
from .._tuning.scaling import StandardisedModel
from .._tuning.splits import CrossValidation
from ._regressor import BaseRegressor


class KernelRidgeRegressor(BaseRegressor):
    """`fit_ridge` as an estimator.

    Args:
        kernel: The kernel, on standardised columns. The default is a Matérn 5/2 whose length
            scales, one a column, are learnt.
        lam: λ, or one for each output. By default each output's is chosen by validation.
        cv: The validation, as in `validation_loss`. By default leave-one-out where it is exact.
        learn_kernel: Whether to learn the parameters of a given kernel too.
        standardize: Whether to bring X's columns and y to unit variance, and center X.
        fit_intercept: Whether to center y.
        centers: "auto" fits up to 50,000 rows exactly, and more with 4,000 centers. None is
            always exact. A count or points are as in `fit_ridge`.
        loss: A loss from `kernels_jax.losses`, or your own, in the units of y. The default is
            squared error.

    Attributes:
        kernel_: The kernel used.
        lam_: The λ used: a number, or an array with one for each of several outputs.
        route_: "exact", or how many centers were used.
        model_: The fit with its scalers; `model_.fit` is in standard units.

    Examples:
        >>> from kernels_jax.sklearn import KernelRidgeRegressor
        >>> X = np.linspace(0, 3, 30)[:, None]
        >>> KernelRidgeRegressor().fit(X, np.sin(X[:, 0])).predict([[1.0]]).round(2)
        array([0.84])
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
        loss: LossLike | None = None,
    ) -> None:
        self.kernel, self.lam, self.cv, self.learn_kernel = kernel, lam, cv, learn_kernel
        self.standardize, self.fit_intercept, self.centers = standardize, fit_intercept, centers
        self.loss = loss

    def _get_fit_function(self) -> tuple[FitFunction, dict[str, Any]]:
        return fit_ridge, {"loss": self.loss}

    def _fit_model(self, data: Dataset, cv: CrossValidation | None) -> StandardisedModel:
        config = AutomaticConfig.from_estimator(self, cv)
        function, options = self._get_fit_function()
        options["lam"] = self.lam
        model = fit_automatically(function, self.kernel, data, options, config)
        lam = np.asarray(model.fit.regularisers["lam"], float)
        self.lam_ = lam if lam.ndim else float(lam)
        return model
