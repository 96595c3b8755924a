"""`select_variables` on real tables, and what its result reports."""

import pickle

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    StratifiedKFold,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline

import kernels_jax as kj
from kernels_jax import plot
from kernels_jax._selection.families import read_target
from kernels_jax.sklearn import DerivativePenaltyRegressor, KernelRidgeRegressor

from .reference import assert_close
from .test_tables import make_frame

pytestmark = pytest.mark.usefixtures("float32")
FRAME, Y = make_frame()
RELEVANT = ["dose", "site", "smoker"]


@pytest.fixture(scope="module")
def selection():
    with jax.enable_x64(False):
        return kj.select_variables(FRAME, Y)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_columns_are_selected_under_their_own_names(selection):
    assert selection.names == RELEVANT and selection.all_names == list(FRAME)
    assert selection.inclusion_probabilities[0] == 0
    assert selection.inclusion_probabilities[selection.indices].min() > 0.9
    new, target = make_frame(500, seed=1)
    assert r2_score(target, selection.model(new[RELEVANT])) > 0.97
    unseen = selection.model(new.assign(site="unseen"))
    assert unseen.mean() == pytest.approx(target.mean(), abs=0.3)


def test_scores_are_derivatives_or_finite_differences_of_the_model(selection):
    predict = lambda **change: selection.model(FRAME.assign(**change))
    slopes = (predict(dose=FRAME.dose + 0.05) - predict(dose=FRAME.dose - 0.05)) / 0.1
    frequencies = FRAME.site.value_counts(normalize=True)
    by_site = np.array([predict(site=site) for site in frequencies.index])
    squares = [
        np.mean(slopes**2) * FRAME.dose.var(ddof=0),
        np.mean(frequencies @ (by_site - frequencies @ by_site) ** 2),
        np.mean((predict(smoker=True) - predict(smoker=False)) ** 2) * FRAME.smoker.var(ddof=0),
    ]
    assert_close(selection.scores[selection.indices], np.sqrt(squares) / Y.std(ddof=0), 0.01)


@pytest.mark.slow
def test_frame_and_text_give_effects_in_the_units_of_y(selection):
    table = selection.to_frame()
    assert table.index.tolist() == list(FRAME) and table.index[table.selected].tolist() == RELEVANT
    expected = [2 * np.ptp(FRAME.dose.quantile([0.25, 0.75])), 3, 1.5]
    # Three standard errors of the difference between two means of 40 rows.
    np.testing.assert_allclose(table.effect[RELEVANT], expected, atol=0.2)
    assert table.contrast[["site", "smoker"]].tolist() == ["north → west", "False → True"]
    assert selection.to_frame("polars")["score"].to_list() == table.score.tolist()
    for text in ("3 of 7", "north → west", "left out: patient", f"{selection.cv_score:.3f}"):
        assert text in str(selection)


def test_saved_and_pickled_selections_give_the_same_report(selection, tmp_path):
    kj.save(tmp_path / "selection.kj", selection)
    for restored in (kj.load(tmp_path / "selection.kj"), pickle.loads(pickle.dumps(selection))):
        assert repr(restored) == repr(selection)
        pd.testing.assert_frame_equal(restored.to_frame(), selection.to_frame())
        np.testing.assert_array_equal(
            *(s.model.predict_interval(FRAME) for s in (restored, selection))
        )


def test_effect_plot_covers_the_true_effects(selection):
    axes = {ax.get_xlabel(): ax for ax in plot.effects(selection, coverage=0.999)}
    assert list(axes) == RELEVANT and axes["dose"].get_ylabel() == "mean response"
    x, curve = axes["dose"].lines[0].get_data()
    assert curve[0] == pytest.approx(selection.model(FRAME.assign(dose=x[0])).mean(), 1e-4)
    band = pd.DataFrame(axes["dose"].collections[0].get_paths()[0].vertices).groupby(0)[1]
    truth = Y.mean() + 2 * (x - FRAME.dose.mean())
    assert (band.min() < truth).all() and (truth < band.max()).all()
    assert (band.max() - band.min()).median() < 0.5
    assert [label.get_text() for label in axes["site"].get_xticklabels()] == [
        "east",
        "north",
        "west",
    ]
    assert plot.interactions(selection)[0].texts[0].get_text() == "no interaction found"


