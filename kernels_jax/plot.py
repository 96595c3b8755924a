"""Plots. Each draws on the Axes that it is given, or on new ones, and returns them."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
from jax.typing import ArrayLike

from ._checks import arrays, frames
from ._checks.extras import require_extra
from ._models.fit import Fit
from ._selection.effects import PartialDependence, format_value
from ._selection.grids import Grid
from ._selection.result import Selection
from ._tuning.conformal import check_coverage
from ._tuning.tune import Tuned

with require_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

__all__ = [
    "convergence",
    "effects",
    "interactions",
    "interval",
    "scores",
    "tau_path",
    "validation_curve",
]

_FIGURE_INCHES = (6, 3.6)
_GRID_SIZE = 400

_PANEL_INCHES, _MAX_PANEL_COLUMNS = (3.4, 2.8), 3

_MIN_CYCLE_RANGE = 0.2
"""A cycle of a datetime is drawn if its range is at least this fraction of the largest one's."""

_MAX_RUG_POINTS = 300

_DODGE_WIDTH = 0.5
"""The points of several outputs at one level are spread over this width."""

_MAX_HORIZONTAL_CHARACTERS, _MAX_LABELLED_LEVELS = 30, 25
"""The labels of levels are rotated if they are longer in total, and thinned if there are more."""

_MAX_LEVEL_CURVES = 6
"""An interaction with a variable of more levels is a heat map."""

_FIXED_POSITION = 0.75
"""Where on its grid a third variable of an interaction is held."""


class _IntervalPredictor(Protocol):
    def predict(self, X: np.ndarray, /) -> np.ndarray: ...

    def predict_interval(
        self, X: np.ndarray, coverage: float, /
    ) -> tuple[np.ndarray, np.ndarray]: ...


def _get_axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=_FIGURE_INCHES, layout="constrained")[1] if ax is None else ax


