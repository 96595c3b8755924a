"""The coefficient fits beside SciPy and Lasso, and tuning on real series."""

import jax
import numpy as np
import scipy.linalg
import scipy.spatial

import kernels_jax as kj

from .harness import compute_rmse, generate_dataset, load_dataset, print_row, time_in_subprocess


def _prepare_squared(X, y, T, lam):
    return lambda: kj.fit_coefficient(kj.Tanh(1 / X.shape[1], -1), X, y, lam)(T)


def _prepare_dense(X, y, T, lam):
    def call():
        # In float32 these normal equations are not positive definite.
        K, test = (np.tanh(np.float64(A) @ X.T / X.shape[1] - 1) for A in (X, T))
        normal = K.T @ K
        normal[np.diag_indices(len(X))] += lam * len(X) ** 2
        return test @ scipy.linalg.cho_solve(
            scipy.linalg.cho_factor(normal.T, overwrite_a=True), y @ K
        )

    return call


def benchmark_squared(options):
    X, y, T, target = load_dataset(options, "kin40k", 10_000, 2000)
    for lam in (1e-7, 1e-9):
        peer, run = (
            time_in_subprocess(_prepare_dense, X, y, T, lam, repeats=0),
            time_in_subprocess(_prepare_squared, X, y, T, lam),
        )
        print_row(f"lam = {lam}, SciPy", peer, f"RMSE {compute_rmse(peer.result, target):.4f}")
        ratios = f"{peer.first / run.first:.1f}x first, {peer.first / run.later:.1f}x later"
        print_row(f"lam = {lam}, ours", run, f"RMSE {compute_rmse(run.result, target):.4f}", ratios)


def _compute_gap(K, y, alpha, lam):
    """The duality gap over the primal value."""
    r, n = y - K @ alpha, len(y)
    primal = r @ r / n + lam * np.abs(alpha).sum()
    r = r * min(1, lam * n / 2 / np.abs(r @ K).max())
    return 1 - (2 * r @ y - r @ r) / n / primal


def _prepare_sparse(X, y, lam, tol):
    jax.config.update("jax_enable_x64", True)
    return lambda: kj.fit_coefficient(kj.Gaussian(2.0), X, y, lam, q=1, tol=tol).coef


def _prepare_coordinate_descent(K, y, lam, tol):
    from sklearn.linear_model import Lasso

    model, K = Lasso(lam / 2, fit_intercept=False, tol=tol, max_iter=4000), np.asfortranarray(K)
    return lambda: model.fit(K, y).coef_


def benchmark_lasso(options, tol=1e-4):
    X, y, *_ = generate_dataset(5000, 8, np.float64)
    K = np.exp(-scipy.spatial.distance.cdist(X, X, "sqeuclidean") / 8)
    for lam in (1e-2, 1e-3):
        run = time_in_subprocess(_prepare_sparse, X, y, lam, tol)
        # Lasso's tolerance is relative to mean(y²), and ours to the objective.
        objective = np.mean((y - K @ run.result) ** 2) + lam * np.abs(run.result).sum()
        peer = time_in_subprocess(
            _prepare_coordinate_descent, K, y, lam, tol * objective / np.mean(y**2) / 2, repeats=0
        )
        for name, r in {"Lasso": peer, "ours": run}.items():
            summary = (
                f"gap {_compute_gap(K, y, r.result, lam):.0e}, {np.count_nonzero(r.result)} nonzero"
            )
            print_row(f"lam = {lam}, {name}", r, summary, f"{peer.first / r.first:.1f}x")


def benchmark_series(options):
    """Forecasts of the last quarter of a series, from lagged values and the time."""
    from sklearn.model_selection import KFold, TimeSeriesSplit
    from statsmodels.datasets import co2, sunspots

    from kernels_jax.sklearn import CoefficientRegressor

    monthly = co2.load_pandas().data["co2"].resample("MS").mean().dropna().to_numpy()
    for name, values, horizon in [
        ("CO2, a year ahead", monthly, 12),
        ("sunspots, five years ahead", sunspots.load_pandas().data["SUNACTIVITY"].to_numpy(), 5),
    ]:
        windows = np.lib.stride_tricks.sliding_window_view(values, 13 + horizon)
        X = np.c_[windows[:, :12] - windows[:, 12:13], windows[:, 12], np.arange(len(windows))]
        y, split_index = windows[:, -1] - windows[:, 12], 3 * len(X) // 4
        train = slice(split_index - horizon)
        print_row(
            f"{name}", f"mean change: RMSE {compute_rmse(y[train].mean(), y[split_index:]):.3g}"
        )
        for label, cv in {
            "shuffled": KFold(5, shuffle=True, random_state=0),
            "blocked": kj.BlockedKFold(5, gap=12 + horizon),
            "forward": TimeSeriesSplit(5, gap=horizon),
        }.items():
            model = CoefficientRegressor(kj.Gaussian(3.0), cv=cv, learn_kernel=True).fit(
                X[train], y[train]
            )
            parameters = f"lengthscale {model.kernel_.lengthscale:.2g}, lam {model.lam_:.1e}"
            print_row(
                f"  {label}",
                f"RMSE {compute_rmse(model.predict(X[split_index:]), y[split_index:]):.3g}",
                parameters,
            )
