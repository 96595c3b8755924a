"""Checks on values, which raise immediately, or at run time if the values are traced."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Bool

from .._module import is_traced


class ConvergenceError(RuntimeError):
    """A solver stopped before it reached its tolerance."""


def _raise_first(flags: Bool[Array, "*batch k"], *, messages: tuple[str, ...]) -> Array:
    failed = flags.reshape(-1, len(messages)).any(0)
    return flags | eqx.branched_error_if(jnp.array(False), failed.any(), failed.argmax(), messages)


def _lower_raise_first(
    context: mlir.LoweringRuleContext, flags: mlir.ir.Value, *, messages: tuple[str, ...]
) -> Sequence[mlir.ir.Value]:
    """Raising needs a host callback, which a TPU cannot raise from nor an export serialise."""
    module = context.module_context
    if module.lowering_parameters.for_export or "tpu" in module.platforms:
        return [flags]
    return mlir.lower_fun(_raise_first, multiple_results=False)(context, flags, messages=messages)


def _batch_raise_first(
    operands: tuple[Array], axes: tuple[int], *, messages: tuple[str, ...]
) -> tuple[Array, int]:
    return _raise_first_p.bind(jnp.moveaxis(operands[0], axes[0], 0), messages=messages), 0


# The identity on flags. It is a primitive because the target is known only at lowering.
_raise_first_p = Primitive("raise_first")
_raise_first_p.def_impl(jax.jit(_raise_first, static_argnames="messages"))
_raise_first_p.def_abstract_eval(lambda flags, messages: flags)
mlir.register_lowering(_raise_first_p, _lower_raise_first, cacheable=False)
batching.primitive_batchers[_raise_first_p] = _batch_raise_first


def fail_if(x: Array, failures: Sequence[tuple[Array, str]], mesh: Mesh | None = None) -> Array:
    """Return x, or raise at run time with the message of the first true predicate.

    On a TPU and in an exported program, a failure gives NaN instead.
    """
    check = functools.partial(_raise_first_p.bind, messages=tuple(text for _, text in failures))
    if mesh is not None:
        # Outside shard_map one device would raise, and the others would wait for it forever.
        spec = PartitionSpec()
        check = jax.shard_map(check, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)  # type: ignore[assignment]
    flags = check(jnp.stack([flag for flag, _ in failures]))
    return x * jnp.where(flags.any(), jnp.nan, 1).astype(x.dtype)


def _get_array_and_namespace(x: ArrayLike) -> tuple[Array | np.ndarray, ModuleType]:
    """An array and its namespace: NumPy where possible, which compiles nothing."""
    if is_traced(x) or not getattr(x, "is_fully_addressable", True):
        return jnp.asarray(x), jnp
    return np.asarray(x), np


class Checks:
    """The conditions of one call. Those on traced values are deferred to `enforce`."""

    def __init__(self) -> None:
        self.pending: list[tuple[Array, str]] = []

    def require(
        self,
        ok: ArrayLike,
        message: str,
        detail: Callable[[], str] = str,
        error: type[Exception] = ValueError,
    ) -> None:
        """`detail` fills the message's `{}` when the values are known."""
        if is_traced(ok):
            self.pending.append((~jnp.asarray(ok), message.replace("{}", "")))
        elif not ok:
            raise error(message.replace("{}", detail()))

    def require_finite(self, name: str, x: ArrayLike) -> None:
        x, xp = _get_array_and_namespace(x)
        good = xp.isfinite(x)
        self.require(
            good.all(),
            f"{name} holds NaN or infinity{{}}. Drop or impute those rows.",
            lambda: f", first in row {int(good.reshape(len(x), -1).all(1).argmin())}",
        )

    def require_positive(self, name: str, x: ArrayLike, *, or_zero: bool = False) -> None:
        x, xp = _get_array_and_namespace(x)
        good = xp.isfinite(x) & ((x >= 0) if or_zero else (x > 0))
        self.require(
            good.all(),
            f"{name} must be finite and {'at least' if or_zero else 'greater than'} zero{{}}.",
            lambda: f", but holds {float(jax.lax.stop_gradient(x).ravel()[good.argmin()]):g}",
        )

    def require_weights(self, name: str, w: ArrayLike) -> None:
        self.require_positive(name, w, or_zero=True)
        w, _ = _get_array_and_namespace(w)
        self.require((w > 0).any(), f"{name} are all zero. Give at least one row some weight.")

    @property
    def is_satisfied(self) -> Bool[ArrayLike, ""]:
        """Whether every pending condition holds."""
        if not self.pending:
            return np.True_
        return ~jnp.stack([flag for flag, _ in self.pending]).any()

    def enforce(self, x: Array, mesh: Mesh | None = None) -> Array:
        """Make x, a result of the call, depend on the pending conditions."""
        return fail_if(x, self.pending, mesh) if self.pending else x
