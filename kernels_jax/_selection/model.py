"""The model of a selection: means, class probabilities and prediction intervals."""

import equinox as eqx
import numpy as np
from jaxtyping import Float, Shaped

from .._checks import arrays, frames
from .._tuning.conformal import Calibration
from .._tuning.scaling import StandardisedModel
from .families import compute_mean
from .table import Family


class SelectionModel(StandardisedModel):
    """Predicts y from a table of all columns, or from a data frame of the selected ones.

    Calling it gives the mean of y. For two classes that are not numbers this is the probability of
    the second, and for more classes the probability of each. `fit` is on the scale of the link.

    Attributes:
        family: The distribution of y.
        class_labels: `classes`, as a tuple.
        calibration: The held-out residuals of the Gaussian and Poisson families.
        extension: For classes, a model that also reads correlated columns, if it predicts better.
            It makes the predictions for a table that has those columns.
    """

    family: Family = eqx.field(static=True)
    class_labels: tuple[str | float, ...] | None = eqx.field(static=True)
    calibration: Calibration | None
    extension: "SelectionModel | None" = None

    @property
    def classes(self) -> Shaped[np.ndarray, " classes"] | None:
        """The labels of y, in the order of the columns of `predict_proba`; or None."""
        return None if self.class_labels is None else np.array(self.class_labels)

    def _has_columns(self, X: frames.TableLike) -> bool:
        labels = frames.get_point_labels(X)
        if labels is None or self.names is None:
            return True
        return {self.names[a] for a in self.columns}.issubset(labels)

    def _compute_mean(self, X: frames.TableLike) -> arrays.NumericArray:
        extension = self.extension
        model = extension if extension is not None and extension._has_columns(X) else self
        return compute_mean(self.family, model.evaluate_fit(model.standardise_points(X)))

    def __call__(self, X: frames.TableLike) -> arrays.NumericArray:
        return self.outputs.invert(self._compute_mean(X))

    def predict(self, X: frames.TableLike) -> Shaped[arrays.NumericArray, "n ..."]:
        """The most probable class if y holds classes, and else the mean of y."""
        return self(X) if self.classes is None else self.classes[self.predict_proba(X).argmax(-1)]

    def predict_proba(self, X: frames.TableLike) -> Float[arrays.NumericArray, "n classes"]:
        """The probability of each class."""
        if self.family not in ("binomial", "multinomial"):
            raise ValueError(
                f"predict_proba needs classes, but family is {self.family!r}. Call "
                "predict_interval, or select with family='multinomial'."
            )
        mean = self._compute_mean(X)
        if self.family == "multinomial":
            return mean
        mean = mean[..., 0] if self.fit.coef.shape[1:] == (1,) else mean
        return mean.__array_namespace__().stack([1 - mean, mean], axis=-1)

    def predict_interval(
        self, X: frames.TableLike, coverage: float = 0.9
    ) -> tuple[Float[np.ndarray, "n ..."], Float[np.ndarray, "n ..."]]:
        """Lower and upper bounds that contain a new y with probability `coverage`.

        They are the means plus quantiles of held-out residuals, which for counts are Pearson's.
        """
        if self.calibration is None:
            raise ValueError(
                f"predict_interval needs numbers, but family is {self.family!r}. Call "
                "predict_proba, or select with family='gaussian'."
            )
        are_counts = self.family == "poisson"
        return self.calibration.compute_interval(np.asarray(self(X)), coverage, are_counts)
