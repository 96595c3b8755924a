"""Two processes over loopback. Run as a script, this file is one of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def run_worker(port, process):
    import jax
    import numpy as np

    address = f"127.0.0.1:{port}"
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    import kernels_jax as kj

    mesh, rng = jax.make_mesh((jax.device_count(),), ("rows",)), np.random.default_rng(0)
    X, k = rng.normal(size=(101, 3)), kj.Gaussian(1.5)
    y = np.sin(X[:, 0])
    for fit in (
        lambda k, **options: kj.fit_ridge(k, X, y, 1e-3, memory=2**16, **options),
        lambda k, **options: kj.fit_ridge(k, X, y, 1e-3, centers=20, **options),
        lambda k, **options: kj.fit_coefficient(k, X, y, 1e-5, memory=2**16, **options),
        lambda k, **options: kj.fit_derivative_penalty(k, X, y, 0.02, 0.1, **options),
    ):
        np.testing.assert_allclose(fit(k, mesh=mesh)(X), fit(k)(X), atol=1e-6)
        loss = lambda k, mesh, fit=fit: (fit(k, mesh=mesh)(X + 0.1, mesh=mesh) ** 2).sum()
        slopes = [jax.jit(jax.grad(loss), static_argnums=1)(k, m).lengthscale for m in (mesh, None)]
        np.testing.assert_allclose(*slopes, rtol=1e-5)

    failing = lambda y: kj.fit_ridge(k, X, y, 1e-3, mesh=mesh, memory=2**16, max_steps=1).coef
    for run in (failing, jax.jit(failing)):
        with pytest.raises(Exception, match="did not converge"):
            run(y).block_until_ready()
    # After a run-time error JAX's exit handler raises it again, before it would shut down.
    jax.distributed.shutdown()


@pytest.mark.slow
def test_two_processes_agree_with_one_and_fail_together():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = "--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, Path(__file__), str(port)]
    processes = [subprocess.Popen([*command, str(i)], env=environment) for i in range(2)]
    try:
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    run_worker(*map(int, sys.argv[1:]))
