import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels_jax as kj

from .reference import (
    assert_close,
    compute_derivative_penalty_objective,
    compute_gaussian,
    generate_problem,
    select_by_dtype,
)
from .test_inputs import FITS, parametrize_fits, parametrize_fits_with_slow_marker

K = kj.Gaussian(1.5)


@pytest.mark.parametrize("n", [300, 5000])
@pytest.mark.parametrize("name", ["ridge", "coefficient"])
def test_matches_dense_least_squares(name, n, dtype):
    (X, y), w = generate_problem(n, dtype=dtype), np.arange(n) % 3
    Y, Z = np.c_[y, X[:, 2]], 1.5 * generate_problem(40, dtype=dtype, seed=1)[0]
    A, lams = compute_gaussian(X, Z, 1.5), [1e-3, 1e-5]
    penalty = compute_gaussian(Z, Z, 1.5) if name == "ridge" else 40 * np.eye(40)
    fits = kj.path(FITS[name], K, X, Y, lam=lams, weights=w, centers=Z)
    for lam, f in zip(
        lams, [fits[0], FITS[name](K, X, Y, lam=1e-5, weights=w, centers=Z)], strict=True
    ):
        alpha = np.linalg.solve(A.T * w @ A + lam * w.sum() * penalty, A.T * w @ Y)
        assert_close(f(X), A @ alpha, select_by_dtype(dtype, 3e-3, 1e-7))


def test_derivative_penalty_matches_cvxpy():
    X, y = generate_problem(80)
    Z, alpha = X[:12], cp.Variable(12)
    A, root = compute_gaussian(X, Z, 1.5), np.linalg.cholesky(compute_gaussian(Z, Z, 1.5)).T
    slopes = [A * (Z[:, a] - X[:, a, None]) / 1.5**2 for a in range(3)]
    penalty = 2 * sum(cp.norm(D @ alpha) for D in slopes) / 80**0.5 + 0.1 * cp.sum_squares(
        root @ alpha
    )
    best = cp.Problem(cp.Minimize(cp.sum_squares(A @ alpha - y) / 80 + 0.02 * penalty)).solve(
        cp.CLARABEL
    )
    f = FITS["derivative"](K, X, y, centers=Z)
    assert compute_derivative_penalty_objective(f, X, y, 0.02, 0.1) == pytest.approx(best, rel=1e-6)


@parametrize_fits
def test_enough_centers_give_the_exact_fit(fit, dtype):
    X, y = generate_problem(400, 2, dtype)
    X = np.tanh(X)
    f = fit(K, X, y, centers=200)
    assert f.centers.shape == (200, 2) and f(X).dtype == dtype
    assert_close(f(X), fit(K, X, y)(X), 0.03)


@parametrize_fits_with_slow_marker
def test_derivatives_include_centers(fit):
    (X, y), Z = generate_problem(60), generate_problem(10, seed=1)[0]

    def loss(p):
        f = fit(
            kj.Gaussian(p[0]),
            p[1] * X,
            p[2] * y,
            centers=Z + p[3] * Z**2 / 9,
            weights=1 + p[4] * y**2,
        )
        return jnp.sin(f(X + 0.1)).sum()

    point = np.ones(5)
    expected = np.array([(loss(point + h) - loss(point - h)) / 2e-4 for h in 1e-4 * np.eye(5)])
    assert_close(jax.jit(jax.grad(loss))(point), expected, 1e-5)


def test_memory_is_linear_in_the_rows(float32):
    X = jax.ShapeDtypeStruct((400_000, 4), np.float32)
    loss = lambda k, X: kj.fit_ridge(k, X, X[:, 0], 1e-5, centers=500)(X).sum()
    memory = jax.jit(jax.grad(loss)).lower(K, X).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 400_000 * 500 * 4 / 5


@pytest.mark.parametrize("centers", [0, 2.5, np.ones((4, 2)), np.full((4, 3), np.nan)])
def test_bad_centers(centers):
    with pytest.raises(ValueError, match="centers"):
        FITS["ridge"](K, *generate_problem(), centers=centers)


def test_too_many_centers_raise_memory_error():
    with pytest.raises(MemoryError, match=r"50000 centers needs \d+ GiB"):
        FITS["ridge"](K, *generate_problem(50_000), centers=50_000)


def test_wide_kernel_with_offset_is_accurate_in_float32(float32):
    X, y = generate_problem(50_000, 4, dtype=float32)
    Z, y = X[:300], y + 3
    f = kj.fit_ridge(kj.Gaussian(3.0), X, y, 1e-6, centers=Z, max_steps=30)
    A = compute_gaussian(X, Z, 3.0)
    best = A @ np.linalg.lstsq(A.T @ A + 0.05 * A[:300], A.T @ y, rcond=1e-15)[0]
    assert np.std(f(X) - y) < 1.01 * np.std(best - y)
