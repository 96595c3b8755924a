"""Kernel regression in JAX: fast, matrix-free and differentiable."""

from . import datasets, losses, theory
from ._checks.runtime import ConvergenceError
from ._io.archive import load, save
from ._io.migration import migrate_pickle
from ._kernels.algebra import Constant
from ._kernels.base import Kernel
from ._kernels.derived import Induced, derivative
from ._kernels.dot_product import DotProduct, Linear, Polynomial, Tanh
from ._kernels.function import Batched, Function, Mapped
from ._kernels.radial import Radial
from ._kernels.stationary import (
    Gaussian,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
    TruncatedL1,
)
from ._models.coefficient import fit_coefficient
from ._models.derivative_penalty import fit_derivative_penalty
from ._models.fit import Fit
from ._models.gaussian_process.regression import fit_gaussian_process
from ._models.gaussian_process.result import GaussianProcess
from ._models.gaussian_process.samples import SampleFunctions
from ._models.observations import Observations, fit_observations
from ._models.ridge import fit_ridge, solve
from ._operators.api import gram, matvec
from ._operators.expansion import KernelFunction
from ._operators.integral import IntegralOperator, check_kernel
from ._operators.sampling import DerivativeOperator, GradientOperator, SamplingOperator
from ._selection.result import Selection
from ._selection.select import select_variables
from ._solvers.termination import Info, StopReason
from ._tuning.constraints import constrain, unconstrain
from ._tuning.path import path
from ._tuning.splits import BlockedKFold
from ._tuning.tune import Tuned, tune
from ._tuning.validation import validation_loss

__version__ = "0.1.0"

__all__ = [
    "Batched",
    "BlockedKFold",
    "Constant",
    "ConvergenceError",
    "DerivativeOperator",
    "DotProduct",
    "Fit",
    "Function",
    "Gaussian",
    "GaussianProcess",
    "GradientOperator",
    "Induced",
    "Info",
    "IntegralOperator",
    "Kernel",
    "KernelFunction",
    "Linear",
    "Mapped",
    "Matern12",
    "Matern32",
    "Matern52",
    "Observations",
    "Periodic",
    "Polynomial",
    "Radial",
    "RationalQuadratic",
    "SampleFunctions",
    "SamplingOperator",
    "Selection",
    "StopReason",
    "Tanh",
    "TruncatedL1",
    "Tuned",
    "check_kernel",
    "constrain",
    "datasets",
    "derivative",
    "fit_coefficient",
    "fit_derivative_penalty",
    "fit_gaussian_process",
    "fit_observations",
    "fit_ridge",
    "gram",
    "load",
    "losses",
    "matvec",
    "migrate_pickle",
    "path",
    "save",
    "select_variables",
    "solve",
    "theory",
    "tune",
    "unconstrain",
    "validation_loss",
]
