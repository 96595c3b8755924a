"""Each kind of kernel through each interface: the first call, then a later one, in seconds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import kernels_jax as kj
from kernels_jax.sklearn import KernelRidgeRegressor

from .harness import generate_dataset, print_row, time_call

KERNELS = {
    "Gaussian": kj.Gaussian,
    "Matern52": kj.Matern52,
    "composed": lambda ell: 2 * kj.Gaussian(ell) + kj.Linear(lengthscale=ell),
    "plain": lambda ell: lambda x, z: jnp.exp(-0.5 * jnp.sum((x - z) ** 2) / ell**2),
}


def _create_calls(kernel, X, y, T):
    ell = X.dtype.type(X.shape[1] ** 0.5)
    predict = lambda ell, X, y: kj.fit_ridge(kernel(ell), X, y, 1e-4)(T).sum()
    return {
        "matvec": lambda: kj.matvec(kernel(ell), X, X, y),
        "fit": functools.partial(predict, ell, X, y),
        "jit": functools.partial(jax.jit(predict), ell, X, y),
        "grad": functools.partial(jax.grad(predict), ell, X, y),
        "jit grad": functools.partial(jax.jit(jax.grad(predict)), ell, X, y),
        "estimator": lambda: KernelRidgeRegressor(kernel(ell), 1e-4).fit(X, y).predict(T),
    }


def benchmark_interfaces(options):
    for n, d, dtype in [
        (200, 5, np.float32),
        (6000, 1, np.float32),
        (6000, 10, np.float32),
        (6000, 10, np.float64),
        (4000, 1000, np.float32),
    ]:
        with jax.enable_x64(dtype == np.float64):
            for name, kernel in KERNELS.items():
                runs = {
                    k: time_call(call)
                    for k, call in _create_calls(
                        kernel, *generate_dataset(n, d, dtype, 200)[:3]
                    ).items()
                }
                print_row(
                    f"{n} x {d}, {dtype.__name__}, {name}",
                    *(f"{k} {r.first:.2g}/{r.later:.2g}" for k, r in runs.items()),
                )
