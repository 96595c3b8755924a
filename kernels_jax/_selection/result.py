"""The result of `select_variables`, as text and as a data frame."""

import dataclasses
import functools
import importlib.util
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Float, Int

from .._checks.frames import Label
from .._tuning.scaling import StandardisedModel
from .effects import Contrast, PartialDependence, format_number
from .laplace import Rows
from .model import SelectionModel
from .validation import DeferredScores

_MAX_PRINTED_COLUMNS, _MAX_PRINTED_OTHERS = 20, 5

_MIN_PRINTED_PROBABILITY = 0.1
"""A column that is not selected is printed if its inclusion probability is at least this."""

_BACKENDS = ("pandas", "polars", "pyarrow")


class Interaction(NamedTuple):
    """Variables that act jointly. Each is the indices of one column, or of a group of them."""

    variables: tuple[tuple[int, ...], ...]
    probability: float


class Details(NamedTuple):
    """What a report needs beside the model.

    Attributes:
        labels: The label of each column; None for an array.
        kinds: How each column was read.
        target_name: The name of y, if it had one.
        backend: The library of X, if it was a data frame.
        fdr: The false discovery rate; None if `n_selected` decided.
        row_count: The number of rows of nonzero weight.
        rows: A sample of the model's training rows.
    """

    labels: tuple[Label, ...] | None
    kinds: tuple[str, ...]
    target_name: str | None
    backend: str | None
    fdr: float | None
    row_count: int
    interactions: tuple[Interaction, ...]
    rows: Rows
    dispersion: float
    validation: DeferredScores


