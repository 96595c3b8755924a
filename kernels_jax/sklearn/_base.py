"""What the estimators share: input validation, precision, splits by group and nested parameters."""

import numbers
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._checks import arrays, frames
from .._kernels.base import Kernel, KernelLike
from .._tables.encoder import EncoderOptions
from .._tables.reading import get_precision
from .._tuning.automatic import InterceptSum
from .._tuning.dataset import Dataset, as_table, check_row_indices, read_weights, validate_dataset
from .._tuning.fit_strategy import describe_route
from .._tuning.row_groups import RowGroups, split_by_groups
from .._tuning.scaling import StandardisedModel
from .._tuning.splits import CrossValidation
from ._kernel_parameters import SEPARATOR, get_nested_parameters, replace_nested_parameter

_FLOAT_DTYPES = (np.float64, np.float32)


def _is_numeric_array(X: frames.TableLike) -> bool:
    """Whether scikit-learn validates X. It also words the errors for empty and sparse input."""
    if frames.get_native_labels(X) is not None:
        return False
    return X is None or hasattr(X, "toarray") or np.asarray(X).dtype.kind not in "OUSMm"


def _rename_mixed_labels(X: frames.TableLike) -> frames.TableLike:
    """scikit-learn rejects column labels of which only some are strings."""
    kinds = {isinstance(label, str) for label in frames.get_native_labels(X) or ()}
    return X.set_axis(frames.get_column_labels(X), axis=1) if len(kinds) > 1 else X


class BaseKernelEstimator(BaseEstimator):
    kernel: KernelLike | None
    cv: CrossValidation | None
    model_: StandardisedModel

    def _fit_model(self, data: Dataset, cv: CrossValidation | None) -> StandardisedModel:
        """Fit in `data.dtype`, and set the fitted attributes of the subclass."""
        raise NotImplementedError

    def _validate_table(self, X: frames.TableLike, *, reset: bool) -> frames.TableLike:
        """Record or check the number and the names of the columns."""
        X = arrays.fill_masked(X)
        if _is_numeric_array(X):
            # The encoder checks finiteness, in the rows of nonzero weight.
            return validate_data(self, X, reset=reset, dtype=_FLOAT_DTYPES, ensure_all_finite=False)
        X = as_table(X)
        validate_data(self, _rename_mixed_labels(X), reset=reset, skip_check_array=True)
        return X

    def _read_arguments(
        self,
        X: frames.TableLike,
        y: frames.TableLike,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
    ) -> tuple[frames.TableLike, Float[np.ndarray, " n"]]:
        """The validated table, and the weight of each row."""
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        check_row_indices(X, y, sample_weight=sample_weight, groups=groups)
        X = self._validate_table(X, reset=True)
        if isinstance(sample_weight, numbers.Real) or getattr(sample_weight, "shape", None) == ():
            sample_weight = np.full(len(X), sample_weight)
        return X, read_weights("sample_weight", sample_weight, len(X))

    def _fit_numeric_targets(
        self,
        X: frames.TableLike,
        y: frames.TableLike,
        weights: Float[np.ndarray, " n"],
        groups: ArrayLike | None,
    ) -> tuple[Dataset, CrossValidation | None]:
        """Set `model_`, and return the checked data and its validation splits."""
        # A given kernel may depend on the position and the meaning of each numeric column.
        options = EncoderOptions() if self.kernel is None else EncoderOptions(False, "text")
        data = validate_dataset(X, y, weights, options=options)
        cv = split_by_groups(self.cv, data, RowGroups(groups, "groups"))
        cv = list(cv) if isinstance(cv, Iterator) else cv
        with jax.enable_x64(data.dtype == np.float64):
            self._store_model(self._fit_model(data, cv))
        return data, cv

    def _store_model(self, model: StandardisedModel) -> None:
        # In NumPy the model keeps its precision when x64 is off, and pickles anywhere.
        self.model_ = jax.device_get(model)
        self.route_ = describe_route(self.model_.fit)

    def _evaluate_model(self, X: frames.TableLike) -> Float[np.ndarray, "n ..."]:
        X = self._validate_table(self._prepare_table(X), reset=False)
        return np.asarray(self.model_(X), np.result_type(get_precision(X), self.model_.fit.coef))

    def _prepare_table(self, X: frames.TableLike) -> frames.TableLike:
        """Handle what scikit-learn ignores: masks, and column labels that are not strings."""
        check_is_fitted(self)
        X = arrays.fill_masked(X)
        is_list = isinstance(X, list | tuple)
        has_only_string_labels = all(isinstance(c, str) for c in frames.get_native_labels(X) or ())
        if has_only_string_labels and hasattr(self, "feature_names_in_") and not is_list:
            return X
        return _rename_mixed_labels(frames.align_frame("X", X, self.model_.names))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def kernel_(self) -> Kernel:
        kernel = self.model_.fit.kernel
        return kernel.left if isinstance(kernel, InterceptSum) else kernel

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With `deep`, also the fields of the kernel, such as `kernel__lengthscale`."""
        nested = get_nested_parameters("kernel", self.kernel) if deep else {}
        return super().get_params(deep) | nested

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A field of the kernel is set on a copy, since kernels are immutable."""
        nested_names = sorted(name for name in params if name.startswith("kernel" + SEPARATOR))
        super().set_params(**{k: v for k, v in params.items() if k not in nested_names})
        for name in nested_names:
            if name not in (valid := get_nested_parameters("kernel", self.kernel)):
                raise ValueError(
                    f"Invalid parameter {name!r} for kernel={self.kernel!r:.60}. Its parameters "
                    f"are {sorted(valid)}; pass a kernel that has the field."
                )
            keys = name.split(SEPARATOR)[1:]
            self.kernel = replace_nested_parameter(self.kernel, keys, params[name])
        return self
