"""Closure conversion: a user's function as a static jaxpr, with what it closes over as leaves.

A jit cache keyed on the function itself would keep old values of the globals it reads, and a
tracer that it closes over would leak. So each public call traces the function again. Jaxprs
compare by content, so that this does not recompile.
"""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import PyTree

from .._module import Module, is_traced, use_highest_precision
from .jaxprs import Atom, apply_equation, evaluate_inline, get_type

_MAX_RULE_DEPTH = 4
"""The depth to which a cache key follows derivative rules that call other derivative rules."""

_MAX_STATIC_EXPONENT = 8
"""Multiples of 1/2 up to this size stay in the jaxpr as exponents, where they can be simplified."""

type _Signature = PyTree[jax.ShapeDtypeStruct]


def _get_array_key(value: Any) -> Hashable:
    if is_traced(value):
        return id(value)
    is_prng_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_prng_key else value).tobytes()


def _trace_rule(eqn: core.JaxprEqn) -> tuple[core.Jaxpr, Hashable]:
    """The jaxpr of the rule of a `custom_jvp` or `custom_vjp` call, and a key of its constants."""
    constant_count = eqn.params["num_consts"]
    types = [atom.aval for atom in eqn.invars]
    if eqn.primitive.name == "custom_jvp_call":
        is_zero = [False] * (len(types) - constant_count)
        jaxpr, constants, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(*is_zero)
        return jaxpr, tuple(map(_get_array_key, constants))

    def pull_back(constants: list[Array], inputs: list[Array]) -> PyTree:
        outputs, vjp = eqx.filter_vjp(lambda xs: apply_equation(eqn, constants + xs), inputs)
        return vjp(eqx.filter(outputs, eqx.is_inexact_array))

    return jax.make_jaxpr(pull_back)(types[:constant_count], types[constant_count:]), None


def _is_jax_relu(primal: core.Jaxpr) -> bool:
    """Whether this is the body of `jax.nn.relu`, whose rule is too common to trace in each call."""
    is_in_jax_nn = primal.debug_info.func_filename == jax.nn.gelu.__code__.co_filename
    return is_in_jax_nn and [eqn.params.get("name") for eqn in primal.eqns] == ["relu"]


def _compute_parameter_key(eqn: core.JaxprEqn, enclosing: tuple[Hashable, ...]) -> Hashable:
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return _compute_key(tuple(eqn.params.items()), enclosing)
    primal = _compute_key(eqn.params["call_jaxpr"], enclosing)
    if _is_jax_relu(eqn.params["call_jaxpr"]):
        return primal
    rule = eqn.params.get("jvp_jaxpr_fun") or eqn.params["bwd"]
    source = rule.debug_info.func_src_info
    # A rule usually calls the function that it differentiates.
    if (primal, source) in enclosing or len(enclosing) == _MAX_RULE_DEPTH:
        return primal, source
    try:
        return primal, _compute_key(_trace_rule(eqn), (*enclosing, (primal, source)))
    except Exception as error:
        # A rule may raise to forbid differentiation, which must not prevent evaluation.
        return primal, source, type(error).__name__


def _compute_key(value: object, enclosing: tuple[Hashable, ...] = ()) -> Hashable:
    """The content of a jaxpr or an equation parameter, inside the derivative rules `enclosing`."""
    if isinstance(value, tuple | list):
        return tuple(_compute_key(item, enclosing) for item in value)
    if not isinstance(value, core.Jaxpr):
        return value
    indices: dict[core.Var, int] = {}

    def get_name(atom: Atom) -> Hashable:
        if isinstance(atom, core.Literal):
            return _get_array_key(atom.val), atom.aval.str_short()
        return indices.setdefault(atom, len(indices))

    inputs = tuple((get_name(v), v.aval.str_short()) for v in (*value.constvars, *value.invars))
    equations = tuple(
        (e.primitive, *map(get_name, (*e.invars, *e.outvars)), _compute_parameter_key(e, enclosing))
        for e in value.eqns
    )
    constants = tuple(map(_get_array_key, value.consts))
    return inputs, equations, tuple(map(get_name, value.outvars)), constants


def _compute_digest(key: Hashable) -> str:
    """A hash of the primitives, integers and array values in `key`, equal in every process."""

    def flatten(value: object) -> Iterator[object]:
        if isinstance(value, tuple):
            for item in value:
                yield from flatten(item)
        elif isinstance(value, core.Primitive | bytes | int):
            yield value

    return hashlib.sha256(repr(list(flatten(key))).encode()).hexdigest()


def _should_hoist(eqn: core.JaxprEqn, index: int) -> bool:
    """Whether input `index` of `eqn` is a float literal that nothing needs to know statically."""
    atom = eqn.invars[index]
    if not isinstance(atom, core.Literal) or not jnp.issubdtype(get_type(atom).dtype, jnp.floating):
        return False
    value = np.asarray(atom.val).flat[0]
    if eqn.primitive.name == "pow" and index == 1:
        return not (abs(value) <= _MAX_STATIC_EXPONENT and value % 0.5 == 0)
    return not (eqn.primitive.name == "max" and value == 0)


