"""Gradients through fits, paths, stacks of fits, and fits to observed gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import kernels_jax as kj

from .harness import (
    compute_rmse,
    generate_dataset,
    load_dataset,
    print_row,
    time_call,
    time_in_subprocess,
)
from .ridge import predict_with_gpytorch, predict_with_tinygp


def _predict(X, y, T, ell, lam):
    return kj.fit_ridge(kj.Gaussian(ell), X, y, lam)(T)


def _prepare_jax(predict, data, lam, differentiate=True):
    """The hold-out loss and its gradient in the logarithms of the length scale and λ."""
    jax.config.update("jax_enable_x64", data[0].dtype == np.float64)

    def loss(p, X, y, T, target):
        return jnp.mean((predict(X, y, T, *jnp.exp(p)) - target) ** 2)

    run = jax.jit(jax.value_and_grad(loss) if differentiate else loss)
    return lambda: run(np.log([1.7, lam], dtype=data[0].dtype), *data)


def _prepare_gpytorch(data, lam, tol):
    import gpytorch
    import torch

    X, y, T, target = map(torch.tensor, data)

    def call():
        kernel, shift = gpytorch.kernels.RBFKernel(), torch.tensor(lam, requires_grad=True)
        kernel.initialize(lengthscale=1.7)
        loss = ((predict_with_gpytorch(kernel, X, y, T, shift, tol) - target) ** 2).mean()
        with (
            gpytorch.settings.max_preconditioner_size(100),
            gpytorch.settings.cg_tolerance(tol),
        ):
            loss.backward()
        gradient_value = kernel.raw_lengthscale.grad / torch.sigmoid(kernel.raw_lengthscale)
        return loss.item(), np.array([1.7 * gradient_value.item(), lam * shift.grad.item()])

    return call


def benchmark_gradient(options, lam=1e-5):
    data = load_dataset(options, "kin40k", 10_000, 2000)
    exact = time_in_subprocess(
        _prepare_jax, _predict, [np.float64(a) for a in data], lam, repeats=0
    ).result[1]
    error = lambda run: np.linalg.norm(run.result[1] - exact) / np.linalg.norm(exact)
    runs = {"ours": time_in_subprocess(_prepare_jax, _predict, data, lam, repeats=3)}
    runs["tinygp"] = time_in_subprocess(_prepare_jax, predict_with_tinygp, data, lam)
    for tol in (1e-1, 1e-2, 1e-3):
        runs[f"GPyTorch, tol {tol}"] = time_in_subprocess(_prepare_gpytorch, data, lam, tol)
    for name, run in runs.items():
        print_row(
            name,
            run,
            f"gradient error {error(run):.0e}",
            f"{run.later / runs['ours'].later:.1f}x ours",
        )
    fit = time_in_subprocess(_prepare_jax, _predict, data, lam, False, repeats=3)
    print_row("value and gradient", f"{runs['ours'].later / fit.later:.1f} fits")


def benchmark_gradient_memory(options):
    print_row(
        "n = 50,000",
        time_in_subprocess(_prepare_jax, _predict, generate_dataset(50_000, 8), 1e-5, repeats=0),
    )


def benchmark_path(options):
    X, y, *_ = load_dataset(options, "kin40k", 10_000)
    for fit, smallest in [(kj.fit_ridge, -6), (kj.fit_coefficient, -9)]:
        kernel, lams = kj.Gaussian(1.7), np.logspace(-1, smallest, 30)
        single_run = time_call(lambda: fit(kernel, X, y, lams[-1]), 2)  # noqa: B023
        path_run = time_call(lambda: kj.path(fit, kernel, X, y, lam=lams), 2)  # noqa: B023
        print_row(
            fit.__name__,
            f"one {single_run.later:.2f} s, 30 {path_run.later:.2f} s",
            f"{path_run.later / single_run.later:.1f} fits",
        )


def benchmark_tasks(options):
    X, y, *_ = generate_dataset(50_000, 4)
    X, y = jnp.asarray(X.reshape(1000, 50, 4)), jnp.asarray(y.reshape(1000, 50))

    def solve_with_cholesky(X, y):
        K = jnp.exp(-0.5 * ((X[:, None] - X[None]) ** 2).sum(2))
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(K + 0.05 * jnp.eye(50)), y)

    fits = (solve_with_cholesky, lambda X, y: kj.fit_ridge(kj.Gaussian(), X, y, 1e-3).coef)
    peer, run = (time_call(lambda f=jax.jit(jax.vmap(fit)): f(X, y), 30) for fit in fits)  # noqa: B008
    print_row(
        "1,000 fits of 50 points",
        f"Cholesky {peer.later:.4f} s, ours {run.later:.4f} s: {run.later / peer.later:.2f}x",
    )


def _prepare_forces(X, y, G, T, ell, lam):
    return lambda: kj.fit_ridge(kj.Gaussian(ell), X, y, lam, gradients=G)(T)


def _prepare_dense_forces(X, y, G, T, ell, lam):
    def call():
        (n, d), D = X.shape, (X[:, None] - X[None]) / ell**2
        K = np.exp(-0.5 * ell**2 * (D**2).sum(2))
        A = np.empty((n, d + 1, n, d + 1), X.dtype)
        A[:, 0, :, 0], A[:, 0, :, 1:] = K, K[..., None] * D
        for a in range(d):
            A[:, 1 + a, :, 0] = -K * D[..., a]
            A[:, 1 + a, :, 1:] = (-K * D[..., a])[..., None] * D
            A[:, 1 + a, :, 1 + a] += K / ell**2
        A = A.reshape(n * (d + 1), -1)
        A[np.diag_indices(len(A))] += n * lam
        factor = scipy.linalg.cho_factor(A.T, overwrite_a=True, check_finite=False)
        c = scipy.linalg.cho_solve(factor, np.c_[y, G].ravel(), check_finite=False).reshape(n, -1)
        E = (T[:, None] - X[None]) / ell**2
        return (np.exp(-0.5 * ell**2 * (E**2).sum(2)) * (c[:, 0] + (E * c[:, 1:]).sum(2))).sum(1)

    return call


def benchmark_forces(options):
    X, _, T, _ = generate_dataset(500, 30, test_size=200)
    energy = lambda X: np.cos(X / 2).sum(1) - 26.5
    args = X, energy(X), -np.sin(X / 2) / 2, T, 6.0, 1e-5
    peer, run = (
        time_in_subprocess(_prepare_dense_forces, *args, repeats=0),
        time_in_subprocess(_prepare_forces, *args, repeats=3),
    )
    print_row("dense", peer, f"RMSE {compute_rmse(peer.result, energy(T)):.4f}")
    ratios = f"{peer.first / run.first:.1f}x first, {peer.first / run.later:.1f}x later"
    print_row("ours", run, f"RMSE {compute_rmse(run.result, energy(T)):.4f}", ratios)


def _prepare_forces_with_centers(X, y, G, T):
    return lambda: kj.fit_ridge(kj.Gaussian(6.0), X, y, 1e-5, gradients=G, centers=1000)(T)


def benchmark_forces_large(options):
    X, _, T, _ = generate_dataset(20_000, 30)
    compute_energy = lambda X: np.cos(X / 2).sum(1) - 26.5
    args = X, compute_energy(X), -np.sin(X / 2) / 2, T
    run = time_in_subprocess(_prepare_forces_with_centers, *args, repeats=0)
    error = compute_rmse(run.result, compute_energy(T)) / compute_energy(T).std()
    print_row("n = 20,000, d = 30, 1,000 centers", run, f"RMSE over the spread {error:.3f}")
