"""Independent float64 answers, in NumPy, SciPy and CVXPY."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist


def generate_problem(n=40, d=3, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 0] * X[:, min(1, d - 1)] + 0.1 * rng.normal(size=n)
    return X.astype(dtype), y.astype(dtype)


def compute_distances(X, Z, lengthscale=1.0):
    return cdist(np.float64(X) / lengthscale, np.float64(Z) / lengthscale)


def compute_gaussian(X, Z, lengthscale=1.0):
    return np.exp(-0.5 * compute_distances(X, Z, lengthscale) ** 2)


def solve_ridge(K, y, lam):
    return np.linalg.solve(K + len(K) * lam * np.eye(len(K)), np.float64(y))


def solve_squared_penalty(K, y, lam):
    n = len(K)
    stacked = np.vstack([K, n * np.sqrt(lam) * np.eye(n)])
    return np.linalg.lstsq(stacked, np.concatenate([y, 0 * y]).astype(float))[0]


def compute_jet_matrix(kernel, X):
    """G, ordered as values, then ∂₁ at each point, then ∂₂, and so on."""

    @jax.jit
    def blocks(X):
        def pairs(fn):
            return jax.vmap(jax.vmap(fn, (None, 0)), (0, None))(X, X)

        return pairs(kernel), pairs(jax.grad(kernel)), pairs(jax.jacfwd(jax.grad(kernel), 1))

    K, left, both = map(np.asarray, blocks(X))
    n, d = X.shape
    left = left.transpose(2, 0, 1).reshape(n * d, n)
    return np.block([[K, left.T], [left, both.transpose(2, 0, 3, 1).reshape(n * d, n * d)]])


def compute_derivative_penalty_optimum(kernel, X, y, tau, nu):
    """The primal problem, in an orthonormal basis of the span of the representers."""
    cp = pytest.importorskip("cvxpy")
    n, d = X.shape
    values, vectors = np.linalg.eigh(compute_jet_matrix(kernel, X))
    keep = values > 1e-14 * values[-1]
    F = (vectors[:, keep] * np.sqrt(values[keep])).reshape(d + 1, n, -1)
    f = cp.Variable(keep.sum())
    penalty = sum(cp.norm(D @ f) for D in F[1:]) / np.sqrt(n)
    objective = cp.sum_squares(y - F[0] @ f) / n + tau * (2 * penalty + nu * cp.sum_squares(f))
    return cp.Problem(cp.Minimize(objective)).solve(solver=cp.CLARABEL)


def compute_derivative_penalty_objective(f, X, y, tau, nu):
    penalty = 2 * f.derivative_norms(X).sum() + nu * f.rkhs_norm() ** 2
    return np.mean((y - f(X)) ** 2) + tau * penalty


def assert_close(actual, expected, tol):
    """Within `tol` of the largest expected value."""
    assert np.shape(actual) == np.shape(expected)
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * np.abs(expected).max())


def select_by_dtype(dtype, single, double):
    return single if dtype == np.float32 else double


def compute_operator_gram(kernel, left, right):
    """Lᵢ Rⱼ k by nested autodiff, pair by pair, for lists of (points, operator)."""

    def compute_block(X, L, Z, R):
        def compute_entry(x, z):
            apply_right = lambda x: jnp.ravel(R(lambda z: kernel(x, z), z))
            apply_left = lambda unit: jnp.ravel(L(lambda x: apply_right(x) @ unit, x))
            return jax.vmap(apply_left, out_axes=1)(jnp.eye(len(apply_right(x))))

        block = jax.jit(jax.vmap(jax.vmap(compute_entry, (None, 0), 1), (0, None)))(X, Z)
        return np.reshape(block, (block.shape[0] * block.shape[1], -1))

    return np.block([[compute_block(*a, *b) for b in right] for a in left])