def test_interactions_are_named_and_drawn():
    frame = FRAME.rename(columns={"dose": "$dose$"})
    y = (FRAME.dose - 5) * (2 * FRAME.smoker - 1) + 0.1 * np.random.default_rng(1).normal(size=120)
    selection = kj.select_variables(frame, y)
    assert list(selection.interactions) == [("$dose$", "smoker")]
    (ax,) = plot.interactions(selection)
    slopes = [np.polyfit(*line.get_data(), 1)[0] for line in ax.lines]
    np.testing.assert_allclose(slopes, [-1, 1], atol=0.1)
    assert ax.get_xlabel() == r"\$dose\$"
    ax.figure.canvas.draw()


@pytest.mark.slow
def test_cv_score_repeats_the_selection_in_each_fold():
    rng = np.random.default_rng(0)
    X, y, splits = rng.normal(size=(60, 10)), rng.normal(size=60), list(KFold(2).split(range(60)))
    errors = np.zeros(2)
    for train, test in splits:
        model = kj.select_variables(X[train], y[train], n_selected=3).model
        errors += [np.sum((y[test] - mean) ** 2) for mean in (model(X[test]), y[train].mean())]
    selection = kj.select_variables(X, y, n_selected=3, cv=splits)
    # The score is deferred, and must depend neither on the caller's arrays nor on the process.
    X[:], y[:] = 0, 0
    score = pickle.loads(pickle.dumps(selection)).cv_score
    assert score == pytest.approx(1 - errors[0] / errors[1], abs=1e-4)


def test_baseline_matches_ridge_on_the_given_groups():
    frame, groups = FRAME[["dose", "smoker"]], np.arange(120) % 12
    selection = kj.select_variables(frame, Y, cv=GroupKFold(3), row_groups=groups)
    predictions = cross_val_predict(RidgeCV(), frame, Y, groups=groups, cv=GroupKFold(3))
    assert selection.baseline_score == pytest.approx(r2_score(Y, predictions), abs=0.02)


@pytest.mark.slow
def test_row_groups_may_be_a_column():
    frame = FRAME.assign(clinic=np.arange(120) % 12)[[*RELEVANT, "clinic"]]
    by_name = kj.select_variables(frame, Y, cv=LeaveOneGroupOut(), row_groups="clinic")
    assert by_name.names == RELEVANT and by_name.to_frame().kind.clinic == "identifier"
    assert by_name.cv_score > 0.95
    assert kj.select_variables(FRAME, Y, cv=GroupKFold(3), groups=frame.clinic).names == RELEVANT


@pytest.mark.slow
def test_class_labels_give_probabilities():
    names, (new, target) = np.array(["low", "mid", "top"]), make_frame(500, seed=1)
    labels = pl.Series(names[np.digitize(Y, [10, 12.5])])
    model = kj.select_variables(FRAME, labels, cv=StratifiedKFold()).model
    assert model.family == "multinomial" and model.classes.tolist() == names.tolist()
    assert_close(model.predict_proba(new).sum(1), np.ones(500), 1e-12)
    assert np.mean(model.predict(new) == names[np.digitize(target, [10, 12.5])]) > 0.8
    with pytest.raises(ValueError, match="predict_proba"):
        model.predict_interval(new)


