"""Compiles each variant of the fused kernel for an H100, without a GPU, and reports spills.

It needs `pip install '.[cuda]' absl-py`. Run it as `python -m benchmarks.compile_h100 [NAME ...]`.
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

DUMP_DIRECTORY = tempfile.TemporaryDirectory()
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "MOSAIC_GPU_DUMP_PTXAS": "1",
    "MOSAIC_GPU_DUMP_TO": DUMP_DIRECTORY.name,
}

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.experimental import topologies  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

import kernels_jax as kj  # noqa: E402
from kernels_jax._module import COMPILER_OPTIONS  # noqa: E402

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  core_count: 132 fpus_per_core: 128 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535
  block_dim_limit_z: 65535 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  device_memory_size: 84978434048 clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 minor: 0 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
OPTIONS = {"backend": "pallas", "memory": 30 * 2**30}
ROW_COUNT = 100_000


class Cauchy(kj.Radial):
    def profile(self, r2):
        return 1 / (1 + r2)


KERNELS = {
    "gaussian": kj.Gaussian(),
    "matern32": kj.Matern32(),
    "matern52": kj.Matern52(),
    "rational": kj.RationalQuadratic(),
    "periodic": kj.Periodic(),
    "cauchy": Cauchy(),
    "tanh": kj.Tanh(),
    "sum": 2 * kj.Gaussian() + kj.Polynomial(3),
}


def multiply(kernel, X, V):
    # Unlike matvec, this has no run-time check, whose callback needs a real device.
    return kj.KernelFunction(kernel, X, V, None, 1)(X, **OPTIONS)


def differentiate(kernel, X, V):
    return jax.grad(lambda k, X: jnp.square(multiply(k, X, V)).sum(), (0, 1))(kernel, X)


def evaluate_jets(kernel, X, V):
    return kj.KernelFunction(kernel, X, V[:, 0], X, 1).gradient(X, **OPTIONS)


def list_variants():
    """The function, kernel, dimension and column count of each variant, by name."""
    variants = [(multiply, name, 8, t) for name in KERNELS for t in (1, 16)]
    variants += [(multiply, "gaussian", d, t) for d in (3, 50, 120, 250) for t in (1, 64)]
    for function in (differentiate, evaluate_jets):
        variants += [(function, k, d, 1) for k in ("gaussian", "matern52") for d in (8, 50)]
    variants += [(differentiate, name, 8, 16) for name in ("gaussian", "cauchy", "sum")]
    return {f"{v[0].__name__}-{v[1]}-d{v[2]}-t{v[3]}": v for v in variants}


def compile_for_h100(function, *arguments):
    """Compile `function` for arguments with the shapes and dtypes of `arguments`."""
    jax.devices()  # Registers the CUDA plugin.
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    sharding = NamedSharding(Mesh(topology.devices, ("rows",)), PartitionSpec())
    describe = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    jitted = jax.jit(function, compiler_options=COMPILER_OPTIONS)
    return jitted.lower(*jax.tree.map(describe, arguments)).compile()


def collect_resources():
    """The register count and the spilled bytes of each kernel compiled since the last call."""
    resources = []
    for path in Path(DUMP_DIRECTORY.name).rglob("*ptxas*"):
        report = path.read_text()
        patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores"
        resources.append([max(map(int, re.findall(pattern, report))) for pattern in patterns])
        path.unlink()
    return resources


def main(patterns):
    spilling = []
    for name, (function, kernel, dimension, column_count) in list_variants().items():
        if patterns and not any(re.search(pattern, name) for pattern in patterns):
            continue
        X, V = (jax.ShapeDtypeStruct((ROW_COUNT, k), "float32") for k in (dimension, column_count))
        start = time.perf_counter()
        compile_for_h100(function, KERNELS[kernel], X, V)
        seconds, resources = time.perf_counter() - start, collect_resources()
        print(f"{name:36}{seconds:5.1f} s  (registers, spilled bytes): {resources}", flush=True)
        spilling += [name] * any(spilled for _, spilled in resources)
    print(f"Variants that spill: {spilling}" if spilling else "No variant spills.")
    return bool(spilling)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
