"""`CoefficientRegressor`."""

from typing import Any

from .._kernels.base import KernelLike
from .._models.coefficient import fit_coefficient
from .._models.loss_data import LossLike
from .._tuning.automatic import Centers
from .._tuning.problem import FitFunction
from .._tuning.splits import CrossValidation
from ._ridge import KernelRidgeRegressor


class CoefficientRegressor(KernelRidgeRegressor):
    """`fit_coefficient` as an estimator, for any kernel.

    It takes the exponent `q` of the penalty, and the arguments of `KernelRidgeRegressor`.
    """

    def __init__(
        self,
        kernel: KernelLike | None = None,
        lam: float | None = None,
        *,
        q: float = 2,
        cv: CrossValidation | None = None,
        learn_kernel: bool = False,
        standardize: bool = True,
        fit_intercept: bool = True,
        centers: Centers = "auto",
        loss: LossLike | None = None,
    ) -> None:
        super().__init__(
            kernel,
            lam,
            cv=cv,
            learn_kernel=learn_kernel,
            standardize=standardize,
            fit_intercept=fit_intercept,
            centers=centers,
            loss=loss,
        )
        self.q = q

    def _get_fit_function(self) -> tuple[FitFunction, dict[str, Any]]:
        return fit_coefficient, {"q": self.q, "loss": self.loss}
