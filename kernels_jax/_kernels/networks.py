"""The state of a Flax network inside a kernel: variables that are not parameters."""

import sys
from collections.abc import Callable, Mapping

import jax
from jax import Array
from jaxtyping import PyTree


def _is_nnx_variable(node: object, class_name: str = "Variable") -> bool:
    # Flax is optional, and no variable exists unless the user has imported it.
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, getattr(nnx, class_name))


def freeze_state(params: PyTree) -> PyTree:
    """`params` with no derivative in running statistics or other state, so none is trained."""

    def freeze(node: PyTree) -> PyTree:
        is_state = _is_nnx_variable(node) and not _is_nnx_variable(node, "Param")
        return jax.lax.stop_gradient(node) if is_state else node

    if isinstance(params, Mapping) and "batch_stats" in params:
        statistics = jax.lax.stop_gradient(params["batch_stats"])
        return type(params)({**params, "batch_stats": statistics})  # type: ignore[call-arg]
    return jax.tree.map(freeze, params, is_leaf=_is_nnx_variable)


def call_network(fn: Callable[..., Array] | None, params: PyTree, *points: Array) -> Array:
    """`fn(params, *points)`, or `params(*points)`, which must not update batch statistics."""
    nodes = jax.tree.leaves(params, is_leaf=_is_nnx_variable)
    statistics = [node for node in nodes if _is_nnx_variable(node, "BatchStat")]
    before = jax.tree.leaves(statistics)
    result = params(*points) if fn is None else fn(params, *points)
    if any(old is not new for old, new in zip(before, jax.tree.leaves(statistics), strict=True)):
        raise ValueError(
            "The kernel's network has a BatchNorm in training mode. It is applied to one point at "
            "a time, so each point would be normalised by itself. Call network.eval() first."
        )
    return result
