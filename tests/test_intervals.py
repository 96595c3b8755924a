"""Conformal prediction intervals of the regressors."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import KFold, cross_val_predict

import kernels_jax as kj
from kernels_jax._tuning.conformal import Calibration
from kernels_jax.sklearn import (
    CoefficientRegressor,
    DerivativePenaltyRegressor,
    KernelRidgeRegressor,
)

from .reference import assert_close


def generate_skewed_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 2))
    return X, 300 + np.sin(2 * X[:, 0]) + 0.3 * rng.exponential(size=row_count)


def compute_coverage(estimator, X, y):
    lower, upper = estimator.predict_interval(X)
    return np.mean((lower <= y) & (y <= upper), 0)


@hypothesis.settings(max_examples=50)
@hypothesis.given(st.integers(1, 200), st.integers(1, 99), st.floats(1e-3, 1e3))
def test_bounds_are_the_conformal_order_statistics(count, percent, weight):
    residuals = np.random.default_rng(count).normal(size=count)
    calibration = Calibration.from_residuals(residuals, np.full(count, weight))
    rank = -(-(100 + percent) * (count + 1) // 200)
    ordered = np.r_[-np.inf, np.sort(residuals), np.inf]
    assert calibration.compute_bounds(percent / 100) == (ordered[-1 - rank], ordered[rank])


def test_intervals_match_scikit_learn_residuals_on_the_given_splits():
    X, y = generate_skewed_data(120)
    options = {"cv": KFold(3), "standardize": False, "fit_intercept": False}
    estimator = KernelRidgeRegressor(kj.Gaussian(), 1e-3, **options).fit(X, y - 300)
    reference = KernelRidge(alpha=80 * 1e-3, kernel="rbf", gamma=0.5)
    residuals = np.sort(y - 300 - cross_val_predict(reference, X, y - 300, cv=KFold(3)))
    lower, upper = estimator.predict_interval(X[:4], coverage=0.8)
    assert_close(lower, estimator.predict(X[:4]) + residuals[11], 1e-8)
    assert_close(upper, estimator.predict(X[:4]) + residuals[-12], 1e-8)


@pytest.mark.parametrize(
    "estimator",
    [
        KernelRidgeRegressor(kj.Gaussian(), 1e-4),
        KernelRidgeRegressor(kj.Gaussian(), 1e-4, centers=50),
        *(
            pytest.param(estimator, marks=pytest.mark.slow)
            for estimator in (
                KernelRidgeRegressor(kj.Gaussian(), 1e-4, loss=kj.losses.Huber(0.3)),
                CoefficientRegressor(kj.Gaussian(), 1e-4),
                DerivativePenaltyRegressor(),
            )
        ),
    ],
)
@pytest.mark.slow
def test_coverage_with_skewed_noise(estimator):
    estimator.fit(*generate_skewed_data(1000))
    # Three standard errors of the coverage that 1,000 residuals give.
    assert compute_coverage(estimator, *generate_skewed_data(5000, 1)) == pytest.approx(
        0.9, abs=0.03
    )


def test_blocked_splits_widen_the_intervals_of_a_random_walk():
    X, y = np.arange(300.0)[:, None], np.random.default_rng(0).normal(size=300).cumsum()
    widths = []
    for cv in (None, kj.BlockedKFold(5)):
        estimator = KernelRidgeRegressor(kj.Matern12(0.3), 1e-5, cv=cv).fit(X, y)
        widths.append(np.ptp(estimator.predict_interval(X[:1])))
    assert widths[1] > 2 * widths[0]


def test_copies_of_rows_do_not_narrow_the_intervals():
    X, y = generate_skewed_data(100)
    original, repeated = (
        KernelRidgeRegressor(kj.Matern12(), 1e-6).fit(np.tile(X, (k, 1)), np.tile(y, k))
        for k in (1, 3)
    )
    assert_close(repeated.predict_interval(X[:3])[1], original.predict_interval(X[:3])[1], 1e-8)


def test_counts_at_few_design_points_are_independent_observations():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (6000, 1)).astype(float)
    y = rng.poisson(6 + 4 * X[:, 0])
    estimator = KernelRidgeRegressor(kj.Gaussian(), 1e-3).fit(X[:1000], y[:1000])
    # Ties make the intervals of a discrete target conservative.
    assert 0.88 < compute_coverage(estimator, X[1000:], y[1000:]) < 0.96


def test_each_output_has_its_own_interval_and_it_is_saved(tmp_path):
    X, y = generate_skewed_data(100)
    estimator = KernelRidgeRegressor(kj.Gaussian(), 1e-3).fit(X, np.c_[y, -10 * y])
    kj.save(tmp_path / "model.kj", estimator)
    lower, upper = kj.load(tmp_path / "model.kj").predict_interval(X[:3])
    assert_close(lower[:, 1], -10 * upper[:, 0], 1e-8)
    assert_close(lower, estimator.predict_interval(X[:3])[0], 1e-12)


def test_too_few_rows_give_infinite_bounds_and_bad_coverage_raises():
    X, y = generate_skewed_data(10)
    estimator = KernelRidgeRegressor(kj.Gaussian(), 1e-3).fit(X, y)
    assert np.ravel(estimator.predict_interval(X[:1])).tolist() == [-np.inf, np.inf]
    for coverage in (90, 1, 0, np.nan, "0.9"):
        with pytest.raises(ValueError, match="coverage must be strictly between"):
            estimator.predict_interval(X, coverage)
