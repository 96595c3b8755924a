"""An elementwise JAX function as a program that Mosaic GPU lowers at float32 accuracy.

The function is traced on scalars. Whatever does not depend on the tile is evaluated once, outside
the GPU kernel, and the rest must consist of the primitives in `_RULES`.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jaxtyping import Float

from ..._kernels.jaxprs import evaluate_inline, get_type, trace_flat

SCALAR = jax.ShapeDtypeStruct((), np.float32)

_SERIES_LIMIT = 0.5
"""Below this size of its argument a function that passes through zero is a series."""

_EXPM1_SERIES = [1 / math.factorial(k) for k in range(1, 9)]
_ATANH_SERIES = [1 / k for k in range(1, 15, 2)]


def _evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    result = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


def _compute_reciprocal(x: Array) -> Array:
    """An exact division takes ten instructions and a branch, and `rsqrt` one."""
    magnitude = lax.square(lax.rsqrt(lax.abs(x)))
    return lax.select(x < 0, -magnitude, magnitude)


def _compute_expm1(x: Array) -> Array:
    series = x * _evaluate_polynomial(_EXPM1_SERIES, x)
    return lax.select(lax.abs(x) < _SERIES_LIMIT, series, lax.exp(x) - 1)


def _compute_log1p(x: Array) -> Array:
    """The hardware's logarithm has an absolute error, so near one this is 2·atanh(x / (2 + x))."""
    ratio = x * _compute_reciprocal(2 + x)
    series = 2 * ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio)
    return lax.select(lax.abs(x) < _SERIES_LIMIT, series, lax.log(1 + x))


def _compute_tanh(x: Array) -> Array:
    """The hardware's own has eleven bits."""
    growth = _compute_expm1(-2 * lax.abs(x))
    value = growth * _compute_reciprocal(2 + growth)
    return lax.select(x < 0, value, -value)


def _compute_integer_power(x: Array, y: int) -> Array:
    if y < 0:
        return _compute_integer_power(_compute_reciprocal(x), -y)
    return jnp.ones_like(x) if y == 0 else x if y == 1 else lax.integer_pow(x, y)


def _compute_power(x: Array, y: Array) -> Array:
    magnitude = lax.select(y == 0, jnp.ones_like(x), lax.exp(y * lax.log(lax.abs(x))))
    half = y / 2
    signed = lax.select(lax.round(half, _TO_EVEN) == half, magnitude, -magnitude)
    signed = lax.select(lax.round(y, _TO_EVEN) == y, signed, jnp.full_like(x, np.nan))
    return lax.select(x < 0, signed, magnitude)


_TO_EVEN = lax.RoundingMethod.TO_NEAREST_EVEN
_NATIVE = (
    "abs add and convert_element_type eq exp exp2 ge gt le log lt max min mul ne neg not or rsqrt "
    "select_n sign sqrt square sub"
)
_IDENTITIES = "broadcast_in_dim copy pvary reshape squeeze stop_gradient"
_RULES: dict[str, Callable[..., Array] | None] = {
    **dict.fromkeys(_NATIVE.split()),
    **dict.fromkeys(_IDENTITIES.split(), lambda x: x),
    "add_any": lax.add,
    "div": lambda x, y: x * _compute_reciprocal(y),
    "expm1": _compute_expm1,
    "integer_pow": _compute_integer_power,
    "is_finite": lambda x: lax.abs(x) < np.inf,
    "log1p": _compute_log1p,
    "logistic": lambda x: _compute_reciprocal(1 + lax.exp(-x)),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "pow": _compute_power,
    "tanh": _compute_tanh,
}
"""The rule for each supported primitive; None where Mosaic GPU's own lowering is accurate."""


class _Instruction(NamedTuple):
    """`operands` are indices into the tiles, then the scalars, then the earlier results."""

    primitive: core.Primitive
    operands: tuple[int, ...]
    parameters: tuple[tuple[str, Hashable], ...]


class TileProgram(NamedTuple):
    """The part of a profile that depends on the tiles. Equal programs share one GPU kernel.

    Attributes:
        is_boolean: For each scalar that the program reads, whether it stands for a boolean.
        literals: The value of each scalar that is a constant, and so takes no register.
    """

    instructions: tuple[_Instruction, ...]
    is_boolean: tuple[bool, ...]
    literals: tuple[float | None, ...]
    output: int

    def evaluate(self, scalars: Sequence[Array], tiles: Sequence[Array]) -> Array:
        """The profile of `tiles`, given each scalar as a float32."""
        values = list(tiles)
        for scalar, is_boolean, literal in zip(
            scalars, self.is_boolean, self.literals, strict=True
        ):
            value = jnp.full(tiles[0].shape, scalar if literal is None else literal, np.float32)
            values.append(value != 0 if is_boolean else value)
        for primitive, operands, parameters in self.instructions:
            rule, inputs = _RULES[primitive.name], [values[index] for index in operands]
            if primitive.name == "integer_pow":
                inputs.append(dict(parameters)["y"])  # type: ignore[arg-type]
            values.append(rule(*inputs) if rule else primitive.bind(*inputs, **dict(parameters)))
        return values[self.output]


def _is_supported(eqn: core.JaxprEqn) -> bool:
    types = [get_type(atom) for atom in (*eqn.invars, *eqn.outvars)]
    are_scalars = all(t.shape == () and t.dtype in (np.float32, np.bool_) for t in types)
    # Mosaic GPU lowers neither a requested accuracy nor these primitives with a boolean result.
    if eqn.params.get("accuracy") is not None or (
        eqn.primitive.name in ("convert_element_type", "max", "min") and types[-1].dtype == np.bool_
    ):
        return False
    return are_scalars and eqn.primitive.name in _RULES


def compile_profile(
    profile: Callable[..., Array], tile_count: int
) -> tuple[TileProgram, Callable[[], Float[Array, " scalars"]]] | None:
    """The program of `profile(*tiles)` and a function for its scalars; None if unsupported."""
    jaxpr, constants = trace_flat(profile, *[SCALAR] * tile_count)
    # Literals are not hashable, so atoms are identified by `id`.
    varying, scalar_equations, tile_equations = set(map(id, jaxpr.invars)), [], []
    for eqn in jaxpr.eqns:
        if varying.intersection(map(id, eqn.invars)):
            varying.update(map(id, eqn.outvars))
            tile_equations.append(eqn)
        else:
            scalar_equations.append(eqn)
    if not all(map(_is_supported, tile_equations)):
        return None
    operands = [*(atom for eqn in tile_equations for atom in eqn.invars), *jaxpr.outvars]
    scalars = list({id(atom): atom for atom in operands if id(atom) not in varying}.values())
    atoms = [*jaxpr.invars, *scalars, *(eqn.outvars[0] for eqn in tile_equations)]
    indices = {id(atom): index for index, atom in enumerate(atoms)}
    instructions = tuple(
        _Instruction(
            eqn.primitive, tuple(indices[id(a)] for a in eqn.invars), (*eqn.params.items(),)
        )
        for eqn in tile_equations
    )
    is_boolean = tuple(get_type(atom).dtype == np.bool_ for atom in scalars)
    literals = tuple(float(a.val) if isinstance(a, core.Literal) else None for a in scalars)

    def compute_scalars() -> Array:
        prefix = jaxpr.replace(invars=[], eqns=scalar_equations, outvars=scalars)
        values = evaluate_inline(prefix, constants, [])
        return jnp.array([jnp.asarray(value, np.float32) for value in values], np.float32)

    return TileProgram(
        instructions, is_boolean, literals, indices[id(jaxpr.outvars[0])]
    ), compute_scalars
