"""The derivative-penalty fit beside CVXPY, and at scale."""

import jax

import kernels_jax as kj

from .harness import compute_rmse, generate_dataset, print_row, time_in_subprocess


def _prepare_cvxpy(X, y):
    from tests.reference import compute_derivative_penalty_optimum

    jax.config.update("jax_enable_x64", True)
    return lambda: compute_derivative_penalty_optimum(kj.Gaussian(4.0), X, y, 0.01, 0.1)


def _prepare_fit(X, y):
    from tests.reference import compute_derivative_penalty_objective

    jax.config.update("jax_enable_x64", True)
    fit = lambda: kj.fit_derivative_penalty(kj.Gaussian(4.0), X, y, 0.01, 0.1, tol=1e-8)
    return lambda: compute_derivative_penalty_objective(fit(), X, y, 0.01, 0.1)


def benchmark_denovas(options):
    X, y, *_ = generate_dataset(100, 20, float)
    peer, run = (
        time_in_subprocess(_prepare_cvxpy, X, y, repeats=0),
        time_in_subprocess(_prepare_fit, X, y, repeats=5),
    )
    print_row("CVXPY", peer, f"objective {peer.result:.9f}")
    ratios = f"{peer.first / run.first:.0f}x first, {peer.first / run.later:.0f}x later"
    print_row("ours", run, f"objective {run.result:.9f}", ratios)


def _prepare_large(X, y, T, tol, centers):
    def call():
        kernel = kj.Gaussian(X.shape[1] ** 0.5)
        f = kj.fit_derivative_penalty(kernel, X, y, 0.01, 0.01, tol=tol, centers=centers)
        return f(T), f.info

    return call


def benchmark_denovas_large(options):
    for n, d, tol, centers in [
        (2000, 50, 1e-4, None),
        (2000, 500, 1e-3, None),
        (20_000, 50, 1e-3, None),
        (20_000, 50, 1e-3, 1000),
        (10_000, 5, 1e-3, None),
        (10_000, 5, 1e-3, 500),
        (200_000, 5, 1e-3, 500),
    ]:
        X, y, T, target = generate_dataset(n, d)
        run = time_in_subprocess(_prepare_large, X, y, T, tol, centers, repeats=0)
        print_row(
            f"n = {n}, d = {d}, centers = {centers}",
            run,
            f"RMSE {compute_rmse(run.result[0], target):.3f}",
            run.result[1],
        )
