"""scikit-learn estimators. By default they standardise, center and tune themselves.

They compute in float32 for float32 input and in float64 otherwise, whatever JAX's setting.
"""

from .._checks.extras import require_extra

with require_extra("sklearn"):
    from ._classifier import KernelClassifier
    from ._coefficient import CoefficientRegressor
    from ._derivative_penalty import DerivativePenaltyRegressor
    from ._ridge import KernelRidgeRegressor

__all__ = [
    "CoefficientRegressor",
    "DerivativePenaltyRegressor",
    "KernelClassifier",
    "KernelRidgeRegressor",
]
