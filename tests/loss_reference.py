"""Problems for each loss, and their optimal objectives from CVXPY."""

import warnings

import numpy as np
import pytest

import kernels_jax as kj

from .reference import compute_gaussian, compute_jet_matrix

CLASS_COUNT, DELTA, LEVEL, NU, LENGTHSCALE = 3, 0.3, 0.8, 0.1, 1.5
KERNEL = kj.Gaussian(LENGTHSCALE)
LOSSES = {
    "huber": kj.losses.Huber(DELTA),
    "quantile": kj.losses.Quantile(LEVEL),
    "logistic": kj.losses.Logistic(),
    "softmax": kj.losses.Softmax(CLASS_COUNT),
    "poisson": kj.losses.Poisson(),
}
CENTER_COUNT = 12
PENALTIES = ["ridge", "ridge_centers", "l2", "l2_centers", "l1.5", "l1", "prox", "derivative"]


def create_problem(name, n=40, d=2, seed=0, dtype=np.float64):
    """X, y and weights, some of them zero."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    f = np.sin(2 * X[:, 0]) + 0.5 * X[:, 0]
    y = {
        "logistic": lambda: 2 * f + rng.logistic(size=n) > 0,
        "softmax": lambda: np.argmax(np.outer(2 * f, [-1, 0, 1]) + rng.gumbel(size=(n, 3)), 1),
        "poisson": lambda: rng.poisson(np.exp(1 + f)),
    }.get(name, lambda: f + 0.3 * rng.standard_t(2.5, n))()
    weights = rng.choice([0, 0.5, 1, 3], n, p=[0.1, 0.3, 0.4, 0.2])
    return X.astype(dtype), y.astype(dtype), weights.astype(dtype)


def apply_nonnegative_prox(v, step):
    """The prox of Σ αⱼ over α ≥ 0."""
    return (v - step).clip(0)


def fit_penalty(penalty, X, y, lam, kernel=KERNEL, **options):
    if penalty.endswith("centers"):
        options.setdefault("centers", X[:CENTER_COUNT])
    if penalty.startswith("ridge"):
        return kj.fit_ridge(kernel, X, y, lam, **options)
    if penalty == "derivative":
        return kj.fit_derivative_penalty(kernel, X, y, lam, NU, **options)
    if penalty == "prox":
        return kj.fit_coefficient(kernel, X, y, lam, prox=apply_nonnegative_prox, **options)
    q = float(penalty.removesuffix("_centers")[1:])
    return kj.fit_coefficient(kernel, X, y, lam, q=q, **options)


def _express_loss(cp, name, F, y, w):
    """The data term for predictions F with one column for each output."""
    f, r = F[:, 0], y - F[:, 0]
    if name == "softmax":
        labelled = cp.sum(cp.multiply(np.eye(CLASS_COUNT)[y.astype(int)], F), axis=1)
        return w @ (cp.log_sum_exp(F, axis=1) - labelled)
    return (
        w
        @ {
            "huber": lambda: cp.huber(r, DELTA),
            "quantile": lambda: cp.maximum(LEVEL * r, (LEVEL - 1) * r),
            "logistic": lambda: cp.logistic(f) - cp.multiply(y, f),
            "poisson": lambda: cp.exp(f) - cp.multiply(y, f),
        }[name]()
    )


def _express_coefficient_penalty(cp, penalty, alpha, w):
    if penalty == "l2_centers":
        return CENTER_COUNT * cp.sum_squares(alpha)
    if penalty == "prox":
        return cp.sum(alpha)
    q = float(penalty[1:])
    return cp.sum(cp.power(cp.abs(cp.multiply(w[:, None] ** (1 / q - 1), alpha)), q))


def _compute_features(G):
    values, vectors = np.linalg.eigh(G)
    is_kept = values > 1e-14 * values[-1]
    return vectors[:, is_kept] * np.sqrt(values[is_kept])


def solve_with_cvxpy(name, penalty, X, y, weights, lam):
    """The optimal objective. Rows of zero weight are deleted."""
    cp = pytest.importorskip("cvxpy")
    Z, is_used = X[:CENTER_COUNT], weights > 0
    X, y, w = X[is_used], y[is_used], weights[is_used] / weights.sum()
    Z = Z if penalty.endswith("centers") else X
    K, t = compute_gaussian(X, Z, LENGTHSCALE), CLASS_COUNT if name == "softmax" else 1
    if penalty == "derivative":
        A, *partials = np.split(_compute_features(compute_jet_matrix(KERNEL, X)), 1 + X.shape[1])
        x = cp.Variable((A.shape[1], t))
        norms = sum(cp.norm((np.sqrt(w)[:, None] * D) @ x, "fro") for D in partials)
        value = 2 * norms + NU * cp.sum_squares(x)
    elif penalty.startswith("ridge"):
        A = _compute_features(compute_gaussian(Z, Z, LENGTHSCALE))
        A = A if penalty == "ridge" else K @ np.linalg.pinv(A).T
        x = cp.Variable((A.shape[1], t))
        value = cp.sum_squares(x)
    else:
        A, x = K, cp.Variable((len(Z), t), nonneg=penalty == "prox")
        value = _express_coefficient_penalty(cp, penalty, x, w)
    problem = cp.Problem(cp.Minimize(_express_loss(cp, name, A @ x, y, w) + lam * value))
    with warnings.catch_warnings():
        # CVXPY warns if it reaches only its default accuracy, and about its own back ends.
        warnings.simplefilter("ignore", UserWarning)
        return problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)


def evaluate_objective(name, penalty, f, X, y, weights, lam):
    """The objective of the fit `f`, by the same expressions."""
    cp = pytest.importorskip("cvxpy")
    w, alpha = weights / weights.sum(), np.reshape(f.coef, (len(f.coef), -1))
    if penalty == "derivative":
        squares = np.reshape(f.gradient(X), (len(X), -1, X.shape[1])) ** 2
        norms = np.sqrt(w @ squares.sum(1)).sum()
        value = 2 * norms + NU * np.sum(np.square(f.rkhs_norm()))
    elif penalty.startswith("ridge"):
        value = np.sum(alpha * (compute_gaussian(f.centers, f.centers, LENGTHSCALE) @ alpha))
    else:
        is_used = slice(None) if penalty == "l2_centers" else w > 0
        value = _express_coefficient_penalty(cp, penalty, alpha[is_used], w[w > 0]).value
    F = cp.Constant(np.reshape(f(X), (len(X), -1)))
    return _express_loss(cp, name, F, y, w).value + lam * value