def _format_table(columns: dict[str, list[str]], left_aligned: tuple[str, ...]) -> list[str]:
    padded = []
    for header, cells in columns.items():
        width = max(map(len, [header, *cells]))
        pad = str.ljust if header in left_aligned else str.rjust
        padded.append([pad(cell, width) for cell in [header, *cells]])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _format_list(title: str, items: list[str]) -> list[str]:
    extra = len(items) - _MAX_PRINTED_OTHERS
    text = ", ".join(items[:_MAX_PRINTED_OTHERS]) + f" and {extra} more" * (extra > 0)
    return [f"{title}: {text}"] if items else []


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The variables that y depends on. Print it for a report.

    Attributes:
        indices: The selected columns, in ascending order.
        scores: For every column, its effect size with x and y standardised: the model's derivative
            norm ‖∂ₐf‖ₙ, or a finite difference for a binary, categorical or datetime column. It is
            zero for a column that was not selected.
        model: Predicts y in the original units. It has `predict`, `predict_proba` and
            `predict_interval`, and calling it gives the mean of y.
        frequencies: For every column, the fraction of resamples that selected it; or None.
        inclusion_probabilities: For every column, the posterior probability that y depends on it.
    """

    indices: Int[np.ndarray, " k"]
    scores: Float[np.ndarray, " d"]
    model: StandardisedModel
    frequencies: Float[np.ndarray, " d"] | None = None
    inclusion_probabilities: Float[np.ndarray, " d"] | None = None
    _details: Details | None = None

    def get_details(self) -> Details:
        if self._details is None:
            raise ValueError(
                "This selection is from release 0.1, which kept only its columns, scores and "
                "model. Run select_variables again."
            )
        return self._details

    @property
    def all_names(self) -> list[Label]:
        """The name of every column: a data frame's own label, or x0, x1 and so on."""
        labels = self.model.names if self._details is None else self._details.labels
        return list(labels or (f"x{a}" for a in range(len(self.scores))))

    @property
    def names(self) -> list[Label]:
        """The names of the selected columns."""
        names = self.all_names
        return [names[a] for a in self.indices]

    @property
    def interactions(self) -> dict[tuple[Label, ...], float]:
        """The probability of each tuple of selected variables that probably act jointly.

        The most probable comes first. A group of columns appears as the tuple of their names.
        """
        names = self.all_names
        get_name = lambda group: tuple(names[a] for a in group) if group[1:] else names[group[0]]
        return {
            tuple(map(get_name, variables)): probability
            for variables, probability in self.get_details().interactions
        }

    @property
    def cv_score(self) -> float:
        """The R² of the whole procedure, selection included, by cross-validation.

        For classes and counts it is the fraction of deviance explained. The first use of this,
        `baseline_score`, `print` or `save` repeats the selection on each fold.
        """
        return self.get_details().validation.scores[0]

    @property
    def baseline_score(self) -> float:
        """`cv_score` of a linear model of all columns, with a ridge penalty, on the same folds."""
        return self.get_details().validation.scores[1]

    def create_partial_dependence(self) -> PartialDependence:
        details = self.get_details()
        assert isinstance(self.model, SelectionModel)
        return PartialDependence(self.model, details.rows, details.dispersion)

    @functools.cached_property
    def _contrasts(self) -> dict[int, Contrast]:
        dependence = self.create_partial_dependence()
        return {a: dependence.compute_contrast(a) for a in self.indices.tolist()}

    def to_frame(self, backend: str | None = None) -> Any:
        """One row for each column of X, in their order. In pandas, `name` is the index.

        `effect` is the change in the mean prediction, in the units of y or as a probability,
        between the two values in `contrast`.

        Args:
            backend: "pandas", "polars" or "pyarrow". By default the library of X, or else the
                first of these that is installed.
        """
        details, names = self.get_details(), self.all_names
        installed = (
            name
            for name in (details.backend, *_BACKENDS)
            if name and importlib.util.find_spec(name)
        )
        if (backend := backend or next(installed, None)) not in _BACKENDS:
            raise ValueError(f"backend must be one of {_BACKENDS}, installed, but is {backend!r}.")
        contrasts = [self._contrasts.get(a, Contrast(0.0, "")) for a in range(len(names))]
        columns = {
            "name": names if backend == "pandas" else list(map(str, names)),
            "kind": list(details.kinds),
            "selected": np.isin(np.arange(len(names)), self.indices),
            "inclusion_probability": self.inclusion_probabilities,
            "score": self.scores,
            "effect": [contrast.effect for contrast in contrasts],
            "contrast": [contrast.description for contrast in contrasts],
        }
        if self.frequencies is not None:
            columns["frequency"] = self.frequencies
        frame = nw.from_dict(columns, backend=backend)  # type: ignore[arg-type]
        return nw.maybe_set_index(frame, "name").to_native()

    def _format_selected(self, names: list[str]) -> list[str]:
        order = self.indices[np.argsort(-self.scores[self.indices])][:_MAX_PRINTED_COLUMNS]
        format_numbers = lambda values, spec: [format(values[a], spec) for a in order]
        columns = {"column": list(map(str, order)), "name": [names[a] for a in order]}
        if self.inclusion_probabilities is not None:
            columns["probability"] = format_numbers(self.inclusion_probabilities, ".3f")
        columns["score"] = format_numbers(self.scores, ".3f")
        if self.frequencies is not None:
            columns["frequency"] = format_numbers(self.frequencies, ".2f")
        if self._details is not None:
            columns["effect"] = [format_number(self._contrasts[a].effect, "+") for a in order]
            columns["contrast"] = [self._contrasts[a].description for a in order]
        extra = len(self.indices) - len(order)
        return _format_table(columns, ("name", "contrast")) + [f"and {extra} more"] * (extra > 0)

    def _format_details(self, details: Details, names: list[str]) -> list[str]:
        assert isinstance(self.model, SelectionModel) and self.inclusion_probabilities is not None
        probabilities, model = self.inclusion_probabilities, self.model
        others = [
            f"{names[a]} ({probabilities[a]:.2f})"
            for a in np.argsort(-probabilities, stable=True)
            if probabilities[a] >= _MIN_PRINTED_PROBABILITY and a not in self.indices
        ]
        terms = [f"{' × '.join(map(str, key))} ({p:.2f})" for key, p in self.interactions.items()]
        identifiers = [names[a] for a, kind in enumerate(details.kinds) if kind == "identifier"]
        extended = model.extension.columns if model.extension else ()
        added = [names[a] for a in extended if a not in model.columns]
        metric = "R²" if model.family == "gaussian" else "deviance explained"
        outcome = (
            f", effects on P({details.target_name or 'y'} = {model.class_labels[1]})"
            * (model.family == "binomial")
            if model.class_labels
            else ""
        )
        return [
            *_format_list("Interactions", terms),
            *_format_list("Not selected", others),
            *_format_list("Not selected, but read by the model where given", added),
            *_format_list("Identifiers, left out", identifiers),
            f"Family: {model.family}{outcome}; {details.row_count:,} rows",
            f"Cross-validated {metric}: {self.cv_score:.3f}; "
            f"linear baseline {self.baseline_score:.3f}",
        ]

    def __repr__(self) -> str:
        names, details = list(map(str, self.all_names)), self._details
        title = f"{len(self.indices)} of {len(names)} variables selected"
        if details is not None and details.fdr is not None:
            title += f" at fdr={details.fdr:g}"
        lines = (
            [title, *self._format_selected(names)]
            if len(self.indices)
            else [f"{title}: the model predicts the mean"]
        )
        return "\n".join(lines + ([] if details is None else self._format_details(details, names)))
