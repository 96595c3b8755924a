"""Targets of any shape, and one λ for each output."""

import jax
import numpy as np
import pytest

import kernels_jax as kj
from kernels_jax.sklearn import KernelRidgeRegressor

from .reference import (
    assert_close,
    compute_gaussian,
    generate_problem,
    select_by_dtype,
    solve_ridge,
)

KERNEL, LAMS = kj.Gaussian(1.5), np.array([[1e-1, 1e-3], [1e-2, 1e-4]])
X = generate_problem()[0]
Y = np.sin(X @ np.random.default_rng(0).normal(size=(3, 4))).reshape(40, 2, 2)


@pytest.mark.slow
def test_ridge_matches_dense_solves(dtype):
    f, K = kj.fit_ridge(KERNEL, X, Y, LAMS), compute_gaussian(X, X, 1.5)
    expected = [
        K @ solve_ridge(K, y, lam) for y, lam in zip(Y.reshape(40, 4).T, LAMS.flat, strict=True)
    ]
    assert_close(f(X), np.transpose(expected).reshape(Y.shape), select_by_dtype(dtype, 1e-3, 1e-8))
    assert f.gradient(X[:5]).shape == (5, 2, 2, 3) and f.rkhs_norm().shape == (2, 2)
    assert f.info.steps.shape == () and f.regularisers["lam"].shape == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (kj.fit_ridge, {"solver": "cg"}),
        (kj.fit_ridge, {"centers": X[:10]}),
        (kj.fit_coefficient, {}),
        (kj.fit_coefficient, {"q": 1.5}),
    ],
)
def test_each_output_and_its_derivative_match_a_separate_fit(fit, options):
    compute_loss = lambda lam, y: (
        np.float64(0.5) * (fit(KERNEL, X, y, lam, **options)(X) ** 2).sum()
    )
    evaluate = jax.jit(jax.value_and_grad(compute_loss))
    separate = np.array([evaluate(lam, y) for lam, y in zip(LAMS[0], Y[:, 0].T, strict=True)])
    value, gradient = evaluate(LAMS[0], Y[:, 0])
    np.testing.assert_allclose([value, *gradient], [separate[:, 0].sum(), *separate[:, 1]], 1e-5)


def test_lam_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"one for each output with shape \(2, 2\)"):
        kj.fit_ridge(KERNEL, X, Y, LAMS[0])


@pytest.mark.parametrize("cv", ["loo", pytest.param(3, marks=pytest.mark.slow)])
def test_validation_loss_takes_a_matrix_with_one_lam_for_each_output(cv):
    compute_loss = lambda y, lam: kj.validation_loss(kj.fit_ridge, KERNEL, X, y, lam=lam, cv=cv)
    expected = np.mean(list(map(compute_loss, Y.reshape(40, 4).T, LAMS.flat)))
    assert float(compute_loss(Y, LAMS)) == pytest.approx(expected, rel=1e-8)
    with pytest.raises(ValueError, match=r"lam must have shape \(2, 2\)"):
        compute_loss(Y, LAMS.reshape(1, 4))


def draw_clean_and_noisy_outputs():
    X, noise = generate_problem(100)[0], np.random.default_rng(1).normal(size=(100, 2))
    return X, np.sin(X[:, :1]) + noise * [0.01, 1.0]


@pytest.mark.parametrize("cv", [None, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_estimator_tunes_each_output(cv):
    X, Y = draw_clean_and_noisy_outputs()
    joint = KernelRidgeRegressor(KERNEL, cv=cv).fit(X, Y)
    separate = [KernelRidgeRegressor(KERNEL, cv=cv).fit(X, y) for y in Y.T]
    np.testing.assert_allclose(joint.lam_, [model.lam_ for model in separate])
    assert joint.lam_[1] > 100 * joint.lam_[0]
    assert_close(joint.predict(X)[:, 0], separate[0].predict(X), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("cv", [None, 3])
def test_tune_learns_one_lam_for_each_output(cv):
    tuned = kj.tune(kj.fit_ridge, KERNEL, *draw_clean_and_noisy_outputs(), lam=[1e-3, 1e-3], cv=cv)
    clean, noisy = tuned.model.regularisers["lam"]
    assert noisy > 10 * clean
