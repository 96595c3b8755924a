"""The file schema: the stored name of every class and field, independent of its Python name.

A line of `RECORDS` is part of the file format. Stored names and the order of fields never change.

- To rename a Python class, change the second argument of its `Record`.
- To rename a Python field, give its `Field` an `attribute`.
- To add a field, append a `Field` with `since=VERSION` and the `default` for older files.
- To add a class, add a `Record`.

The stored names of version 1 are also the names in the pickles of release 0.1.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import losses
from .._kernels import algebra, derived, dot_product, stationary
from .._models.fit import Fit
from .._models.gaussian_process.result import GaussianProcess
from .._operators.expansion import KernelFunction
from .._selection.ard_kernel import ARDAdditiveKernel, CosineBasis
from .._selection.decision import DEFAULT_FDR
from .._selection.laplace import Rows
from .._selection.model import SelectionModel
from .._selection.result import Details, Interaction, Selection
from .._selection.validation import DeferredScores
from .._solvers.termination import Info, StopReason
from .._tables.encoder import NUMBER, ColumnEncoding, TableEncoder
from .._tuning.automatic import InterceptSum
from .._tuning.conformal import Calibration, CalibrationData
from .._tuning.scaling import Scaler, StandardisedModel
from .._tuning.splits import BlockedKFold
from .._tuning.tune import Tuned

VERSION = 2
"""The version that `save` writes. `load` reads this one and all earlier ones."""


class Field(NamedTuple):
    """One stored field.

    Attributes:
        name: The stored name.
        attribute: The Python attribute, if its name differs.
        since: The first version that stores the field.
        default: The value for earlier versions, or a function that computes it from the other
            fields, given as a dictionary by stored name.
        is_optional: Whether an instance may lack the attribute.
        is_derived: Whether the file holds None for it, as `load` computes it from the others.
    """

    name: str
    attribute: str | None = None
    since: int = 1
    default: Any = None
    is_optional: bool = False
    is_derived: bool = False

    @property
    def python_name(self) -> str:
        return self.attribute or self.name


class Record:
    """One stored class. `cls` is "module:name" if importing it needs an optional dependency."""

    def __init__(self, name: str, cls: type | str, *fields: str | Field) -> None:
        self.name, self.cls = name, cls
        self.fields = [Field(field) if isinstance(field, str) else field for field in fields]

    def load_class(self) -> Any:
        return pkgutil.resolve_name(self.cls) if isinstance(self.cls, str) else self.cls

    def get_values(self, instance: object) -> dict[str, Any]:
        """The fields of `instance` by stored name."""
        return {
            field.name: None if field.is_derived else getattr(instance, field.python_name)
            for field in self.fields
            if not field.is_optional or hasattr(instance, field.python_name)
        }

    def build_instance(self, values: Mapping[str, Any], version: int) -> Any:
        """Invert `get_values` for a file of `version`, without the constructor, which would cast.

        Raises:
            KeyError: If a field is missing from `values`.
        """
        attributes = {}
        for field in self.fields:
            if field.since > version:
                default = field.default
                attributes[field.python_name] = default(values) if callable(default) else default
            elif field.name in values or not field.is_optional:
                attributes[field.python_name] = values[field.name]
        cls = self.load_class()
        if issubclass(cls, tuple):
            return cls(**attributes)
        instance = object.__new__(cls)
        vars(instance).update(attributes)
        return instance


def _get_unknown_stop_reason(fields: Mapping[str, Any]) -> Any:
    return 0 * fields["steps"] + int(StopReason.UNKNOWN)


def _create_numeric_encoder(fields: Mapping[str, Any]) -> TableEncoder:
    return TableEncoder(fields["inputs"].center, (NUMBER,) * len(fields["columns"]))


def _build_optional_fields(*names: str) -> list[Field]:
    return [Field(name, is_optional=True) for name in names]


_FUNCTION: tuple[str | Field, ...] = (
    *("kernel", "centers", "coef", "gradient_coef", "point_ndim"),
    Field("column_labels", since=2),
    Field("higher_order_coefs", since=2, default=()),
)
_MODEL: tuple[str | Field, ...] = (
    *("fit", "inputs", "outputs", "columns", Field("width", "column_count"), "names"),
    Field("encoder", since=2, default=_create_numeric_encoder),
)
_ESTIMATOR: tuple[str | Field, ...] = (
    *("kernel", "cv"),
    *_build_optional_fields("model_", "route_", "n_features_in_", "feature_names_in_"),
    *_build_optional_fields("_sklearn_output_config"),
)
_RIDGE_ESTIMATOR: tuple[str | Field, ...] = (
    *_ESTIMATOR,
    *("lam", "learn_kernel", "standardize", "fit_intercept", "centers"),
    *_build_optional_fields("lam_"),
)
_REGRESSOR = Field("loss", since=2), Field("calibration", "_calibration", is_optional=True)
# Release 0.1 held these numbers in its source, and its files depend on them.
_VERSION_1_BASIS = CosineBasis(
    frequency_count=8, saturation_scale=2.5, half_width=0.8, decay_exponent=1.25, linear_weight=0.5
)

RECORDS = (
    # Results.
    Record("KernelFunction", KernelFunction, *_FUNCTION),
    Record(
        "Fit",
        Fit,
        *(*_FUNCTION, "weights", "regularisers", "info"),
        Field("is_float64", since=2, default=lambda fields: fields["coef"].dtype == "float64"),
    ),
    Record(
        "GaussianProcess",
        GaussianProcess,
        *(*_FUNCTION, "weights", "regularisers", "info", "is_float64"),
        *("X", "y", "row_weights", "validity", "solver", "throw"),
        Field("posterior", is_derived=True),
    ),
    Record(
        "Info",
        Info,
        *("converged", "steps", "error", Field("history", "recorded_errors")),
        Field("stop_reason", since=2, default=_get_unknown_stop_reason),
    ),
    Record("Tuned", Tuned, "model", "history"),
    Record(
        "Selection",
        Selection,
        *("indices", "scores", "model", "frequencies"),
        Field("inclusion_probabilities", since=2),
        Field("details", "_details", since=2),
    ),
    Record(
        "SelectionDetails",
        Details,
        *("labels", "kinds", "target_name", "backend", "fdr", "row_count", "interactions"),
        *("rows", "dispersion", "validation"),
    ),
    Record("Interaction", Interaction, "variables", "probability"),
    Record("Rows", Rows, "X", "Y", "weights"),
    Record("ValidationScores", DeferredScores, "scores"),
    Record("Scaler", Scaler, Field("centre", "center"), "scale", Field("knee", "asinh_threshold")),
    Record("Model", StandardisedModel, *_MODEL),
    Record(
        "SelectionModel",
        SelectionModel,
        *_MODEL,
        "family",
        "class_labels",
        "calibration",
        "extension",
    ),
    Record("TableEncoder", TableEncoder, "fill_values", "encodings"),
    Record(
        "ColumnEncoding",
        ColumnEncoding,
        *("kind", "levels", "pooled_levels", "periods", "time_zone", "has_missing_indicator"),
    ),
    # Kernels.
    Record("Constant", algebra.Constant, "value"),
    Record("Sum", algebra.Sum, "left", "right"),
    Record("Product", algebra.Product, "left", "right"),
    Record("Scaled", algebra.Scaled, "kernel", "scale"),
    Record("Negated", algebra.Negated, "kernel"),
    Record("Derivative", derived.Derivative, "kernel", "a", "argnum"),
    Record("Induced", derived.Induced, "kernel", "sample", Field("column_labels", since=2)),
    Record("Linear", dot_product.Linear, "lengthscale"),
    Record("Polynomial", dot_product.Polynomial, "lengthscale", "degree", "offset"),
    Record("Tanh", dot_product.Tanh, "lengthscale", "scale", "offset"),
    Record("Gaussian", stationary.Gaussian, "lengthscale"),
    Record("RationalQuadratic", stationary.RationalQuadratic, "lengthscale", "alpha"),
    Record("Matern12", stationary.Matern12, "lengthscale"),
    Record("Matern32", stationary.Matern32, "lengthscale"),
    Record("Matern52", stationary.Matern52, "lengthscale"),
    Record("Periodic", stationary.Periodic, "lengthscale", "period"),
    Record("TruncatedL1", stationary.TruncatedL1, "lengthscale"),
    Record(
        "Relevance",
        ARDAdditiveKernel,
        "kernel",
        Field("gain", "signal_variance"),
        Field("scale", "inverse_lengthscale"),
        Field("additive", "additive_scale"),
        Field("basis", since=2, default=_VERSION_1_BASIS),
    ),
    Record(
        "CosineBasis",
        CosineBasis,
        *("frequency_count", "saturation_scale", "half_width", "decay_exponent", "linear_weight"),
    ),
    # Estimators.
    Record("BlockedKFold", BlockedKFold, "n_splits", "gap"),
    Record(
        "KernelRidgeRegressor",
        "kernels_jax.sklearn:KernelRidgeRegressor",
        *_RIDGE_ESTIMATOR,
        *_REGRESSOR,
    ),
    Record(
        "CoefficientRegressor",
        "kernels_jax.sklearn:CoefficientRegressor",
        *_RIDGE_ESTIMATOR,
        "q",
        *_REGRESSOR,
    ),
    Record(
        "DerivativePenaltyRegressor",
        "kernels_jax.sklearn:DerivativePenaltyRegressor",
        *_ESTIMATOR,
        *("tau", "nu", "column_groups", "keep", "n_selected"),
        *_build_optional_fields("feature_importances_", "support_"),
        *_REGRESSOR,
        Field("fdr", since=2, default=DEFAULT_FDR),
        Field("family", since=2, default="auto"),
        *_build_optional_fields("inclusion_probabilities_"),
    ),
    Record(
        "KernelClassifier",
        "kernels_jax.sklearn:KernelClassifier",
        *_RIDGE_ESTIMATOR,
        *_build_optional_fields("classes_"),
    ),
    Record("InterceptSum", InterceptSum, "left", "right"),
    Record("Calibration", Calibration, "residuals", "weights"),
    Record("CalibrationData", CalibrationData, "X", "y", "weights", "cv"),
    # Losses.
    Record("SquaredError", losses.SquaredError),
    Record("Huber", losses.Huber, "delta"),
    Record("Quantile", losses.Quantile, "level"),
    Record("Poisson", losses.Poisson),
)

RECORDS_BY_NAME = {record.name: record for record in RECORDS}
_RECORDS_BY_CLASS = {record.cls: record for record in RECORDS}


def find_record(instance: object) -> Record | None:
    """The record of exactly the class of `instance`. A subclass is custom code, and has none."""
    cls = type(instance)
    public_module = cls.__module__.partition("._")[0]
    return _RECORDS_BY_CLASS.get(cls) or _RECORDS_BY_CLASS.get(f"{public_module}:{cls.__name__}")
