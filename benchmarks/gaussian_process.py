"""Gaussian processes in float32, beside dense float64, GPyTorch and GPJax."""

import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np

import kernels_jax as kj

from . import gaussian_process_baselines as baselines
from .harness import compute_rmse, generate_dataset, load_dataset, print_row, time_in_subprocess

ROW_COUNT, TEST_ROW_COUNT = 10_000, 2000
MAX_LIKELIHOOD_ERROR, MAX_GRADIENT_ERROR, MAX_VARIANCE_ERROR = 0.005, 0.1, 0.02
"""For each row, relative in norm, and relative at the worst point."""

MATRIX_FREE_POINT_COUNT = 200
"""The matrix-free variances that a CPU computes. Their time grows in proportion to their number."""

GPYTORCH_SETTINGS = [(100, 1), (400, 1), (1000, 1), (400, 0.1), (1000, 0.1), (None, 1)]
"""The preconditioner's rank and CG's tolerance, roughly by increasing time. None is Cholesky."""

GPYTORCH_SCHEDULE = [(1000, 100), (ROW_COUNT, 10)]
"""Adam steps on a subset and then on all rows. Wang et al. take 20 steps and then 3."""

PEER_TIMEOUT = 120


def get_initial_parameters(X):
    return np.log(np.r_[1, 0.1, np.full(X.shape[1], X.shape[1] ** 0.5)])


def load_problem(options, name):
    """X, y, the test points and the parameters; and the test targets."""
    X, y, T, target = load_dataset(options, name, ROW_COUNT, TEST_ROW_COUNT)
    return (X, y, T, get_initial_parameters(X)), target


def fit_process(X, y, values, **options):
    kernel = values[0] * kj.Matern32(values[2:])
    return kj.fit_gaussian_process(kernel, X, y, values[1], **options)


def prepare_likelihood(X, y, T, parameters, solver, backend="auto"):
    def compute(parameters, X, y):
        gp = fit_process(X, y, jnp.exp(parameters), solver=solver, backend=backend)
        return gp.compute_log_marginal_likelihood(backend=backend)

    differentiate = jax.jit(jax.value_and_grad(compute))
    return lambda: differentiate(np.float32(parameters), X, y)


def prepare_variances(X, y, T, parameters, solver, backend="auto"):
    fit = lambda: fit_process(X, y, np.exp(parameters), solver=solver, backend=backend)
    return lambda: fit().predict_variance(T, backend=backend)


def check_likelihood(result, reference):
    """Whether the value and the gradient are accurate, and their errors."""
    error = abs(result[0] - reference[0]) / ROW_COUNT
    gradient_error = np.linalg.norm(result[1] - reference[1]) / np.linalg.norm(reference[1])
    is_accurate = error <= MAX_LIKELIHOOD_ERROR and gradient_error <= MAX_GRADIENT_ERROR
    return is_accurate, f"likelihood {error:.1e} a row, gradient {gradient_error:.1%}"


def check_variances(result, reference):
    error = np.abs(result / reference[2][: len(result)] - 1).max()
    return error <= MAX_VARIANCE_ERROR, f"variances {error:.2%}"


def benchmark_gp_accuracy(options):
    for name in options.sets or ["elevators", "kin40k", "protein"]:
        (X, y, T, parameters), _ = load_problem(options, name)
        args = X, y, T[:MATRIX_FREE_POINT_COUNT], parameters
        reference = baselines.compute_dense_reference(*args)
        likelihood = check_likelihood(prepare_likelihood(*args, "cg")(), reference)[1]
        print_row(name, likelihood, check_variances(prepare_variances(*args, "cg")(), reference)[1])


def _time_and_check(label, check, reference, prepare, *args, repeats=1):
    """The time of a later call, or infinity if the result is not accurate."""
    try:
        run = time_in_subprocess(prepare, *args, repeats=repeats, timeout=2 * PEER_TIMEOUT)
    except multiprocessing.TimeoutError:
        print_row(f"  {label}", f"not finished in {2 * PEER_TIMEOUT} s")
        return np.inf
    is_accurate, errors = check(run.result, reference)
    print_row(f"  {label}", run, errors)
    return np.fmin(run.first, run.later) if is_accurate else np.inf


