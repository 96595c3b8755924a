"""Jaxprs without nested calls, for code that inspects each primitive."""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.extend import core

type Atom = core.Var | core.Literal

_CALL_PARAMETERS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""The parameter that holds the body of each call primitive."""


def get_type(atom: Atom) -> jax.core.ShapedArray:
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval


def apply_equation(eqn: core.JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return outputs if eqn.primitive.multiple_results else [outputs]


def evaluate_inline(
    jaxpr: core.Jaxpr,
    constants: Sequence[Array],
    arguments: Sequence[Array],
    apply: Callable[[core.JaxprEqn, Sequence[Array]], list[Array]] = apply_equation,
    should_inline: Callable[[core.JaxprEqn], bool] = lambda eqn: True,
) -> list[Array]:
    """Evaluate `jaxpr` and the bodies of its calls, giving each other equation to `apply`."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))
    read = lambda atom: atom.val if isinstance(atom, core.Literal) else values[atom]
    for eqn in jaxpr.eqns:
        inputs = [read(atom) for atom in eqn.invars]
        if eqn.primitive.name in _CALL_PARAMETERS and should_inline(eqn):
            body = eqn.params[_CALL_PARAMETERS[eqn.primitive.name]]
            body, body_constants = getattr(body, "jaxpr", body), getattr(body, "consts", ())
            outputs = evaluate_inline(body, body_constants, inputs, apply, should_inline)
        else:
            outputs = apply(eqn, inputs)
        values |= zip(eqn.outvars, outputs, strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def trace_flat(
    fn: Callable[..., Array],
    *arguments: jax.ShapeDtypeStruct,
    should_inline: Callable[[core.JaxprEqn], bool] = lambda eqn: True,
) -> tuple[core.Jaxpr, list[Array]]:
    """The jaxpr of `fn` and its constants, without calls or dead code.

    A call with a custom derivative rule loses that rule when it is inlined.
    """
    nested = jax.make_jaxpr(lambda *inputs: fn(*inputs))(*arguments)

    def evaluate(*inputs: Array) -> list[Array]:
        return evaluate_inline(nested.jaxpr, nested.consts, inputs, should_inline=should_inline)

    flat = jax.make_jaxpr(evaluate)(*arguments)
    return flat.jaxpr.replace(eqns=_remove_dead_code(flat.jaxpr)), list(flat.consts)


def _remove_dead_code(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    live, equations = {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}, []
    for eqn in reversed(jaxpr.eqns):
        if live.intersection(eqn.outvars):
            live.update(atom for atom in eqn.invars if isinstance(atom, core.Var))
            equations.append(eqn)
    return equations[::-1]
