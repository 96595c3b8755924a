import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

import kernels_jax as kj

from . import reference
from .reference import assert_close, compute_gaussian, generate_problem, select_by_dtype


@pytest.mark.parametrize("options", [{}, {"solver": "cg"}, {"memory": 2**17}])
def test_ridge(options, dtype):
    X, y = generate_problem(200, dtype=dtype)
    Y, w = np.c_[y, 1e4 * X[:, 2]], np.arange(200) % 3
    f = kj.fit_ridge(kj.Gaussian(1.5), X, Y, 1e-4, weights=w, **options)
    baseline = KernelRidge(alpha=1e-4 * w.sum(), kernel="rbf", gamma=0.5 / 1.5**2)
    expected = baseline.fit(np.float64(X), np.float64(Y), w).predict(np.float64(X))
    assert f.info.converged and f(X).dtype == dtype
    for column in range(2):
        assert_close(f(X)[:, column], expected[:, column], select_by_dtype(dtype, 1e-3, 1e-8))


@pytest.mark.parametrize("options", [{}, {"memory": 2**18}])
@pytest.mark.parametrize(
    "kernel", [kj.Tanh(0.3, -1), lambda x, z: jnp.exp(-jnp.sum((x - 0.8 * z) ** 2) / 8)]
)
def test_coefficient(kernel, options, dtype):
    X, y = generate_problem(200, dtype=dtype)
    Y, K = np.c_[y, X[:, 2]], np.float64(kj.gram(kernel, X))
    f = kj.fit_coefficient(kernel, X, Y, 1e-7, **options)
    expected = K @ reference.solve_squared_penalty(K, Y, 1e-7)
    assert_close(f(X), expected, select_by_dtype(dtype, 2e-3, 1e-8))


def evaluate_cauchy(x, z):
    return 1 / (1 + jnp.sum((x - z) ** 2) / 4)


@pytest.mark.parametrize(
    ("kernel", "tau", "nu"),
    [
        (kj.Gaussian(1.5), 0.02, 0.1),
        (kj.Gaussian(1.5), 0.05, 1e-4),
        (kj.Gaussian(20.0), 0.05, 1e-6),
        (kj.Matern52(2.0), 0.05, 0.02),
        (kj.Polynomial(2), 0.1, 0.1),
        (kj.Polynomial(2), 0.1, 1e-6),
        (evaluate_cauchy, 0.03, 0.05),
    ],
)
@pytest.mark.slow
def test_derivative_penalty_matches_cvxpy(kernel, tau, nu):
    X, y = generate_problem(25, 4)
    f = kj.fit_derivative_penalty(kernel, X, y, tau, nu)
    optimum = reference.compute_derivative_penalty_optimum(kernel, X, y, tau, nu)
    assert reference.compute_derivative_penalty_objective(f, X, y, tau, nu) == pytest.approx(
        optimum, 1e-6
    )


@pytest.mark.parametrize("options", [{}, {"memory": 2**12}])
@pytest.mark.slow
def test_derivative_penalty_in_float32(options, float32):
    X, y = generate_problem(25, 4, float32)
    f = kj.fit_derivative_penalty(kj.Gaussian(1.5), X, y, 0.02, 0.1, **options)
    with jax.enable_x64():
        optimum = reference.compute_derivative_penalty_optimum(
            kj.Gaussian(1.5), np.float64(X), y, 0.02, 0.1
        )
    value = reference.compute_derivative_penalty_objective(f, X, y, 0.02, 0.1)
    assert value == pytest.approx(optimum, 1e-4)


@pytest.mark.parametrize("solver", ["direct", "cg"])
@pytest.mark.parametrize("values", [True, False])
@pytest.mark.slow
def test_observed_gradients(solver, values):
    (X, y), g, k = generate_problem(20), generate_problem(20, seed=1)[0], kj.Matern52(2.0)
    w, gamma = 1.0 + np.arange(20) % 2, np.linspace(0, 2, 20)
    options = {"weights": w, "gradients": g, "gradient_weights": gamma, "solver": solver}
    f = kj.fit_ridge(k, X, y if values else None, 1e-3, **options)
    G, W = reference.compute_jet_matrix(k, X), np.concatenate([w * values, *[w * gamma] * 3])
    c = np.linalg.solve(W[:, None] * G + 0.03 * np.eye(80), W * np.concatenate([y, *g.T]))
    assert_close(np.c_[f(X), f.gradient(X)], (G @ c).reshape(4, 20).T, 1e-8)
    assert f.rkhs_norm() == pytest.approx(np.sqrt(c @ G @ c))


@pytest.mark.slow
def test_prediction_shapes_and_gradients():
    X, y = generate_problem()
    f = kj.fit_ridge(kj.Gaussian(), X, y, 1e-3)
    assert (
        f(X[0]).shape == () and f(X.reshape(4, 10, 3)).shape == (4, 10) and f(X[:0]).shape == (0,)
    )
    differences = np.stack([(f(X + h) - f(X - h)) / 2e-6 for h in 1e-6 * np.eye(3)], 1)
    assert_close(f.gradient(X), differences, 1e-7)
    assert_close(jax.grad(f)(X[0]), differences[0], 1e-7)
    assert_close(jax.jit(f)(X), f(X), 1e-12)
    assert_close(f.derivative_norms(), np.sqrt(np.mean(differences**2, 0)), 1e-7)
    assert f.rkhs_norm() == pytest.approx(np.sqrt(f.coef @ compute_gaussian(X, X) @ f.coef))
    both = kj.fit_ridge(kj.Gaussian(), X, np.c_[y, 2 * y], 1e-3)
    assert_close(both.gradient(X)[:, 1], 2 * differences, 1e-7)


def test_vector_of_points():
    x = np.linspace(0, 3, 20)
    f = kj.fit_ridge(kj.Gaussian(), x, np.sin(x), 1e-6, gradients=np.cos(x))
    assert_close(f(x), np.sin(x), 1e-2)
    assert_close(f(x[:, None]), f(x), 0)
    assert_close(f.gradient(x), np.cos(x), 1e-2)


@pytest.mark.parametrize(
    "fit",
    [
        lambda *a, **k: kj.fit_ridge(*a, 1e-4, memory=2**16, **k),
        lambda *a, **k: kj.fit_coefficient(*a, 1e-6, memory=2**16, **k),
        lambda *a, **k: kj.fit_derivative_penalty(*a, 0.02, 0.1, **k),
    ],
)
@pytest.mark.slow
def test_warm_start_saves_steps(fit):
    X, y = generate_problem(100)
    cold = fit(kj.Gaussian(), X, y)
    warm = fit(kj.Gaussian(), X, y, init=cold)
    assert warm.info.steps <= 2 < cold.info.steps
    assert_close(warm(X), cold(X), 1e-6)
