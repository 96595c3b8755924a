"""Tests run with float64 available. The `dtype` fixture runs one in both precisions."""

import gc
import os
from pathlib import Path

# Tests are small, so compiling dominates them, and unoptimised code compiles fastest. With
# TEST_XLA_FLAGS set to the empty string they run the programs that users run.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4 " + os.environ.get(
    "TEST_XLA_FLAGS", "--xla_backend_optimization_level=0"
)
# Workers share one accelerator.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["MPLBACKEND"] = "agg"
# Tests run in parallel, where BLAS threads would busy-wait for a core.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels_jax as kj

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "warn")
hypothesis.settings.register_profile("quick", max_examples=8, deadline=None, derandomize=True)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def float32():
    """JAX's default: no float64 at all."""
    jax.config.update("jax_enable_x64", False)
    yield np.float32
    jax.config.update("jax_enable_x64", True)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.getfixturevalue("float32") if request.param == "float32" else np.float64


@pytest.fixture(autouse=True)
def _limit_compiled_programs():
    """Each program holds about 150 memory mappings, and Linux allows a process 65,530."""
    yield
    if (
        Path("/proc/self/maps").exists()
        and Path("/proc/self/maps").read_bytes().count(b"\n") > 40_000
    ):
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _prepare_doctest(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("float32")
        doctest_namespace.update(kj=kj, jax=jax, jnp=jnp, np=np)
