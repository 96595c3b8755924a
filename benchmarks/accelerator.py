"""The core tests, and the fused back end beside its baselines, on an H100 or H200."""

import multiprocessing
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

import kernels_jax as kj

from . import accelerator_baselines as baselines
from . import gaussian_process
from .harness import (
    compute_rmse,
    create_worker,
    generate_dataset,
    load_dataset,
    print_row,
    time_in_subprocess,
    time_in_worker,
)

CORE_TESTS = ["fused", "kernels", "operators", "fits", "derivatives", "observations"]
PRODUCT_ROWS = 100_000
BASELINE_TIMEOUT = 40
"""The seconds that an iterative baseline gets for all of its tolerances."""

MAX_CHOLESKY_ROWS = 50_000
"""A larger matrix, its factor and the solver's workspace do not fit an H100's memory."""


class Cauchy(kj.Radial):
    def profile(self, r2):
        return 1 / (1 + r2)


KERNELS = {"Gaussian": kj.Gaussian, "Matern52": kj.Matern52, "Cauchy": Cauchy}


def benchmark_accelerator_tests(options):
    paths = [f"tests/test_{name}.py" for name in CORE_TESTS]
    workers = str(min(os.cpu_count(), 12))
    # Under xdist, pytest-benchmark issues a warning, and warnings are errors here.
    options = [
        "-q",
        "--tb=short",
        "-p",
        "no:benchmark",
        "-n",
        workers,
        "--dist=worksteal",
        "-m",
        "",
    ]
    subprocess.run([sys.executable, "-m", "pytest", *options, *paths], check=False)


def prepare_product(profile, X, V, needs_gradient, backend):
    X, V, kernel = jnp.asarray(X), jnp.asarray(V), KERNELS[profile]()
    multiply = lambda X: kj.matvec(kernel, X, X, V, backend=backend)
    if not needs_gradient:
        return lambda: multiply(X)
    differentiate = jax.jit(lambda X: jax.vjp(multiply, X)[1](V)[0])
    return lambda: differentiate(X)


def compute_expected_rows(profile, X, V, needs_gradient):
    """The first 32 rows in float64."""
    r2 = cdist(X[:32], X, "sqeuclidean")
    s = np.sqrt(5 * r2)
    K = {
        "Gaussian": np.exp(-r2 / 2),
        "Matern52": (1 + s + s**2 / 3) * np.exp(-s),
        "Cauchy": 1 / (1 + r2),
    }[profile]
    if not needs_gradient:
        return K @ V
    weights = 2 * K * (np.float64(V[:32]) @ V.T)
    return weights @ X - weights.sum(1, keepdims=True) * X[:32]


def benchmark_accelerator_products(options):
    cases = [("Gaussian", d, 1, False) for d in (3, 8, 50, 500)]
    cases += [(profile, 8, 1, False) for profile in ("Matern52", "Cauchy")]
    cases += [("Gaussian", d, *case) for case in ((16, False), (1, True)) for d in (8, 50)]
    rng = np.random.default_rng(0)
    with create_worker() as ours, create_worker() as theirs:
        for profile, d, column_count, needs_gradient in cases:
            X, V = (rng.standard_normal((PRODUCT_ROWS, k), np.float32) for k in (d, column_count))
            args = profile, X / np.float32(d**0.5), V, needs_gradient
            methods = {"PyTorch": baselines.prepare_chunked_torch}
            # At d = 500 KeOps takes seconds for each product, and longer to compile.
            methods |= {"KeOps": baselines.prepare_keops} if d < 500 else {}
            if (profile, column_count, needs_gradient) == ("Gaussian", 1, False):
                methods["FlashSinkhorn"] = baselines.prepare_flash_sinkhorn
            runs = {k: time_in_worker(theirs, f, *args, repeats=2) for k, f in methods.items()}
            best = min(run.later for run in runs.values())
            for backend in ("xla", "pallas"):
                runs[backend] = time_in_worker(ours, prepare_product, *args, backend, repeats=5)
            expected = compute_expected_rows(*args)
            errors = {k: np.linalg.norm(run.result[:32] - expected) for k, run in runs.items()}
            errors = {k: error / np.linalg.norm(expected) for k, error in errors.items()}
            print_row(
                f"{profile}, d = {d}, {'gradient' if needs_gradient else f't = {column_count}'}",
                *(
                    f"{name} {1e3 * run.later:.1f} ms ({errors[name]:.0e})"
                    for name, run in runs.items()
                ),
                f"{best / runs['pallas'].later:.1f}x, first {runs['pallas'].first:.1f} s",
            )


