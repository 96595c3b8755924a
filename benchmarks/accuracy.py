"""Default settings in float32, and learnt kernels beside published errors."""

import time

import numpy as np

import kernels_jax as kj

from .harness import compute_rmse, load_dataset, print_row

PUBLISHED = {"pol": 0.151, "elevators": 0.394, "kin40k": 0.099, "protein": 0.536}
"""Exact Gaussian processes, in Wang et al. (NeurIPS 2019)."""


def benchmark_float32(options):
    """Each fit raises if it fails."""
    for name in ["airfoil", "concrete", "energy", "pumadyn32nm", *PUBLISHED]:
        X, y, T, target = load_dataset(options, name, 0.8)
        kernel = kj.Gaussian(X.shape[1] ** 0.5)
        fits = [kj.fit_ridge(kernel, X, y, lam) for lam in (1e-2, 1e-4, 1e-6)]
        fits.append(kj.fit_coefficient(kernel, X, y, 1e-8))
        fits.append(kj.fit_derivative_penalty(kernel, X[:2000], y[:2000], 1e-2, 0.1))
        print_row(
            name, *(f"{compute_rmse(f(T), target):.3f} in {f.info.steps:3} steps" for f in fits)
        )


def benchmark_tuned(options):
    for name, published in PUBLISHED.items():
        X, y, T, target = load_dataset(options, name, 0.64)
        start, kernel = time.perf_counter(), kj.Matern32(np.full(X.shape[1], X.shape[1] ** 0.5))
        model = kj.tune(kj.fit_ridge, kernel, X, y, progress=False).model
        summary = f"{len(X)} rows, {time.perf_counter() - start:.0f} s"
        print_row(
            name, f"RMSE {compute_rmse(model(T), target):.3f}, published {published}", summary
        )