@pytest.mark.slow
def test_classifier_averages_redundant_columns_where_they_are_given(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.random(2100) < 0.5
    frame = pd.DataFrame(1.5 * labels[:, None] + rng.normal(size=(2100, 20))).add_prefix("x")
    frame += 0.3 * rng.normal(size=(2100, 1))
    selection = kj.select_variables(frame[:100], labels[:100])
    kj.save(tmp_path / "model.kj", selection.model)
    model, new = kj.load(tmp_path / "model.kj"), frame[100:]
    full, reduced = (log_loss(labels[100:], model(X)) for X in (new, new[selection.names]))
    reference = LogisticRegression().fit(frame[selection.names][:100], labels[:100])
    assert full < 0.8 * reduced
    assert reduced < 1.2 * log_loss(labels[100:], reference.predict_proba(new[selection.names]))
    assert kj.select_variables(frame[:100], labels[:100], n_selected=3).model.extension is None


def test_two_numbers_are_classes_and_keep_their_units():
    model = kj.select_variables(FRAME, np.where(Y > 11, 5, 3)).model
    assert_close(model(FRAME), model.predict_proba(FRAME) @ [3, 5], 1e-12)
    assert np.mean(model.predict(FRAME) == np.where(Y > 11, 5, 3)) > 0.9


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.slow
def test_intervals_cover_new_rows(family):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (5400, 4))
    mean = np.exp(1 + X[:, 0] + np.sin(2 * X[:, 1]))
    y = rng.poisson(mean) if family == "poisson" else mean + rng.exponential(size=len(X))
    model = kj.select_variables(X[:400], y[:400]).model
    lower, upper = model.predict_interval(X[400:], coverage=0.9)
    assert model.family == family and r2_score(mean[400:], model(X[400:])) > 0.95
    # Three standard errors of the coverage that 400 residuals give.
    assert np.mean((lower <= y[400:]) & (y[400:] <= upper)) == pytest.approx(0.9, abs=0.045)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([True, False] * 4, "binomial"),
        (["0", "1"] * 4, "binomial"),
        (pd.Series([3, 1, 2, 1] * 2, dtype="category"), "multinomial"),
        (pd.DataFrame({"y": [*"abcabcab"]}), "multinomial"),
        ([0, 0, 1, 0, 2, 1, 7, 3], "poisson"),
        ([1, 2, 3, 3, 4, 4, 5, 5], "gaussian"),
        ([20, 21, 22, 20, 25, 30, 60, 23], "gaussian"),
        ([0] * 8, "gaussian"),
    ],
)
def test_family_is_inferred(y, expected):
    assert read_target(y, "auto", np.ones(8)).family == expected


def test_counts_over_many_orders_of_magnitude():
    x = np.linspace(-1, 20, 60)
    model = kj.select_variables(x, np.round(np.exp(x))).model
    assert model.family == "poisson"
    np.testing.assert_allclose(model(x[-10:]), np.exp(x[-10:]), 0.02)


def test_integer_labels_are_labels():
    frame = FRAME.set_axis([60, 50, 40, 30, 20, 10, 0], axis=1)
    selection = kj.select_variables(frame, Y, keep=[0], groups=[[50, 20]])
    assert selection.names == [50, 40, 30, 20, 0]
    np.testing.assert_array_equal(selection.model(frame[selection.names]), selection.model(frame))
    with pytest.raises(ValueError, match="keep holds 1, which is not the label of"):
        kj.select_variables(frame, Y, keep=[1])


def test_only_the_first_of_two_equivalent_categories_is_a_candidate():
    frame = FRAME.assign(region=FRAME.site.map({"east": "c", "north": "a", "west": "b"}))
    assert kj.select_variables(frame, Y).names == RELEVANT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": ["dose", "mass"]}, r"list of lists.*groups=\[\["),
        ({"cv": GroupKFold(3)}, "row_groups"),
        ({"row_groups": [1, 2]}, "row_groups has shape"),
        ({"weights": Y[::-1]}, "index of weights"),
        ({"kernel": kj.Tanh()}, "fit_coefficient"),
        ({"family": "gamma"}, "family must be"),
        ({"family": "binomial"}, "family='binomial' takes labels 0 and 1"),
        ({"family": "multinomial"}, "120 distinct labels"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        kj.select_variables(FRAME, Y, **options)


@pytest.mark.slow
def test_selector_passes_typed_columns_down_a_pipeline(selection):
    selector = DerivativePenaltyRegressor(fdr=0.05)
    pipeline = make_pipeline(selector, KernelRidgeRegressor(kj.Gaussian(5.0), 1e-5)).fit(FRAME, Y)
    pd.testing.assert_frame_equal(selector.transform(FRAME), FRAME[RELEVANT])
    assert_close(selector.inclusion_probabilities_, selection.inclusion_probabilities, 1e-6)
    assert pipeline.score(*make_frame(seed=1)) > 0.95
    with pytest.raises(ValueError, match="fdr must be"):
        selector.set_params(fdr=5).fit(FRAME, Y)
