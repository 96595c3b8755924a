"""`loss=` in the regressors, and `KernelClassifier`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics import log_loss

import kernels_jax as kj
from kernels_jax.sklearn import KernelClassifier, KernelRidgeRegressor

from .reference import assert_close

pytestmark = pytest.mark.usefixtures("float32")
UNSCALED = {"standardize": False, "fit_intercept": False}


def generate_classes(row_count, labels, seed=0):
    """The points, their labels and the true probabilities."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    logits = np.c_[3 * np.sin(2 * X[:, 0]), 2 * X[:, 1] - 1, X[:, 0] ** 2 - 1][:, : len(labels)]
    indices = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return X, np.array(labels)[indices], softmax(logits, 1)


@pytest.mark.parametrize("labels", [[False, True], ["a", "b", "c"]])
def test_linear_kernel_matches_logistic_regression(labels, tmp_path):
    X, y, _ = generate_classes(60, labels)
    estimator = KernelClassifier(kj.Linear(), 1e-2, **UNSCALED).fit(X, pd.Categorical(y))
    reference = LogisticRegression(alpha=2 * 60 * 1e-2, fit_intercept=False, tol=1e-10).fit(X, y)
    kj.save(tmp_path / "model.kj", estimator)
    restored = kj.load(tmp_path / "model.kj")
    assert_close(restored.predict_proba(X), reference.predict_proba(X), 1e-4)
    assert restored.predict(X).tolist() == reference.predict(X).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("labels", [[-1, 7], ["a", "b", "c"]])
def test_default_classifier_approaches_the_true_log_loss(labels):
    (X, y, _), (X_test, y_test, truth) = (generate_classes(500, labels, seed) for seed in (0, 1))
    estimator = KernelClassifier().fit(X * [1e3, 1, 1e-3], y)
    probabilities = estimator.predict_proba(X_test * [1e3, 1, 1e-3])
    assert log_loss(y_test, probabilities) < log_loss(y_test, truth) + 0.06


def test_bad_labels_raise():
    X, estimator = np.eye(3), KernelClassifier(kj.Gaussian(), 1e-2)
    for y, message in [(["a", None, "b"], "row 1"), ([1, 1, 1], "one class")]:
        with pytest.raises(ValueError, match=message):
            estimator.fit(X, y)
    with pytest.raises(ValueError, match="Use KernelClassifier"):
        KernelRidgeRegressor(loss=kj.losses.Logistic()).fit(X, [0, 1, 0])


def test_poisson_regressor_predicts_counts():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3))
    y = rng.poisson(np.exp(X[:, 0]))
    estimator = KernelRidgeRegressor(kj.Linear(), 1e-2, loss=kj.losses.Poisson(), **UNSCALED)
    reference = PoissonRegressor(alpha=2e-2, fit_intercept=False, tol=1e-10).fit(X, y)
    assert_close(estimator.fit(X, y).predict(X), reference.predict(X), 1e-4)


@pytest.mark.slow
def test_tuned_huber_and_quantile_regressors_ignore_outliers():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (400, 1))
    truth = 1e4 + np.sin(2 * X[:, 0])
    y = truth + 0.1 * rng.normal(size=400) + 1e3 * (np.arange(400) < 4)
    huber = KernelRidgeRegressor(loss=kj.losses.Huber(0.15)).fit(X, y)
    assert np.sqrt(np.mean((huber.predict(X) - truth) ** 2)) < 0.04
    quantile = KernelRidgeRegressor(kj.Gaussian(), loss=kj.losses.Quantile(0.8)).fit(X, y)
    assert np.sqrt(np.mean((quantile.predict(X) - truth - 0.088) ** 2)) < 0.04


@pytest.mark.slow
def test_intercept_is_free_for_large_counts_and_for_a_custom_loss():
    rng = np.random.default_rng(0)
    X, counts = rng.normal(size=(60, 3)), rng.poisson(1000, 60)
    poisson = KernelRidgeRegressor(kj.Linear(), 1e3, loss=kj.losses.Poisson()).fit(X, counts)
    assert_close(poisson.predict(X), np.full(60, counts.mean()), 1e-3)
    assert_close(np.ravel(poisson.predict_interval(X[:1], 0.5)), np.array([979, 1021]), 0.02)
    log_cosh = lambda f, y: jnp.logaddexp(y - f, f - y)
    robust = KernelRidgeRegressor(kj.Linear(), 1e-2, loss=log_cosh)
    expected = robust.fit(X, X[:, 0]).predict(X)
    assert_close(robust.fit(X, X[:, 0] + 1e5).predict(X) - 1e5, expected, 1e-6)
