import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import kernels_jax as kj
from kernels_jax import plot
from kernels_jax.sklearn import KernelRidgeRegressor

from .reference import generate_problem


@pytest.mark.slow
def test_plots_show_their_data_and_keep_names_as_text(float32):
    X, y = generate_problem(100)
    names = ["$ spent_$", "_hidden", "irrelevant"]
    figure, axes = plt.subplots(1, 4)
    selection = kj.select_variables(pd.DataFrame(X, columns=names), y)
    bars = plot.scores(selection, axes[0]).patches
    assert [bar.get_width() for bar in bars] == sorted(selection.scores[:2], reverse=True)

    fits = kj.path(kj.fit_derivative_penalty, kj.Gaussian(2.0), X, y, tau=[0.3, 0.1, 0.03])
    assert len(plot.tau_path(fits, axes[1], names=names).get_legend().get_texts()) == 3
    curve = plot.validation_curve([1, 0.1, 0.01], [3, 1, np.nan], axes[2])
    assert curve.lines[1].get_xydata().tolist() == [[0.1, 1]]
    last = plot.convergence(fits[2], axes[3]).lines[0].get_xydata()[-1]
    assert last.tolist() == [fits[2].info.steps, fits[2].info.error]
    figure.canvas.draw()
    plt.close(figure)


def test_interval_plot_shows_the_predictions_and_bounds():
    X, y = generate_problem(100)
    frame = pd.DataFrame({"$ spent_$": X[:, 0]})
    estimator = KernelRidgeRegressor(kj.Gaussian(), 1e-3).fit(frame, y)
    ax = plot.interval(estimator, frame, y, coverage=0.8)
    grid, curve = ax.lines[0].get_data()
    points = pd.DataFrame({"$ spent_$": grid})
    np.testing.assert_allclose(curve, estimator.predict(points))
    band = ax.collections[1].get_paths()[0].vertices[:, 1]
    assert set(band) == set(np.ravel(estimator.predict_interval(points, 0.8)))
    ax.figure.canvas.draw()
    plt.close(ax.figure)
