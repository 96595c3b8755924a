import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, GroupKFold, LeaveOneGroupOut, RepeatedKFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import kernels_jax as kj
from kernels_jax.sklearn import (
    CoefficientRegressor,
    DerivativePenaltyRegressor,
    KernelClassifier,
    KernelRidgeRegressor,
)

from .reference import assert_close, generate_problem

pytestmark = pytest.mark.usefixtures("float32")
ESTIMATORS = [KernelRidgeRegressor(), CoefficientRegressor(), DerivativePenaltyRegressor()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No features were selected")
@parametrize_with_checks([*ESTIMATORS, KernelClassifier()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_alpha_and_gamma_map_as_documented():
    X, y = generate_problem()
    estimator = KernelRidgeRegressor(
        kj.Gaussian(2.0), 0.3 / 40, standardize=False, fit_intercept=False
    )
    reference = KernelRidge(alpha=0.3, kernel="rbf", gamma=1 / (2 * 2.0**2))
    assert_close(estimator.fit(X, y).predict(X + 0.1), reference.fit(X, y).predict(X + 0.1), 1e-10)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_defaults_on_raw_units(estimator):
    (X, y), (new, target) = generate_problem(100), generate_problem(100, seed=1)
    to_raw_units = lambda X: X * [60, 1e-3, 1] + [1.7e9, 0, 0]
    restored = pickle.loads(pickle.dumps(estimator.fit(to_raw_units(X), 1e6 + y)))
    assert restored.score(to_raw_units(new), 1e6 + target) > 0.9


@pytest.mark.slow
def test_selector_in_a_grid_search():
    X, y = generate_problem(100)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    pipeline = make_pipeline(DerivativePenaltyRegressor(), KernelRidgeRegressor(kj.Gaussian()))
    grid = {"kernelridgeregressor__lam": [None, 10.0]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(frame, y)
    assert search.best_index_ == 0
    assert search.best_estimator_[0].get_feature_names_out().tolist() == ["a", "b"]
    assert DerivativePenaltyRegressor(keep=["c"]).fit(frame, y).get_support().all()


@pytest.mark.slow
def test_fixed_tau_and_grouped_rows():
    X, y = generate_problem(100)
    selector = DerivativePenaltyRegressor(kj.Polynomial(2), tau=0.1).fit(X, X[:, 1] ** 2)
    assert selector.get_support().tolist() == [False, True, False]
    grouped = KernelRidgeRegressor(kj.Gaussian(), cv=GroupKFold(2))
    assert grouped.fit(X, y, groups=np.arange(100) // 10).score(X, y) > 0.9


@pytest.mark.parametrize("cv", [None, "loo", 0.2, 3])
def test_groups_are_held_out_together(cv):
    # Near copies, which only the groups identify. Validation across them would interpolate.
    rng, groups = np.random.default_rng(0), np.arange(40).repeat(2)
    X, y = rng.normal(size=(40, 3))[groups] + 1e-3 * rng.normal(size=(80, 3)), rng.normal(size=40)
    estimator = KernelRidgeRegressor(kj.Gaussian(), cv=cv).fit(X, y[groups], groups=groups)
    assert estimator.lam_ > 1e-3
    if cv == "loo":
        reference = clone(estimator).set_params(cv=LeaveOneGroupOut())
        assert estimator.lam_ == reference.fit(X, y[groups], groups=groups).lam_


def test_nested_kernel_parameters():
    kernel = 2.0 * kj.Gaussian() + kj.Polynomial() * kj.Mapped(kj.Matern32(), jnp.sin)
    estimator = KernelRidgeRegressor(kernel, 1e-3)
    values = {
        "kernel__left__scale": 3,
        "kernel__left__kernel__lengthscale": [1, 2, 3],
        "kernel__right__left__degree": 3,
        "kernel__right__right__kernel": kj.Matern52(),
        "kernel__right__right__kernel__lengthscale": 4.0,
    }
    assert values.keys() <= estimator.get_params().keys()
    expected = 3 * kj.Gaussian([1, 2, 3]) + kj.Polynomial(3) * kj.Mapped(kj.Matern52(4), jnp.sin)
    X, y = generate_problem()
    np.testing.assert_array_equal(
        clone(estimator.set_params(**values)).fit(X, y).predict(X),
        KernelRidgeRegressor(expected, 1e-3).fit(X, y).predict(X),
    )
    assert kernel.left.scale == 2
    with pytest.raises(ValueError, match="kernel__left__scale"):
        estimator.set_params(kernel__lengthscale=1.0)


def test_masked_values_are_missing():
    X, y = generate_problem()
    estimator, is_masked = KernelRidgeRegressor(kj.Gaussian(2.0), 1e-3), np.arange(40) == 7
    masked_X = np.ma.masked_array(X, is_masked[:, None] & [True, False, False])
    expected = estimator.fit(X[~is_masked], y[~is_masked]).predict(X)
    np.testing.assert_array_equal(
        estimator.predict(masked_X), estimator.predict(masked_X.filled(np.nan))
    )
    with pytest.raises(ValueError, match="row 7"):
        estimator.fit(X, np.ma.masked_array(y, is_masked))
    for data in [(masked_X, y), (X, np.ma.masked_array(y, is_masked))]:
        assert_close(estimator.fit(*data, ~is_masked).predict(X), expected, 1e-12)


@pytest.mark.slow
def test_integer_labels_and_centers_are_matched():
    X, y = generate_problem()
    frame = pd.DataFrame(X)
    fit = lambda Z: KernelRidgeRegressor(kj.Gaussian(2.0), 1e-3, centers=Z).fit(frame, y)
    estimator, expected = fit(frame.iloc[:9, ::-1]), fit(X[:9]).predict(X)
    np.testing.assert_array_equal(estimator.predict(frame.iloc[:, ::-1]), expected)
    np.testing.assert_array_equal(estimator.model_(frame.iloc[:, ::-1]), expected)


@pytest.mark.parametrize(
    "cv", [RepeatedKFold(n_splits=2, n_repeats=1, random_state=0), [(range(30), range(30, 40))]]
)
@pytest.mark.slow
def test_saved_estimator_predicts_and_refits_identically(cv, tmp_path):
    X, y = generate_problem()
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    kernel = lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / 4)
    estimator = KernelRidgeRegressor(kernel, cv=cv).fit(frame, y)
    kj.save(tmp_path / "model.kj", estimator)
    loaded = kj.load(tmp_path / "model.kj", kernel)
    np.testing.assert_array_equal(loaded.predict(frame), estimator.predict(frame))
    np.testing.assert_array_equal(clone(loaded).fit(X, y).predict(X), estimator.predict(frame))


def test_float64_model_as_jit_argument_is_not_rounded():
    X, y = generate_problem()
    model = KernelRidgeRegressor(kj.Gaussian(20.0), 1e-12).fit(X, y).model_
    points = np.float32(X)
    for predict in (lambda model: model(points), lambda model: (2 * model.fit)(points)):
        with pytest.raises(ValueError, match="rounded to float32"):
            jax.jit(predict)(model)
    with jax.enable_x64(True):
        on_device = jax.device_put(model)
    assert_close(jax.jit(lambda model: model(points))(on_device), model(points), 1e-5)
