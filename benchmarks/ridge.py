"""Exact ridge, fit and prediction, beside scikit-learn, tinygp and GPyTorch."""

import jax
import numpy as np

import kernels_jax as kj

from .harness import (
    compute_rmse,
    generate_dataset,
    load_dataset,
    print_row,
    time_call,
    time_in_subprocess,
)


def prepare_ridge(X, y, T, ell, lam, tol=None):
    jax.devices()  # Device initialisation is not timed for any method.
    return lambda: kj.fit_ridge(kj.Gaussian(ell), X, y, lam, tol=tol)(T)


def prepare_scikit_learn(X, y, T, ell, lam):
    from sklearn.kernel_ridge import KernelRidge

    model = KernelRidge(alpha=len(X) * lam, kernel="rbf", gamma=0.5 / ell**2)
    return lambda: model.fit(X, y).predict(T)


def predict_with_tinygp(X, y, T, ell, lam):
    from tinygp import GaussianProcess, kernels, transforms

    kernel = transforms.Linear(1 / ell, kernels.ExpSquared())
    return GaussianProcess(kernel, X, diag=len(X) * lam).predict(y, T)


def prepare_tinygp(*args):
    import tinygp  # noqa: F401

    predict = jax.jit(predict_with_tinygp)
    return lambda: predict(*args)


def predict_with_gpytorch(kernel, X, y, T, lam, tol):
    import gpytorch

    with (
        gpytorch.settings.max_preconditioner_size(100),
        gpytorch.settings.cg_tolerance(tol),
        gpytorch.settings.max_cg_iterations(3000),
    ):
        K = kernel(X).evaluate_kernel()
        return kernel(T, X) @ K.add_diagonal(len(X) * lam).solve(y)


def prepare_gpytorch(X, y, T, ell, lam, tol):
    import gpytorch
    import torch

    X, y, T, lam = (torch.tensor(a) for a in (X, y, T, lam))
    kernel = gpytorch.kernels.RBFKernel().initialize(lengthscale=ell).requires_grad_(False)
    return lambda: predict_with_gpytorch(kernel, X, y, T, lam, tol).numpy()


def find_loosest_tolerance(prepare, args, y, expected_rmse, repeats):
    """The run at the loosest tolerance whose test error is within 1% of `goal`."""
    for tol in (1e-1, 3e-2, 1e-2, 3e-3, 1e-3):
        run = time_in_subprocess(prepare, *args, tol, repeats=repeats)
        if compute_rmse(run.result, y) <= 1.01 * expected_rmse:
            break
    return tol, run


def benchmark_ridge(options):
    for name, n, ell, lam in [
        ("kin40k", 20_000, 1.7, 1e-6),
        ("protein", 20_000, 1.0, 1e-5),
        ("elevators", 14_000, 8.0, 1e-5),
    ]:
        X, y, T, target = load_dataset(options, name, n, 2000)
        args = X, y, T, ell, lam
        peers = {"scikit-learn": time_in_subprocess(prepare_scikit_learn, *args, repeats=0)}
        peers["tinygp"] = time_in_subprocess(prepare_tinygp, *args, repeats=0)
        expected_rmse = compute_rmse(peers["scikit-learn"].result, target)
        tol, peers[f"GPyTorch, tol {tol}"] = find_loosest_tolerance(
            prepare_gpytorch, args, target, expected_rmse, 0
        )
        tol, loose = find_loosest_tolerance(prepare_ridge, args, target, expected_rmse, 1)
        best = min(
            run.first
            for run in peers.values()
            if compute_rmse(run.result, target) <= 1.01 * expected_rmse
        )
        for label, run in (
            peers | {"ours": time_in_subprocess(prepare_ridge, *args), f"ours, tol {tol}": loose}
        ).items():
            print_row(
                f"{name}, {label}",
                run,
                f"RMSE {compute_rmse(run.result, target):.4f}",
                f"{best / run.first:.1f}x",
            )


def benchmark_small(options):
    from sklearn.kernel_ridge import KernelRidge

    from kernels_jax.sklearn import KernelRidgeRegressor

    for dtype in (np.float32, np.float64):
        X, y, *_ = generate_dataset(100, 8, dtype)
        with jax.enable_x64(dtype == np.float64):
            calls = {
                "KernelRidge": lambda X=X, y=y: KernelRidge(0.1, kernel="rbf", gamma=0.125).fit(
                    X, y
                ),
                "fit_ridge": lambda X=X, y=y: kj.fit_ridge(kj.Gaussian(2.0), X, y, 1e-3).coef,
                "KernelRidgeRegressor": lambda X=X, y=y: KernelRidgeRegressor(
                    kj.Gaussian(2.0), 1e-3
                ).fit(X, y),
            }
            for name, call in calls.items():
                print_row(
                    f"100 rows, {dtype.__name__}, {name}",
                    f"{1e3 * time_call(call, 300).later:.2f} ms",
                )
