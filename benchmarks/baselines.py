"""Other ways to select variables. One rule truncates the rankings of those that only rank."""

import contextlib
import io
import warnings

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.spatial.distance import cdist

from . import additive_spike_and_slab


def truncate_ranking(X, y, order, max_size=15):
    """The shortest leading subset whose kernel ridge leave-one-out error is near the least."""
    errors = [y**2]
    for size in range(1, min(max_size, len(order)) + 1):
        r2, best = cdist(X[:, order[:size]], X[:, order[:size]], "sqeuclidean") / size, None
        for width in (0.35, 0.7, 1.4, 2.8):
            values, U = np.linalg.eigh(np.exp(-r2 / (2 * width**2)))
            for shift in np.logspace(-5, 1, 7):
                squares = (U @ (y @ U / (values + shift)) / (U**2 @ (1 / (values + shift)))) ** 2
                best = squares if best is None or squares.mean() < best.mean() else best
        errors.append(best)
    excess = np.array(errors) - min(errors, key=np.mean)
    return order[: np.argmax(excess.mean(1) <= excess.std(1) / len(y) ** 0.5)]


def rank_by_ard_process(X, y):
    """A Gaussian process with a length scale for each column, by its marginal likelihood."""

    def compute_objective(p):
        U = X * np.exp(p[2:])
        K = np.exp(p[0] - cdist(U, U, "sqeuclidean") / 2)
        factor = scipy.linalg.cho_factor(K + np.exp(p[1]) * np.eye(len(y)))
        inverse = scipy.linalg.cho_solve(factor, np.eye(len(y)))
        alpha = inverse @ y
        M = inverse - np.outer(alpha, alpha)
        W = M * K
        gradients = (U * (W @ U)).sum(0) - W.sum(1) @ U**2
        value = y @ alpha / 2 + np.log(np.diag(factor[0])).sum()
        return value, np.r_[W.sum() / 2, np.exp(p[1]) * np.trace(M) / 2, gradients]

    start = np.r_[0, -2, np.full(X.shape[1], -np.log(X.shape[1]) / 2)]
    bounds = [(-7, 7)] * len(start)
    return scipy.optimize.minimize(
        compute_objective, start, jac=True, bounds=bounds, options={"maxiter": 150}
    ).x[2:]


def rank_by_extra_trees(X, y):
    from sklearn.ensemble import ExtraTreesRegressor

    return ExtraTreesRegressor(200, random_state=0).fit(X, y).feature_importances_


def rank_by_lasso(X, y):
    from sklearn.linear_model import lars_path

    return (lars_path(X, y, method="lasso", max_iter=40)[2] != 0).sum(1)


def rank_by_hsic_lasso(X, y):
    from pyHSICLasso import HSICLasso

    model, scores = HSICLasso(), np.zeros(X.shape[1])
    with contextlib.redirect_stdout(io.StringIO()):
        model.input(X, y)
        model.regression(min(15, X.shape[1] - 1), B=0 if X.size < 30_000 else 50, n_jobs=1)
    scores[model.get_index()] = model.get_index_score()
    return scores


def rank_by_lassonet(X, y):
    from lassonet import LassoNetRegressor

    model = LassoNetRegressor(verbose=0, random_state=0, torch_seed=0)
    model.path(np.float32(X), np.float32(y))
    return model.feature_importances_.numpy()


RANKERS = {
    function.__name__.removeprefix("rank_by_"): function
    for function in (
        rank_by_ard_process,
        rank_by_extra_trees,
        rank_by_lasso,
        rank_by_hsic_lasso,
        rank_by_lassonet,
    )
}


def select_by_boruta(X, y, is_class):
    """The confirmed columns, and the undecided ones that beat the shadows in the median."""
    from boruta import BorutaPy
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    forest = RandomForestClassifier if is_class else RandomForestRegressor
    options = {"class_weight": "balanced"} if is_class else {}
    selector = BorutaPy(
        forest(max_depth=5, max_features="sqrt", **options), 100, max_iter=30, random_state=0
    ).fit(X, y)
    return np.flatnonzero(selector.support_ | selector.support_weak_)


def select_by_knockpy(X, y, is_class):
    """Gaussian model-X knockoffs with the lasso statistic, at a false discovery rate of 0.1."""
    from knockpy import KnockoffFilter

    np.random.seed(0)
    # The default construction takes minutes on the widest problems.
    method = "mvr" if X.shape[1] <= 300 else "equicorrelated"
    knockoffs = KnockoffFilter(
        ksampler="gaussian", fstat="lasso", knockoff_kwargs={"method": method}
    )
    return np.flatnonzero(knockoffs.forward(X=X, y=y, fdr=0.1))


def select_by_lasso_cv(X, y, is_class):
    from sklearn.linear_model import LassoCV

    return np.flatnonzero(LassoCV().fit(X, y).coef_)


def select_by_additive_model(X, y, is_class):
    return additive_spike_and_slab.select_columns(X, y)


SELECTORS = {
    function.__name__.removeprefix("select_by_"): function
    for function in (
        select_by_boruta,
        select_by_knockpy,
        select_by_lasso_cv,
        select_by_additive_model,
    )
}


def select_columns(name, X, y, is_class=False):
    """Several outputs are replaced by the first."""
    X, y = (X - X.mean(0)) / X.std(0), np.reshape(y, (len(y), -1))[:, 0].astype(float)
    y = y if is_class else (y - y.mean()) / y.std()
    if name in SELECTORS:
        with warnings.catch_warnings(action="ignore"):
            return SELECTORS[name](X, y, is_class)
    return truncate_ranking(X, y, np.argsort(-RANKERS[name](X, y), kind="stable"))