def prepare_fit(fit, X, y, T, lengthscale, *regularisers_and_options):
    *regularisers, options = regularisers_and_options
    X, y, T = jax.block_until_ready(jax.device_put((X, y, T)))

    def call():
        f = fit(kj.Gaussian(lengthscale), X, y, *regularisers, backend="pallas", **options)
        return f(T, backend="pallas"), f.info.steps

    return call


def time_gpytorch(args, target, expected_rmse):
    """The run at the loosest tolerance whose test error is within 1% of `expected_rmse`."""
    with create_worker() as worker:
        # A small problem compiles KeOps's kernel outside the time limit.
        small = args[0][:2000], args[1][:2000], *args[2:]
        time_in_worker(worker, baselines.prepare_gpytorch_keops, *small, 1.0, repeats=0)
        deadline = time.perf_counter() + BASELINE_TIMEOUT
        for tol in (1e-1, 3e-2, 1e-2, 3e-3, 1e-3):
            options = {
                "repeats": int(len(args[0]) <= 10**5),
                "timeout": deadline - time.perf_counter(),
            }
            try:
                run = time_in_worker(
                    worker, baselines.prepare_gpytorch_keops, *args, tol, **options
                )
            except multiprocessing.TimeoutError:
                print_row(f"  GPyTorch, tol {tol}", f"not finished in {options['timeout']:.0f} s")
                worker.terminate()
                return {}
            if compute_rmse(run.result, target) <= 1.01 * expected_rmse:
                break
    return {f"GPyTorch, tol {tol}": run}


def benchmark_accelerator_ridge(options):
    problems = {}
    if options.data is not None:
        problems["kin40k"] = load_dataset(options, "kin40k", 0.9, 2000), 1.7, 1e-6
        problems["protein"] = load_dataset(options, "protein", 0.9, 2000), 1.0, 1e-5
    for n in options.rows or [10**5, 10**6]:
        for d in (8, 50):
            problems[f"n = {n}, d = {d}"] = generate_dataset(n, d), d**0.5, 1e-6
    for name, ((X, y, T, target), *parameters) in problems.items():
        args = X, y, T, *parameters
        ours = time_in_subprocess(
            prepare_fit, kj.fit_ridge, *args, {}, repeats=1 + (len(X) < 10**6)
        )
        expected_rmse = compute_rmse(ours.result[0], target)
        print_row(name, ours, f"RMSE {expected_rmse:.4f}, {ours.result[1]} steps")
        runs = time_gpytorch(args, target, expected_rmse)
        if len(X) <= MAX_CHOLESKY_ROWS:
            runs["Cholesky"] = time_in_subprocess(baselines.prepare_cholesky, *args)
        for label, run in runs.items():
            later = np.fmin(run.first, run.later)
            ratios = f"{run.first / ours.first:.1f}x first, {later / ours.later:.1f}x later"
            print_row(f"  {label}", run, f"RMSE {compute_rmse(run.result, target):.4f}", ratios)


def benchmark_accelerator_scale(options):
    for label, fit, n, d, arguments in [
        ("ridge, 20,000 centers", kj.fit_ridge, 10**7, 8, (1e-6, {"centers": 20_000})),
        ("derivative penalty", kj.fit_derivative_penalty, 10**5, 50, (0.01, 0.01, {"tol": 1e-3})),
    ]:
        X, y, T, target = generate_dataset(n, d)
        run = time_in_subprocess(prepare_fit, fit, X, y, T, d**0.5, *arguments, repeats=0)
        summary = f"RMSE {compute_rmse(run.result[0], target):.4f}, {run.result[1]} steps"
        print_row(f"{label}, n = {n}", run, summary)


def benchmark_accelerator_gp(options):
    """At 10,000 rows beside GPyTorch and GPJax, and then matrix-free beside GPyTorch with KeOps."""
    if options.data is not None:
        gaussian_process.benchmark_gp_speed(options, backend="pallas")
    for n in options.rows or [10**5]:
        gaussian_process.time_large_problem(n, 2000, backend="pallas", has_peer=True)


def benchmark_accelerator(options):
    benchmark_accelerator_tests(options)
    benchmark_accelerator_products(options)
    benchmark_accelerator_ridge(options)
    benchmark_accelerator_scale(options)
    benchmark_accelerator_gp(options)