def _hoist_literals(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, tuple[np.ndarray, ...]]:
    """`jaxpr` with its float literals as leading inputs, and their values."""
    values: dict[core.Var, np.ndarray] = {}

    def hoist(literal: Any) -> core.Var:
        variable = core.Var(literal.aval)
        values[variable] = np.array(literal.val, literal.aval.dtype)
        return variable

    equations = [
        e.replace(invars=[hoist(a) if _should_hoist(e, i) else a for i, a in enumerate(e.invars)])
        for e in jaxpr.eqns
    ]
    return jaxpr.replace(invars=[*values, *jaxpr.invars], eqns=equations), tuple(values.values())


@dataclasses.dataclass(frozen=True, eq=False)
class _Code:
    """A function and, once traced, its jaxpr for `signature` and the setting `is_x64`."""

    fn: Callable[..., Array]
    jaxpr: core.Jaxpr | None = None
    signature: _Signature = None
    is_x64: bool = False
    key: Hashable = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Code) or self.key != other.key:
            return False
        return self.jaxpr is not None or self.fn == other.fn

    def __hash__(self) -> int:
        return hash(self.jaxpr is None)

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


class Closure(Module):
    """A function of arrays, as a pytree.

    Attributes:
        constants: The arrays that it closes over.
        literals: The Python floats in its code or its closure, so that a new one never recompiles.
    """

    code: _Code = eqx.field(static=True)
    constants: tuple[Array, ...] = ()
    literals: tuple[Array | np.ndarray, ...] = eqx.field(default=(), repr=False)

    @classmethod
    def from_function(cls, fn: Callable[..., Array]) -> "Closure":
        return cls(_Code(fn))

    def bind(self, *args: PyTree) -> "Closure":
        """Trace the function for arguments like these, unless that is already done."""
        signature = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
        if self.accepts(*signature):
            has_same_dtypes = jax.tree.leaves(signature) == jax.tree.leaves(self.code.signature)
            # Tracing for another precision must not replace stored values by newer ones.
            if has_same_dtypes or not self._is_up_to_date():
                return self
        return _trace(self.code.fn, signature, jax.enable_x64.value)

    def _is_up_to_date(self) -> bool:
        """Whether tracing the function again is known to give the stored jaxpr and values."""
        current = _trace(self.code.fn, self.code.signature, self.code.is_x64)
        keys = [list(map(_get_array_key, jax.tree.leaves(c))) for c in (self, current)]
        return self.code == current.code and keys[0] == keys[1]

    def accepts(self, *args: PyTree) -> bool:
        """Whether the function has been traced for arguments of these shapes."""
        get_shapes = lambda tree: [np.shape(leaf) for leaf in jax.tree.leaves(tree)]
        return self.code.jaxpr is not None and get_shapes(args) == get_shapes(self.code.signature)

    @property
    def jaxpr(self) -> core.Jaxpr:
        assert self.code.jaxpr is not None
        return self.code.jaxpr

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        (aval,) = self.jaxpr.out_avals
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype)

    def get_inputs(self, *args: PyTree) -> list[Array]:
        """The values of the leading inputs of `jaxpr`, for the leading arguments `args`."""
        # Literals are part of the formula, so an optimiser over a kernel must not change them.
        leaves = jax.tree.leaves((jax.lax.stop_gradient(self.literals), self.constants, args))
        return [jnp.asarray(x, a.dtype) for x, a in zip(leaves, self.jaxpr.in_avals, strict=False)]

    def __call__(self, *args: PyTree) -> Array:
        if not self.accepts(*args):
            return self.code.fn(*args)
        return core.jaxpr_as_fun(self.jaxpr)(*self.get_inputs(*args))[0]

    def __copy__(self) -> "Closure":
        return Closure(self.code, self.constants, self.literals)

    def __deepcopy__(self, memo: dict[int, object]) -> "Closure":
        return Closure(self.code, *copy.deepcopy((self.constants, self.literals), memo))

    def __reduce__(self) -> tuple[Callable[..., "Closure"], tuple[object, ...]]:
        code = self.code
        if code.jaxpr is None:
            return Closure.from_function, (code.fn,)
        values = self.constants, self.literals
        return _restore, (code.fn, code.signature, code.is_x64, _compute_digest(code.key), *values)


@use_highest_precision
def _trace(fn: Callable[..., Array], signature: _Signature, is_x64: bool) -> Closure:
    is_jit_call = lambda eqn: eqn.primitive.name == "jit"
    with jax.enable_x64(is_x64):
        # A new lambda each time bypasses JAX's own cache of traces.
        nested = jax.make_jaxpr(lambda *args: jnp.asarray(fn(*args)))(*signature)
        constants = tuple(map(jnp.asarray, nested.consts))
        flat = jax.make_jaxpr(
            lambda c, a: evaluate_inline(nested, c, a, should_inline=is_jit_call)
        )(constants, jax.tree.leaves(signature))
        jaxpr, literals = _hoist_literals(flat)
        return Closure(
            _Code(fn, jaxpr, signature, is_x64, _compute_key(jaxpr)), constants, literals
        )


def _restore(
    fn: Callable[..., Array],
    signature: _Signature,
    is_x64: bool,
    digest: str,
    constants: tuple[Array, ...],
    literals: tuple[Array | np.ndarray, ...],
) -> Closure:
    """Unpickle a closure. A jaxpr cannot be pickled, so the function is traced again."""
    code = _trace(fn, signature, is_x64).code
    if _compute_digest(code.key) != digest:
        raise ValueError(
            "A custom function in this pickle now traces to another computation than when it was "
            "pickled: its code, an integer or flag that it reads, or the version of JAX has "
            "changed. Restore it, or fit again."
        )
    return Closure(code, constants, literals)
