"""A row is held out with all of its weight, and identical rows are held out together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernels_jax as kj
from kernels_jax._tuning.duplicates import find_first_copies
from kernels_jax.sklearn import CoefficientRegressor, KernelRidgeRegressor

from .reference import assert_close, compute_gaussian, generate_problem

KERNEL = kj.Gaussian(1.5)
WEIGHTS = {
    "none": np.ones(12),
    "integer": np.arange(12.0) % 3,
    "fractional": np.geomspace(1e-3, 0.5, 12),
    "dominant": np.r_[1e3, np.ones(11)],
}


def compute_loo_by_refitting(fit, X, y, weights, lam):
    K, errors = compute_gaussian(X, X, 1.5), np.zeros(len(X))
    for row in range(len(X)):
        train = (np.arange(len(X)) != row) & (weights > 0)
        A, w = K[np.ix_(train, train)], weights[train]
        if fit is kj.fit_ridge:
            coef = np.linalg.solve(A + np.diag(lam * w.sum() / w), y[train])
        else:
            coef = np.linalg.solve(A * w @ A + np.diag(lam * w.sum() ** 2 / w), A * w @ y[train])
        errors[row] = K[row, train] @ coef - y[row]
    return np.average(errors**2, weights=weights)


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("fit", [kj.fit_ridge, kj.fit_coefficient])
def test_leave_one_out_equals_refitting_without_each_row(fit, name):
    (X, y), weights = generate_problem(12), WEIGHTS[name]
    loss = kj.validation_loss(fit, KERNEL, X, y, cv="loo", lam=1e-4, weights=weights)
    assert_close(loss, compute_loo_by_refitting(fit, X, y, weights, 1e-4), 1e-8)


@pytest.mark.parametrize("fit", [kj.fit_ridge, kj.fit_coefficient])
def test_leave_one_out_gradient_in_weights_and_lam(fit):
    (X, y), weights = generate_problem(12), WEIGHTS["fractional"]
    compute_loss = lambda w, lam: kj.validation_loss(
        fit, KERNEL, X, y, cv="loo", lam=lam, weights=w
    )
    weight_gradient, lam_gradient = jax.jit(jax.grad(compute_loss, (0, 1)))(weights, 1e-3)
    direction = weights * np.cos(np.arange(12))
    above, below = (
        compute_loo_by_refitting(fit, X, y, weights + h * direction, 1e-3 * (1 + h))
        for h in (1e-5, -1e-5)
    )
    assert_close(weight_gradient @ direction + 1e-3 * lam_gradient, (above - below) / 2e-5, 1e-6)


@pytest.mark.parametrize("cv", ["loo", 3, 0.3])
def test_copies_weights_padding_and_jit_give_the_same_loss(cv):
    (X, y), counts = generate_problem(12), np.arange(12) % 3 + 1
    compute_loss = lambda X, y, weights: kj.validation_loss(
        kj.fit_ridge, KERNEL, X, y, cv=cv, lam=1e-3, weights=weights
    )
    expected = compute_loss(X, y, counts)
    rows = np.r_[np.arange(12), np.arange(12).repeat(counts - 1)[::-1]]
    padded = np.r_[np.full((2, 3), np.nan), X[rows]], np.r_[0, np.nan, y[rows]]
    padded_weights = np.r_[0, 0, np.ones(len(rows))]
    for loss in (
        compute_loss(X, y, 1e-7 * counts),
        compute_loss(X[rows], y[rows], None),
        compute_loss(*padded, padded_weights),
        jax.jit(compute_loss)(*padded, padded_weights),
    ):
        assert_close(loss, expected, 1e-9)


def test_copies_share_the_gradient_of_their_row():
    X, y = generate_problem(12)
    compute_loss = lambda X, y: kj.validation_loss(kj.fit_ridge, KERNEL, X, y, cv="loo", lam=1e-3)
    gradient = jax.jit(jax.grad(compute_loss))(np.tile(X, (2, 1)), np.tile(y, 2))
    step = np.zeros_like(X)
    step[4, 1] = 1e-5
    expected = (compute_loss(X + step, y) - compute_loss(X - step, y)) / 2e-5
    assert_close(gradient[np.array([4, 16]), 1], np.full(2, expected / 2), 1e-6)


@given(st.integers(0, 2**32 - 1))
def test_find_first_copies_agrees_with_pairwise_comparison(seed):
    rng = np.random.default_rng(seed)
    table = rng.choice(np.float32([-1, -0.0, 0.0, 1, 1 + 2**-23]), (60, 3))
    expected = (table[:, None] == table[None]).all(2).argmax(1)
    for find in (find_first_copies, jax.jit(find_first_copies)):
        np.testing.assert_array_equal(find(table, np.ones(60, bool)), expected)


@pytest.mark.parametrize("cv", ["loo", 3, 0.3])
def test_one_distinct_row_raises(cv):
    with pytest.raises(ValueError, match="at least two distinct rows"):
        kj.validation_loss(kj.fit_ridge, KERNEL, np.ones((5, 2)), np.ones(5), cv=cv, lam=1.0)


@pytest.mark.parametrize("options", [{}, {"batch": 20}, {"cv": 3}])
@pytest.mark.slow
def test_tune_is_unchanged_by_copies_and_weight_scale(options):
    X, y = generate_problem()
    tune = lambda *data, **more: kj.tune(kj.fit_ridge, KERNEL, *data, steps=4, **options, **more)
    expected = tune(X, y).model(X)
    assert_close(tune(np.tile(X, (2, 1)), np.tile(y, 2)).model(X), expected, 1e-7)
    assert_close(tune(X, y, weights=np.full(len(X), 0.01)).model(X), expected, 1e-7)


@pytest.mark.parametrize(
    "estimator",
    [KernelRidgeRegressor(), KernelRidgeRegressor(KERNEL, cv=3), CoefficientRegressor(KERNEL)],
)
def test_estimators_are_unchanged_by_copies_and_weight_scale(estimator):
    X, y = generate_problem()
    expected = estimator.fit(X, y).predict(X + 0.1)
    for data in [(X, y, 2.0), (X, y, np.full(len(X), 1e-9)), (X.repeat(3, 0), y.repeat(3))]:
        assert_close(estimator.fit(*data).predict(X + 0.1), expected, 1e-6)


def test_estimator_fits_discrete_data_whose_rows_repeat_by_chance():
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(600, 2)).astype(float)
    probabilities = 0.1 + 0.2 * X.sum(1)
    estimator = KernelRidgeRegressor(KERNEL).fit(X, rng.random(600) < probabilities)
    assert np.std(estimator.predict(X) - probabilities) < 0.3 * probabilities.std()


@pytest.mark.slow
def test_default_path_is_differentiable_through_its_grid():
    X, y = generate_problem(12)
    compute_loss = lambda scale: jnp.sum(kj.path(kj.fit_ridge, scale * KERNEL, X, y)(X[:2]))
    # The default grid is proportional to the kernel, so the fits do not depend on its scale.
    assert_close(compute_loss(2.0), compute_loss(1.0), 1e-7)
    assert abs(jax.grad(compute_loss)(2.0)) < 1e-6


def test_replicates_of_a_binary_outcome_are_separate_observations():
    rng, levels = np.random.default_rng(0), np.arange(3.0)[:, None]
    indices = rng.integers(0, 3, 150)
    X, y = levels[indices], 1.0 * (rng.random(150) < np.array([0.1, 0.9, 0.2])[indices])
    means = [y[indices == index].mean() for index in range(3)]
    model = KernelRidgeRegressor(kj.Gaussian()).fit(X, y)
    np.testing.assert_allclose(model.predict(levels), means, atol=0.05)
    compute_loss = lambda y: kj.validation_loss(
        kj.fit_ridge, kj.Gaussian(), X, y, cv="loo", lam=1e-8
    )
    counts = np.bincount(indices)[indices]
    expected = np.mean(((y - np.take(means, indices)) * counts / (counts - 1)) ** 2)
    np.testing.assert_allclose([compute_loss(y), jax.jit(compute_loss)(y)], expected, rtol=1e-4)
