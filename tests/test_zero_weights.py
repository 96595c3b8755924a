"""The derivative with respect to a weight that is zero is the one-sided derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels_jax as kj

from .reference import assert_close, generate_problem

X, y = generate_problem(20)
X_TEST = generate_problem(5, seed=1)[0]
WEIGHTS = np.arange(20.0) % 4 / 2
IS_DELETED = WEIGHTS == 0


def build_prediction_loss(fit, kernel, **options):
    def compute_loss(lengthscale, X, y, weights, **extra):
        f = fit(kernel(lengthscale), X, y, weights=weights, **options, **extra)
        return jnp.sin(f(X_TEST.astype(X.dtype))).sum()

    return compute_loss


def build_loo_loss(fit):
    def compute_loss(lengthscale, X, y, weights, **extra):
        kernel = kj.Gaussian(lengthscale)
        return kj.validation_loss(fit, kernel, X, y, cv="loo", lam=1e-3, weights=weights, **extra)

    return compute_loss


LOSSES = {
    "l1.5": build_prediction_loss(kj.fit_coefficient, kj.Gaussian, lam=1e-2, q=1.5),
    "derivative": build_prediction_loss(kj.fit_derivative_penalty, kj.Gaussian, tau=0.02, nu=0.5),
    "derivative-unselected": build_prediction_loss(
        kj.fit_derivative_penalty, lambda ell: kj.Polynomial(2, lengthscale=ell), tau=0.15, nu=0.1
    ),
    "loo-ridge": build_loo_loss(kj.fit_ridge),
    "loo-l2": build_loo_loss(kj.fit_coefficient),
}
CASES = [pytest.param(name, marks=pytest.mark.slow) if "deriv" in name else name for name in LOSSES]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_gradient_matches_one_sided_differences(name):
    compute_loss, step = jax.jit(functools.partial(LOSSES[name], tol=1e-15, throw=False)), 1e-4
    direction = IS_DELETED * np.linspace(0.5, 1.5, len(X))
    losses = [float(compute_loss(1.5, X, y, WEIGHTS + i * step * direction)) for i in range(3)]
    gradient = jax.jit(jax.grad(LOSSES[name], 3))(1.5, X, y, WEIGHTS)
    assert gradient @ direction == pytest.approx(np.dot([-1.5, 2, -0.5], losses) / step, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_float32_gradient_matches_float64(name, float32):
    compute_gradient = jax.jit(jax.grad(LOSSES[name], 3))
    with jax.enable_x64(True):
        expected = np.asarray(compute_gradient(1.5, X, y, WEIGHTS))[IS_DELETED]
    actual = np.asarray(compute_gradient(*map(float32, (1.5, X, y, WEIGHTS))))[IS_DELETED]
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_padding_leaves_other_gradients_unchanged(name):
    compute_gradient = jax.jit(jax.grad(LOSSES[name], (0, 1, 2, 3)))
    expected = compute_gradient(1.5, *(a[~IS_DELETED] for a in (X, y, WEIGHTS)))
    padded = np.where(IS_DELETED[:, None], np.nan, X), np.where(IS_DELETED, 1e6, y)
    lengthscale_gradient, *row_gradients = compute_gradient(1.5, *padded, WEIGHTS)
    assert_close(lengthscale_gradient, expected[0], 1e-4)
    for gradient, expected_gradient in zip(row_gradients, expected[1:], strict=True):
        assert np.isfinite(gradient).all()
        assert_close(gradient[~IS_DELETED], expected_gradient, 1e-4)


@pytest.mark.slow
def test_exponent_near_one_gives_finite_tangents():
    loss = build_prediction_loss(kj.fit_coefficient, kj.Gaussian, lam=1e-5, q=1.001)
    _, tangent = jax.jvp(lambda weights: loss(1.5, X, y, weights), (WEIGHTS,), (WEIGHTS,))
    assert abs(tangent) < 1e-4