def benchmark_gp_speed(options, backend="auto"):
    """Each time includes the fit. A peer counts at its fastest setting that is accurate."""
    for name in options.sets or ["elevators"]:
        args, _ = load_problem(options, name)
        reference = baselines.compute_dense_reference(*args)

        print_row(f"{name}, likelihood and gradient")
        task = check_likelihood, reference
        peers = [_time_and_check("GPJax", *task, baselines.prepare_gpjax_likelihood, *args)]
        for settings in GPYTORCH_SETTINGS:
            call = baselines.prepare_gpytorch_likelihood, *args, *settings
            peers.append(_time_and_check(f"GPyTorch, rank and tol {settings}", *task, *call))
            if np.isfinite(peers[-1]):
                break
        for solver in ("cg", "auto"):
            call = prepare_likelihood, *args, solver, backend
            seconds = _time_and_check(f"ours, solver={solver!r}", *task, *call)
            print_row("  ratio", f"{min(peers) / seconds:.1f}x")

        print_row(f"{name}, {TEST_ROW_COUNT} variances")
        task, gpytorch = (check_variances, reference), baselines.prepare_gpytorch_variances
        peers = [
            _time_and_check("GPJax", *task, baselines.prepare_gpjax_variances, *args),
            _time_and_check("GPyTorch, Cholesky", *task, gpytorch, *args, None, 1),
            _time_and_check("GPyTorch, LOVE", *task, gpytorch, *args, 100, 1, 100, repeats=0),
        ]
        seconds = _time_and_check("ours", *task, prepare_variances, *args, "auto", backend)
        print_row("  ratio", f"{min(peers) / seconds:.1f}x")


def time_large_problem(n, point_count, backend="auto", has_peer=False):
    X, y, T, _ = generate_dataset(n, 8, test_size=point_count)
    args = X, y, T, np.log(np.r_[1, 0.01, 3, 6, 6, np.full(5, 30)])
    calls = {
        "likelihood and gradient": (prepare_likelihood, "auto", backend),
        f"{point_count} variances": (prepare_variances, "auto", backend),
    }
    if has_peer:
        calls["GPyTorch likelihood"] = baselines.prepare_gpytorch_likelihood, 400, 1, True
        calls["GPyTorch variances"] = baselines.prepare_gpytorch_variances, 400, 0.01, None, True
    for label, (prepare, *settings) in calls.items():
        timeout = PEER_TIMEOUT if "GPyTorch" in label else None
        try:
            run = time_in_subprocess(
                prepare, *args, *settings, repeats=int(has_peer), timeout=timeout
            )
        except multiprocessing.TimeoutError:
            print_row(f"n = {n}, {label}", f"not finished in {timeout} s")
            continue
        value = run.result[0] / n if "likelihood" in label else run.result
        print_row(f"n = {n}, {label}", run, f"mean {np.mean(value):.4g}")


def benchmark_gp_large(options):
    time_large_problem(100_000, MATRIX_FREE_POINT_COUNT)


def prepare_tuning(X, y, T, parameters):
    def call():
        signal, noise, *lengthscale = np.exp(parameters)
        kernel = signal * kj.Matern32(lengthscale)
        gp = kj.tune(
            kj.fit_gaussian_process, kernel, X, y, noise_variance=noise, progress=False
        ).model
        return gp(T), gp.predict_variance(T) + gp.noise_variance

    return call


def benchmark_gp_tuned(options):
    """With `--methods ours`, GPyTorch is not run."""
    for name in options.sets or ["pol", "elevators", "kin40k", "protein"]:
        args, target = load_problem(options, name)
        calls = {"ours": (prepare_tuning, *args)}
        if options.methods != ["ours"]:
            calls["GPyTorch"] = baselines.prepare_gpytorch_tuning, *args, GPYTORCH_SCHEDULE
        for label, call in calls.items():
            run = time_in_subprocess(*call, repeats=0)
            mean, variance = run.result
            nlpd = np.mean((mean - target) ** 2 / variance + np.log(2 * np.pi * variance)) / 2
            scores = f"RMSE {compute_rmse(mean, target):.4f}", f"NLPD {nlpd:.4f}"
            print_row(f"{name}, {label}", f"{run.first:.0f} s", *scores)
