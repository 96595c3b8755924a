"""The module base class, the jit wrapper and queries of the trace state."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state


class Module(eqx.Module):
    """A pytree of arrays. It hashes by identity, so that `jax.jit(module)` works."""

    # Equinox wraps each method that is looked up as a pytree, which takes a third of a small fit.
    __getattribute__ = object.__getattribute__

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other


def use_highest_precision[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Trace `fn` with full-precision products: GPUs and TPUs otherwise round float32."""

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return wrapped


# On a CPU, wide vectors speed the tiles by a third.
COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# On a GPU, trying out kernels takes ten times the rest of compiling. Triton's products need it.
COMPILER_OPTIONS |= {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

with jax.core.eval_context():
    _OUTERMOST = get_opaque_trace_state()


def jit_with_options[**P, T](fn: Callable[P, T], **options: Any) -> Callable[P, T]:
    """The jitted core of a public function. Only an outermost jit may set compiler options."""
    inner = jax.jit(use_highest_precision(fn), **options)
    outer = jax.jit(use_highest_precision(fn), compiler_options=COMPILER_OPTIONS, **options)

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (outer if is_outermost_trace() else inner)(*args, **kwargs)

    return call


def is_outermost_trace() -> bool:
    """Whether no JAX transformation is active."""
    return get_opaque_trace_state() == _OUTERMOST


def is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_under_jit() -> bool:
    """Whether even an operation on constants is staged."""
    return not is_outermost_trace() and is_traced(jax.lax.iota(jnp.int32, 1))


@jax.jit
def _transfer(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return arrays


def convert_to_jax[T](tree: T) -> T:
    """`tree` with JAX arrays as leaves. One jitted call takes a sixth of the time of `asarray`s."""
    leaves, structure = jax.tree.flatten(tree)
    converted = iter(_transfer([np.asarray(x) for x in leaves if not isinstance(x, jax.Array)]))
    return jax.tree.unflatten(
        structure, [x if isinstance(x, jax.Array) else next(converted) for x in leaves]
    )
