"""How the back end follows the device, and what each fit lowers to for an accelerator."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels_jax as kj
from kernels_jax._operators import devices
from kernels_jax._operators.execution import ExecutionConfig

from .reference import assert_close, compute_gaussian, generate_problem, solve_ridge


class FakeGpu(NamedTuple):
    compute_capability: str
    platform: str = "gpu"

    def memory_stats(self):
        return {"bytes_limit": 2**36}


@pytest.fixture
def use_gpu_host(monkeypatch):
    """Replace the default device by a fake GPU of a given compute capability."""
    monkeypatch.setattr(devices, "VERIFIED_ARCHITECTURES", ("9.0",))
    return lambda capability: monkeypatch.setattr(
        devices, "get_default_device", lambda: FakeGpu(capability)
    )


def lower(function, platform, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("capability", "requested", "expected"),
    [
        ("9.0", "auto", "auto"),
        ("9.0", "xla", "xla"),
        ("8.0", "auto", "xla"),
        ("8.0", "pallas", "xla"),
    ],
)
def test_fused_kernel_is_selected_only_where_it_runs(capability, requested, expected, use_gpu_host):
    use_gpu_host(capability)
    execution = ExecutionConfig.from_options(backend=requested, data=np.ones(3))
    assert (execution.backend, execution.profile) == (expected, devices.ACCELERATOR_PROFILE)


def test_committed_cpu_data_on_a_gpu_host_uses_the_cpu_configuration(use_gpu_host):
    X = jax.device_put(np.ones(3), jax.devices("cpu")[0])
    expected = ExecutionConfig.from_options(data=X)
    use_gpu_host("9.0")
    assert ExecutionConfig.from_options(data=X) == expected
    assert expected.profile == devices.CPU_PROFILE


def test_traced_product_takes_the_back_end_of_the_platform_it_is_lowered_for(use_gpu_host, float32):
    use_gpu_host("9.0")
    X = jax.ShapeDtypeStruct((20_000, 4), float32)
    multiply = lambda X: kj.KernelFunction(kj.Gaussian(), X, X[:, 0], None, 1)(X)
    assert "mosaic_gpu" in lower(multiply, "cuda", X)
    assert "mosaic_gpu" not in lower(multiply, "tpu", X)
    cpu = jax.device_put(0.0, jax.devices("cpu")[0]).sharding
    compiled = jax.jit(multiply).lower(X.update(sharding=cpu)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26


@pytest.mark.parametrize("axis_name", ["rows", "warpgroup"])
def test_mesh_axis_does_not_shadow_an_axis_of_the_fused_kernel(axis_name, float32):
    """The kernel would read the device's index, through NVSHMEM, in place of its block's."""
    mesh = jax.make_mesh((2,), (axis_name,), devices=jax.devices("cpu")[:2])
    options = {"backend": "pallas", "mesh": mesh}
    multiply = lambda X: kj.KernelFunction(kj.Gaussian(), X, X[:, 0], None, 1)(X, **options)
    text = lower(multiply, "cuda", jax.ShapeDtypeStruct((20_000, 4), float32))
    assert "mosaic_gpu" in text
    assert "nvshmem" not in text and "collective_metadata = true" not in text


def test_fits_with_the_sizes_of_an_accelerator():
    X, y = generate_problem(2053)
    K, kernel = compute_gaussian(X, X, 1.5), kj.Gaussian(1.5)
    f = kj.fit_ridge(kernel, X, y, 1e-4, solver="cg", backend="pallas")
    assert_close(f(X), K @ solve_ridge(K, y, 1e-4), 1e-7)


FITS = {
    "ridge": functools.partial(kj.fit_ridge, lam=1e-3),
    "coefficient": functools.partial(kj.fit_coefficient, lam=1e-5),
    "derivative": functools.partial(kj.fit_derivative_penalty, tau=0.02, nu=0.1),
    "ridge_centers": functools.partial(kj.fit_ridge, lam=1e-3, centers=100),
    "coefficient_centers": functools.partial(kj.fit_coefficient, lam=1e-5, centers=100),
    "derivative_centers": functools.partial(
        kj.fit_derivative_penalty, tau=0.02, nu=0.1, centers=100
    ),
    "sparse": functools.partial(kj.fit_coefficient, lam=1e-5, q=1),
    "gradients": lambda k, X, y, **options: kj.fit_ridge(k, X, y, 1e-3, gradients=X, **options),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_gradient_of_each_fit_lowers_at_full_precision(name, platform, float32):
    def compute_loss(kernel, X):
        f = FITS[name](kernel, X, X[:, 0], throw=False, backend="pallas")
        return f.coef.sum()

    X = jax.ShapeDtypeStruct((20_000, 4), float32)
    text = lower(jax.grad(compute_loss), platform, kj.Gaussian(), X)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("HIGHEST" in line for line in products)
    assert "callback" not in text
    assert ("mosaic_gpu" in text) == (platform == "cuda")


@pytest.mark.parametrize("center_count", [30, 3000])
def test_export_with_a_symbolic_batch(center_count):
    Z, v = generate_problem(center_count)
    f = kj.KernelFunction(kj.Gaussian(), jnp.asarray(Z), jnp.asarray(v), None, 1)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), Z.dtype)
    evaluate = lambda X: (f(X), f.gradient(X), kj.matvec(kj.Gaussian(), X, Z, v))
    exported = jax.export.export(jax.jit(evaluate))(batch)
    for count in (1, 700):
        X = generate_problem(count, seed=1)[0]
        weighted = compute_gaussian(X, Z) * v
        values = weighted.sum(1)
        expected = values, weighted @ Z - values[:, None] * X, values
        for actual, reference in zip(exported.call(X), expected, strict=True):
            assert_close(actual, reference, 1e-12)


def test_export_of_a_square_product_of_symbolic_size():
    shape = jax.export.symbolic_shape("n, 3")
    shapes = [jax.ShapeDtypeStruct(s, np.float64) for s in (shape, shape[:1])]
    exported = jax.export.export(jax.jit(lambda X, v: kj.matvec(kj.Gaussian(), X, X, v)))(*shapes)
    X, v = generate_problem(300)
    assert_close(exported.call(X, v), compute_gaussian(X, X) @ v, 1e-12)
