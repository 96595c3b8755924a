import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels_jax as kj
from kernels_jax.sklearn import CoefficientRegressor

from .reference import assert_close, generate_problem, select_by_dtype


def compute_objective(K, y, alpha, lam, q):
    return np.mean((K @ alpha - y) ** 2) + lam * len(y) ** (q - 1) * np.sum(np.abs(alpha) ** q)


def compute_optimum(K, y, penalty):
    alpha = cp.Variable(len(y))
    return cp.Problem(cp.Minimize(cp.sum_squares(K @ alpha - y) / len(y) + penalty(alpha))).solve(
        cp.CLARABEL
    )


@pytest.mark.parametrize("q", [1, 1.1, 1.5])
@pytest.mark.parametrize("kernel", [kj.Gaussian(1.5), lambda x, z: jnp.tanh(x @ z / 2 - x[0])])
def test_matches_cvxpy(kernel, q, dtype):
    X, y = generate_problem(50, dtype=dtype)
    K = np.float64(kj.gram(kernel, X))
    for lam in [1e-2, 1e-4] + [1e-6] * (dtype == np.float64):
        alpha = np.float64(kj.fit_coefficient(kernel, X, y, lam, q=q).coef)
        best = compute_optimum(
            K, y, lambda a, lam=lam: lam * 50 ** (q - 1) * cp.sum(cp.abs(a) ** q)
        )
        assert compute_objective(K, y, alpha, lam, q) == pytest.approx(
            best, rel=select_by_dtype(dtype, 1e-3, 1e-6)
        )


@pytest.mark.parametrize(("n", "options"), [(60, {"solver": "cg"}), (1300, {})])
@pytest.mark.slow
def test_sparse_fit_meets_its_conditions_and_prunes(n, options):
    X, y = generate_problem(n)
    f = kj.fit_coefficient(kj.Gaussian(), X, y, 3e-3, q=1, **options)
    slope = 2 / n * np.asarray(kj.matvec(kj.Gaussian(), X, X, y - f(X))) / 3e-3
    support = np.asarray(f.coef != 0)
    assert np.abs(slope).max() < 1 + 1e-5
    assert_close(slope[support], np.sign(f.coef[support]), 1e-5)
    assert len(f.prune().centers) == support.sum() < n / 2
    assert_close(f.prune()(X), f(X), 1e-12)


def create_group_prox(size):
    def prox(v, step):
        groups = v.reshape(-1, 5)
        lengths = jnp.sqrt((groups**2).sum(1, keepdims=True) + 1e-300)
        return (groups * jnp.maximum(0, 1 - size * step / lengths)).ravel()

    return prox


def test_custom_prox_matches_cvxpy():
    X, y = generate_problem(50)
    K = np.asarray(kj.gram(kj.Tanh(), X))
    alpha = np.asarray(kj.fit_coefficient(kj.Tanh(), X, y, 1e-2, prox=create_group_prox(1)).coef)
    value = (
        np.mean((K @ alpha - y) ** 2) + 1e-2 * np.linalg.norm(alpha.reshape(-1, 5), axis=1).sum()
    )
    best = compute_optimum(
        K, y, lambda a: 1e-2 * sum(cp.norm(a[i : i + 5]) for i in range(0, 50, 5))
    )
    assert value == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("q", [1, 1.5, None])
@pytest.mark.slow
def test_derivatives(q):
    X, y = generate_problem(30)

    def loss(p):
        form = {"q": q} if q else {"prox": create_group_prox(p[2])}
        weights = 1 + p[2] * X[:, 0] ** 2
        f = kj.fit_coefficient(kj.Gaussian(p[0]), X, p[3] * y, 3e-3 * p[1], weights=weights, **form)
        return jnp.sin(f(X + 0.1)).sum()

    point = np.ones(4)
    expected = np.array([(loss(point + h) - loss(point - h)) / 2e-4 for h in 1e-4 * np.eye(4)])
    for mode in (jax.grad, jax.jacfwd):
        assert_close(jax.jit(mode(loss))(point), expected, 1e-5)


@pytest.mark.parametrize("q", [1, 1.5])
@pytest.mark.slow
def test_weights_scale_and_columns(q):
    (X, y), w = generate_problem(30), np.arange(30) % 3
    expected = kj.fit_coefficient(kj.Gaussian(), X.repeat(w, 0), y.repeat(w), 1e-3, q=q)(X)
    f = kj.fit_coefficient(
        kj.Gaussian(), X, 1e8 * np.c_[y, -y, 0 * y], 1e-3 * 1e8 ** (2 - q), q=q, weights=w
    )
    assert_close(f(X) / 1e8, np.c_[expected, -expected, 0 * y], 1e-5)


@pytest.mark.slow
def test_estimator_tunes_a_sparse_fit(float32):
    (X, y), new = generate_problem(100, dtype=float32), generate_problem(100, dtype=float32, seed=1)
    estimator = CoefficientRegressor(kj.Gaussian(1.5), q=1).fit(X, y)
    assert estimator.score(*new) > 0.7 and (estimator.model_.fit.coef == 0).sum() > 30


@pytest.mark.parametrize(
    "options", [{"q": 0.5}, {"q": 1, "prox": create_group_prox(1)}, {"prox": lambda v, s: s}]
)
def test_bad_penalties(options):
    with pytest.raises(ValueError, match=r"q must|prox must"):
        kj.fit_coefficient(kj.Gaussian(), *generate_problem(), 0.1, **options)
