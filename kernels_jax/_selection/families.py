"""The distributions of y, each with its canonical link, and y in the form that they take."""

from typing import Any, Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from .. import losses
from .._checks import arrays, frames
from .._module import is_traced
from .._tables.labels import check_class_text, index_labels
from .._tables.reading import as_array, read_column, read_table
from .table import Family

_MAX_SMALLEST_COUNT, _MIN_COUNT_SKEWNESS = 2, 0.25
"""Whole numbers are counts if the smallest is at most this, and their skewness at least this.

Ratings and rounded measurements usually fail one of the two tests."""

_MAX_CLASSES_PER_ROW = 0.5

_MIN_MEAN = 1e-12
"""Probabilities and rates are at least this in a logarithm or a divisor."""

_LOSSES = {"binomial": losses.Logistic(), "poisson": losses.Poisson()}


def compute_mean(family: Family, latent: Float[arrays.NumericArray, "..."]) -> Any:
    """The inverse link."""
    xp: Any = jnp if is_traced(latent) else np
    match family:
        case "binomial":
            return xp.exp(-xp.logaddexp(0, -latent))
        case "poisson":
            return xp.exp(latent)
        case "multinomial":
            odds = xp.exp(latent - latent.max(-1, keepdims=True))
            return odds / odds.sum(-1, keepdims=True)
    return latent


def compute_link(family: Family, mean: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    if family == "gaussian":
        return mean
    if family == "binomial":
        complement = np.maximum(1 - mean, _MIN_MEAN)
        mean = mean / complement
    return np.log(np.maximum(mean, _MIN_MEAN))


def compute_variance(family: Family, mean: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """The variance of y at unit dispersion. The multinomial's is this diagonal minus mean·meanᵀ."""
    if family == "gaussian":
        return np.ones_like(mean)
    if family == "binomial":
        mean = mean * (1 - mean)
    return np.maximum(mean, _MIN_MEAN)


def compute_deviance(
    family: Family, Y: Float[np.ndarray, "n t"], mean: Float[np.ndarray, "*rows t"]
) -> Float[np.ndarray, " n"]:
    """Twice the log-likelihood that each row loses against a perfect prediction."""
    if family == "gaussian":
        return np.square(Y - mean).sum(1)

    def compute_divergence(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        ratios = np.maximum(a, _MIN_MEAN) / np.maximum(b, _MIN_MEAN)
        terms = a * np.log(ratios)
        return 2 * (terms - a + b).sum(1)

    complement = compute_divergence(1 - Y, 1 - mean) if family == "binomial" else 0
    return compute_divergence(Y, mean) + complement


def create_loss(family: Family, output_count: int) -> losses.Loss | None:
    """The negative log-likelihood for `fit_ridge`; None for the squared error."""
    return losses.Softmax(output_count) if family == "multinomial" else _LOSSES.get(family)


class Target(NamedTuple):
    """y as numbers: 0 and 1 for two classes, and one indicator for each class of a multinomial.

    Attributes:
        classes: The sorted labels; None unless y holds classes.
    """

    values: Float[np.ndarray, "n ..."]
    family: Family
    classes: Shaped[np.ndarray, " classes"] | None = None


def _infer_family(y: Float[np.ndarray, " n"], weights: Float[np.ndarray, " n"]) -> Family:
    y, weights = y[weights > 0], weights[weights > 0]
    if not np.isfinite(y).all():
        return "gaussian"
    if len(np.unique(y)) == 2:
        return "binomial"
    if (y % 1).any() or not 0 <= y.min() <= _MAX_SMALLEST_COUNT:
        return "gaussian"
    deviations = y - np.average(y, weights=weights)
    variance, third_moment = (np.average(deviations**p, weights=weights) for p in (2, 3))
    return "poisson" if third_moment > _MIN_COUNT_SKEWNESS * variance**1.5 else "gaussian"


def _read_classes(labels: Any, family: Family | Literal["auto"], weights: np.ndarray) -> Target:
    classes, indices = index_labels("y", labels, weights)
    count, row_count = len(classes), np.count_nonzero(weights)
    if count < 2 or (family == "binomial" and count > 2):
        raise ValueError(
            f"y has the classes {classes[:10].tolist()}, but family={family!r} needs "
            + ("two. Pass family='multinomial'." if count > 2 else "at least two.")
        )
    if count > max(2, _MAX_CLASSES_PER_ROW * row_count):
        raise ValueError(
            f"y has {count} distinct labels in {row_count} rows, such as {classes[:3].tolist()}. "
            "Pass classes that repeat, or numbers with family='gaussian'."
        )
    if count == 2:
        return Target(indices.astype(np.float64), "binomial", classes)
    return Target(np.eye(count)[indices], "multinomial", classes)


def _read_numbers(y: frames.TableLike, family: Family, weights: np.ndarray) -> Target:
    values = np.asarray(arrays.check_row_count("y", y, len(weights)), np.float64)
    if family == "multinomial":
        raise ValueError(
            f"y has shape {values.shape}, but family='multinomial' takes one label a row. For "
            "one-hot rows, pass y.argmax(1)."
        )
    if (loss := _LOSSES.get(family)) is not None:
        used = values[weights > 0]
        if (invalid := used[np.isfinite(used) & ~loss.is_valid_target(used)]).size:
            raise ValueError(
                f"y holds {invalid[0]:g}, but family={family!r} takes "
                f"{loss.target_description}. Correct y, or pass another family."
            )
    return Target(values, family)


def read_target(
    y: frames.TableLike, family: Family | Literal["auto"], weights: Float[np.ndarray, " n"]
) -> Target:
    """Check y against `family`, or infer the family."""
    if family not in ("auto", *(names := get_args(Family.__value__))):
        raise ValueError(f"family must be 'auto' or one of {names}, but is {family!r}.")
    array = np.asarray(as_array("y", y))
    if array.shape not in (weights.shape, (len(weights), 1)):
        return _read_numbers(y, "gaussian" if family == "auto" else family, weights)
    vector, is_frame = array.ravel(), frames.get_native_labels(y) is not None
    (column_type,) = read_table("y", y).types if is_frame else [read_column("y", y)[1]]
    if column_type.kind == "text":
        check_class_text(vector)
    if family == "multinomial" or (column_type.has_levels and family in ("auto", "binomial")):
        return _read_classes(vector, family, weights)
    numbers = _read_numbers(y, "gaussian", weights).values
    inferred = _infer_family(numbers.ravel(), weights)
    if inferred != "binomial" or family not in ("auto", "binomial"):
        return _read_numbers(numbers, inferred if family == "auto" else family, weights)
    labels = vector.astype(bool) if column_type.kind == "boolean" else vector
    target = _read_classes(labels, family, weights)
    return target._replace(values=target.values.reshape(array.shape))