def _escape_text(text: object) -> str:
    """Matplotlib would parse the text between two dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def _add_legend(
    ax: Axes, lines: Iterable[Artist], labels: Iterable[str], title: str | None = None
) -> None:
    """Beside the Axes, where it hides no data."""
    ax.legend(lines, labels, title=title, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def interval(
    estimator: _IntervalPredictor,
    X: ArrayLike,
    y: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    coverage: float = 0.9,
) -> Axes:
    """A regressor of one column over the range of X, its prediction interval, and the points y."""
    x = np.asarray(arrays.as_point_array("X", X), np.float64)
    if x.shape[1:] != (1,):
        raise ValueError(f"X has shape {x.shape}, but this plot takes one column.")
    grid = np.linspace(np.nanmin(x), np.nanmax(x), _GRID_SIZE)
    with warnings.catch_warnings():
        # One column cannot be in the wrong order.
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        predictions = estimator.predict(grid[:, None])
        bounds = estimator.predict_interval(grid[:, None], coverage)
    if predictions.size != grid.size:
        raise ValueError(f"estimator has {predictions[0].size} outputs, but this plot takes one.")
    ax, labels = _get_axes(ax), frames.get_column_labels(X) or (getattr(X, "name", None) or "x",)
    if y is not None:
        ax.scatter(
            x, arrays.check_row_count("y", y, len(x)), s=8, color="0.45", linewidths=0, label="data"
        )
    (line,) = ax.plot(grid, predictions.ravel(), label="fit")
    options = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
    ax.fill_between(grid, *map(np.ravel, bounds), label=f"{100 * coverage:g}% interval", **options)  # type: ignore[arg-type]
    ax.set(xlabel=_escape_text(labels[0]), ylabel=_escape_text(getattr(y, "name", None) or "y"))
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    return ax


def scores(selection: Selection, ax: Axes | None = None, *, top: int = 20) -> Axes:
    """A bar chart of the `top` largest scores of the selected variables."""
    ax, selected = _get_axes(ax), selection.indices
    order = selected[np.argsort(-selection.scores[selected])][:top]
    ax.barh(range(len(order)), selection.scores[order])
    ax.set_yticks(range(len(order)), [_escape_text(selection.all_names[a]) for a in order])
    ax.invert_yaxis()
    ax.set(xlabel="score, in standard units", xlim=(0, None))
    ax.set_title(f"{len(selected)} of {len(selection.scores)} variables selected")
    return ax


def _get_panels(axes: Axes | Iterable[Axes] | None, count: int, empty_message: str) -> np.ndarray:
    """A vector of `count` Axes, or one that shows `empty_message`."""
    size = max(count, 1)
    if axes is None:
        row_count = -(-size // _MAX_PANEL_COLUMNS)
        shape = row_count, -(-size // row_count)
        figure = plt.figure(
            figsize=tuple(np.multiply(_PANEL_INCHES, shape[::-1])), layout="constrained"
        )
        axes = [figure.add_subplot(*shape, index + 1) for index in range(size)]
    panels = np.ravel(np.array(axes, object))[:size]
    if len(panels) < size:
        raise ValueError(
            f"axes has {len(panels)} Axes, but this plot needs {size}. Pass more, or lower top."
        )
    if not count:
        panels[0].text(0.5, 0.5, empty_message, ha="center", transform=panels[0].transAxes)
        panels[0].set_axis_off()
    return panels


def _describe_outcome(selection: Selection, dependence: PartialDependence) -> str:
    name, model = selection.get_details().target_name or "y", dependence.model
    if model.family == "binomial" and model.class_labels:
        return _escape_text(f"P({name} = {model.class_labels[1]})")
    return _escape_text(f"P({name})" if model.family == "multinomial" else f"mean {name}")


def _label_axis(ax: Axes, direction: str, name: object, grid: Grid) -> np.ndarray:
    """Label the axis "x" or "y", and return the coordinates of the grid's values on it."""
    axis = ax.xaxis if direction == "x" else ax.yaxis
    axis.set_label_text(_escape_text(f"{name}{grid.suffix}"))
    if grid.values.dtype.kind == "M":
        axis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=6))
        axis.set_major_formatter(ConciseDateFormatter(locator))
    if not grid.has_levels:
        return grid.values
    positions = np.arange(len(grid.values))
    shown = positions[:: 1 + len(positions) // _MAX_LABELLED_LEVELS]
    axis.set_ticks(shown, list(map(_escape_text, grid.values[shown])))
    if direction == "x" and sum(map(len, grid.values)) > _MAX_HORIZONTAL_CHARACTERS:
        plt.setp(axis.get_ticklabels(), rotation=45, ha="right", rotation_mode="anchor")
    ax.set(**{f"{direction}lim": (-0.5, len(positions) - 0.5)})
    return positions


def _select_grids(dependence: PartialDependence, column: int) -> list[Grid]:
    """The grids of a column on which the model varies noticeably, the largest variation first."""
    grids = dependence.build_grids(column)
    if len(grids) == 1:
        return grids
    ranges = np.array([np.ptp(dependence.compute_curve(grid), axis=0).max() for grid in grids])
    return [grids[i] for i in np.argsort(-ranges) if ranges[i] >= _MIN_CYCLE_RANGE * ranges.max()]


def effects(
    selection: Selection,
    axes: Axes | Iterable[Axes] | None = None,
    *,
    top: int = 9,
    coverage: float = 0.9,
) -> np.ndarray:
    """The partial dependence of y on each of the `top` selected variables, in their own units.

    The band is a pointwise credible interval, given the selected variables. A datetime has one
    panel for each cycle that matters. New panels share their vertical axis.

    Returns:
        A vector of Axes, in descending order of score.
    """
    check_coverage(coverage)
    dependence, selected = selection.create_partial_dependence(), selection.indices
    order = selected[np.argsort(-selection.scores[selected])][: arrays.check_integer("top", top)]
    entries = [(a, grid) for a in order.tolist() for grid in _select_grids(dependence, a)]
    panels = _get_panels(axes, len(entries), "no variable selected")
    names = list(map(_escape_text, dependence.output_names))
    for ax, (column, grid) in zip(panels, entries, strict=False):
        x = _label_axis(ax, "x", selection.all_names[column], grid)
        curves = dependence.compute_curve(grid)
        lower, upper = dependence.compute_band(grid, curves, coverage)
        for output, name in enumerate(names):
            style = "o" if grid.has_levels else "-"
            offset = _DODGE_WIDTH * ((output + 0.5) / len(names) - 0.5)
            points = x + offset if grid.has_levels else x
            (line,) = ax.plot(points, curves[:, output], style, markersize=4, label=name)
            bounds = points, lower[:, output], upper[:, output]
            if grid.has_levels:
                ax.vlines(*bounds, color=line.get_color(), alpha=0.35, linewidth=5)
            else:
                ax.fill_between(*bounds, color=line.get_color(), alpha=0.2, linewidth=0)
        if grid.frequencies is None:
            values = dependence.get_observed_values(column)
            values = values[(values >= x[0]) & (values <= x[-1])]
            rug = values[:: 1 + len(values) // _MAX_RUG_POINTS]
            ax.scatter(
                rug,
                0 * rug,
                marker="|",
                color="0.3",
                alpha=0.4,
                linewidths=0.6,
                transform=ax.get_xaxis_transform(),
            )
        ax.set_ylabel(_describe_outcome(selection, dependence))
        if axes is None and ax is not panels[0]:
            ax.sharey(panels[0])
    if entries and len(names) > 1:
        _add_legend(panels[-1], panels[-1].lines[-len(names) :], names)
    return panels


def interactions(
    selection: Selection, axes: Axes | Iterable[Axes] | None = None, *, top: int = 6
) -> np.ndarray:
    """The joint partial dependence for each of the `top` entries of `selection.interactions`.

    It is a heat map, or one curve for each level of a variable that has few. A third variable is
    held at the value in the title. Of several outputs, the one that varies most is drawn.

    Returns:
        A vector of Axes, in descending order of probability.
    """
    dependence, names = selection.create_partial_dependence(), selection.all_names
    terms = selection.get_details().interactions[: arrays.check_integer("top", top)]
    panels = _get_panels(axes, len(terms), "no interaction found")
    for ax, (variables, probability) in zip(panels, terms, strict=False):
        # A group is represented by its column of highest score.
        columns = [max(group, key=selection.scores.__getitem__) for group in variables]
        entries = [(names[a], _select_grids(dependence, a)[0]) for a in columns]
        entries.sort(key=lambda entry: (entry[1].has_levels, -len(entry[1].values)))
        (x_name, x_grid), (y_name, y_grid), *others = entries
        fixed = [(grid, round(_FIXED_POSITION * (len(grid.values) - 1))) for _, grid in others]
        surfaces = dependence.compute_surface(x_grid, y_grid, fixed)
        output = np.ptp(surfaces, axis=(0, 1)).argmax()
        surface, outcome = surfaces[:, :, output], _describe_outcome(selection, dependence)
        x = _label_axis(ax, "x", x_name, x_grid)
        if y_grid.has_levels and len(y_grid.values) <= _MAX_LEVEL_CURVES:
            lines = ax.plot(x, surface, "o-" if x_grid.has_levels else "-", markersize=4)
            title = _escape_text(f"{y_name}{y_grid.suffix}")
            ax.legend(
                lines,
                map(_escape_text, y_grid.values),
                title=title,
                fontsize="small",
                frameon=False,
            )
            ax.set_ylabel(outcome)
        else:
            mesh = ax.pcolormesh(x, _label_axis(ax, "y", y_name, y_grid), surface.T)
            ax.figure.colorbar(mesh, ax=ax, label=outcome)
        conditions = [
            f"{name}{grid.suffix} = {format_value(grid.values[index])}"
            for (name, _), (grid, index) in zip(others, fixed, strict=True)
        ]
        parts = [f"probability {probability:.2f}", *conditions, dependence.output_names[output]]
        ax.set_title(_escape_text(", ".join(filter(None, parts))), fontsize="medium")
    return panels


def tau_path(
    fits: Fit, ax: Axes | None = None, *, names: Sequence[str] | None = None, top: int = 8
) -> Axes:
    """Each variable's derivative norm along a `path`. The `top` largest are coloured and named."""
    name = "tau" if "tau" in fits.regularisers else "lam"
    values = np.asarray(fits.regularisers[name])
    if len(stack := np.shape(fits.info.steps)) != 1:
        raise ValueError(f"fits must be a stack with one axis, as path returns, not {stack}.")
    ax, order = _get_axes(ax), np.argsort(values)
    norms = np.asarray(fits.derivative_norms()).reshape(len(values), -1)[order]
    names = [f"x{a}" for a in range(norms.shape[1])] if names is None else list(names)
    if len(names) != norms.shape[1]:
        raise ValueError(
            f"names has {len(names)} entries, but there are {norms.shape[1]} variables."
        )
    ranked = np.argsort(-norms.sum(0))
    ax.plot(values[order], norms[:, ranked[top:]], color="0.8", linewidth=0.8)
    lines = ax.plot(values[order], norms[:, ranked[:top]])
    _add_legend(ax, lines, [_escape_text(names[a]) for a in ranked[:top]])
    ax.set(xscale="log", xlabel="τ" if name == "tau" else "λ", ylabel="derivative norm")
    return ax


def validation_curve(
    values: ArrayLike, losses: ArrayLike, ax: Axes | None = None, *, name: str = "λ"
) -> Axes:
    """The losses that `validation_loss` gives for a vector of values, with the best marked."""
    values, losses = np.asarray(values), np.asarray(losses)
    if values.ndim != 1 or values.shape != losses.shape:
        raise ValueError(
            "values and losses must be vectors of equal length, but have shapes "
            f"{values.shape} and {losses.shape}."
        )
    ax, order, best = _get_axes(ax), np.argsort(values), np.nanargmin(losses)
    (line,) = ax.loglog(values[order], losses[order], marker=".")
    label = f"best: {_escape_text(name)} = {values[best]:.2g}"
    ax.plot(values[best], losses[best], "o", color=line.get_color(), label=label)
    ax.set(xlabel=_escape_text(name), ylabel="validation loss")
    ax.legend(frameon=False)
    return ax


def convergence(result: Fit | Tuned, ax: Axes | None = None) -> Axes:
    """A fit's residual or gap against its steps, or the validation loss of `tune`."""
    ax = _get_axes(ax)
    if isinstance(result, Tuned):
        ax.semilogy(result.history)
        ax.set(xlabel="step", ylabel="validation loss")
        return ax
    info = result.info
    histories = np.reshape(info.history, (-1, len(info.history_steps)))
    for history, steps, error in zip(
        histories, np.ravel(info.steps), np.ravel(info.error), strict=True
    ):
        is_recorded = np.isfinite(history) & (info.history_steps < steps)
        errors = np.maximum([*history[is_recorded], error], np.finfo(history.dtype).eps ** 2)
        ax.semilogy([*info.history_steps[is_recorded], steps], errors, marker=".")
    ax.set(xlabel="step", ylabel="relative residual or gap")
    return ax
