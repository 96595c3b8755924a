"""K(X, X)v for a Gaussian, beside KeOps and chunked PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np

import kernels_jax as kj

from .harness import generate_dataset, print_row, time_call, time_in_subprocess


def prepare_matvec(X, v, ell):
    X, v = jnp.asarray(X), jnp.asarray(v)
    return lambda: kj.matvec(kj.Gaussian(ell), X, X, v)


def prepare_chunked_torch(X, v, ell, entries=2**21):
    import torch

    U, v = torch.tensor(X / np.float32(ell)), torch.tensor(v)
    rows = max(1, entries // len(U))

    def call():
        half = -0.5 * (U * U).sum(1)
        tile = torch.empty((rows, len(U)))
        parts = [
            torch.addmm(half, u, U.T, out=tile[: len(u)]).add_(h[:, None]).exp_() @ v
            for u, h in zip(U.split(rows), half.split(rows), strict=True)
        ]
        return torch.cat(parts).numpy()

    return call


def prepare_keops(X, v, ell):
    from pykeops.numpy import LazyTensor

    U = X / np.float32(ell * 2**0.5)
    K = (-LazyTensor(U[:, None]).sqdist(LazyTensor(U[None]))).exp()
    return lambda: (K @ v[:, None])[:, 0]


def measure_limits():
    """Flops a second of a large product, and exponentials a second summed from cache."""
    A, x = jnp.ones((2048, 2048)), jnp.linspace(-9, 0, 4096)
    wide = {"compiler_options": {"xla_cpu_prefer_vector_width": 512}}
    product = jax.jit(lambda A: A @ A)
    exp = jax.jit(lambda x: jnp.exp(x[:512, None] + x[None]), **wide)
    return 2 * 2048**3 / time_call(lambda: product(A), 20).later, 2**21 / time_call(
        lambda: exp(x), 200
    ).later


def benchmark_matvec(options, n=20_000):
    flops, exps = measure_limits()
    print_row("limits", f"{flops / 1e9:.0f} GFlop/s, {exps / 1e9:.1f} G exp/s")
    for d in (3, 8, 50, 500):
        (X, v, *_), ell = generate_dataset(n, d), d**0.5
        exact = np.exp(-0.5 * ((np.float64(X[:20, None]) - X) ** 2).sum(2) / d) @ v
        runs = {"ours": time_in_subprocess(prepare_matvec, X, v, ell, repeats=9)}
        for entries in (2**19, 2**21, 2**23):
            runs[f"PyTorch, {entries // n} rows"] = time_in_subprocess(
                prepare_chunked_torch, X, v, ell, entries, repeats=3
            )
        if d < 500:
            runs["KeOps"] = time_in_subprocess(prepare_keops, X, v, ell)
        for name, run in runs.items():
            error = np.abs(run.result[:20] - exact).max() / np.abs(exact).max()
            print_row(f"d = {d}, {name}", run, f"error {error:.0e}")
        best, *peers = (run.later for run in runs.values())
        # By symmetry only half of the entries are computed.
        utilisation = (
            f"{n * n * (d + 2) / best / flops:.0%} of matmul, {n * n / 2 / best / exps:.0%} of exp"
        )
        print_row(f"d = {d}, ratio", f"{min(peers) / best:.1f}x", utilisation)
