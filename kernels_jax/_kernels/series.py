"""The power series in r of a profile of r², by truncated series arithmetic on its jaxpr."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from .jaxprs import apply_equation, evaluate_inline, get_type

DEGREE = 10
"""The highest power that is kept."""

type Coefficient = Array | float


class Series(dict[int, Coefficient]):
    """The coefficient of each power. A power that is absent is zero for any parameter values."""


class _NoSeriesError(Exception):
    pass


def _is_number(value: object) -> bool:
    return not isinstance(value, Array | Series) and np.ndim(value) == 0  # type: ignore[arg-type]


def _as_series(value: Any) -> Series:
    if _is_number(value):
        return Series({0: float(value)} if value else {})
    return value if isinstance(value, Series) else Series({0: jnp.asarray(value)})


def _add(a: Series, b: Series) -> Series:
    return Series({**a, **b, **{k: a[k] + b[k] for k in a.keys() & b.keys()}})


def _multiply(a: Series, b: Series) -> Series:
    rows = (Series({i + j: x * y for j, y in b.items() if i + j <= DEGREE}) for i, x in a.items())
    return functools.reduce(_add, rows, Series())


def _subtract(a: Series, b: Series) -> Series:
    return _add(a, Series({k: -c for k, c in b.items()}))


def _compose(coefficients: Sequence[Coefficient], a: Series) -> Series:
    """Σₖ coefficients[k]·(a − a[0])ᵏ."""
    increment = Series({k: c for k, c in a.items() if k})
    total, power = Series(), Series({0: 1.0})
    for coefficient in coefficients:
        total = _add(total, _multiply(power, Series({0: coefficient})))
        power = _multiply(power, increment)
    return total


def _raise(a: Series, exponent: Any) -> Series:
    """a to a constant power. A power of a series that vanishes at zero must be a power series."""
    exponent = float(exponent) if _is_number(exponent) else exponent
    if isinstance(exponent, float) and exponent > 0 and exponent.is_integer():
        return functools.reduce(_multiply, [a] * int(exponent))
    if not a or isinstance(exponent, Series):
        raise _NoSeriesError
    lowest = min(a)
    shift = lowest and lowest * exponent
    if not _is_number(shift) or shift < 0 or shift % 1:
        raise _NoSeriesError
    leading = jnp.asarray(a[lowest])
    factors = [(exponent - k) / (k + 1) for k in range(DEGREE)]
    binomials = [math.prod(factors[:k], start=1.0) for k in range(DEGREE + 1)]
    ratio = _compose(binomials, Series({k - lowest: c / leading for k, c in a.items()}))
    return _multiply(ratio, Series({int(shift): leading**exponent}))


def _compose_cycle(derivatives: Sequence[Coefficient], a: Series) -> Series:
    """f(a), where the derivatives of f at a[0] repeat `derivatives`."""
    count = len(derivatives)
    return _compose([derivatives[k % count] / math.factorial(k) for k in range(DEGREE + 1)], a)


def _exp(a: Series) -> Series:
    return _compose_cycle([jnp.exp(a[0]) if 0 in a else 1.0], a)


def _sin(a: Series, phase: int = 0) -> Series:
    """sin(a + phase·π/2)."""
    sin, cos = (jnp.sin(a[0]), jnp.cos(a[0])) if 0 in a else (0.0, 1.0)
    cycle = [sin, cos, -sin, -cos]
    return _compose_cycle(cycle[phase:] + cycle[:phase], a)


def _log(a: Series) -> Series:
    if 0 not in a:
        raise _NoSeriesError
    terms = [(-1) ** (k + 1) / k for k in range(1, DEGREE + 1)]
    return _compose([jnp.log(a[0]), *terms], Series({k: c / a[0] for k, c in a.items()}))


def _compute_logistic(a: Series, rate: float = 1.0) -> Series:
    return _raise(_add(_ONE, _exp(_multiply(a, Series({0: -rate})))), -1)


def _select(is_true: Array | bool, on_false: Series, on_true: Series) -> Series:
    if not isinstance(is_true, Array):
        return on_true if is_true else on_false
    powers = on_false.keys() | on_true.keys()
    return Series({k: jnp.where(is_true, on_true.get(k, 0), on_false.get(k, 0)) for k in powers})


def _is_greater(a: Series, b: Series) -> Array | bool:
    """Whether a > b for small positive r."""
    difference = _subtract(a, b)
    result: Array | bool = False
    for power in sorted(difference, reverse=True):
        result = (difference[power] > 0) | ((difference[power] == 0) & result)
    return result


_ONE = Series({0: 1.0})
_RULES: dict[str, Callable[..., Series | Array | bool]] = {
    "abs": lambda a: _select(_is_greater(a, Series()), _subtract(Series(), a), a),
    "add": _add,
    "cos": functools.partial(_sin, phase=1),
    "div": lambda a, b: _multiply(a, _raise(b, -1)),
    "exp": _exp,
    "expm1": lambda a: _subtract(_exp(a), _ONE),
    "log": _log,
    "log1p": lambda a: _log(_add(_ONE, a)),
    "logistic": _compute_logistic,
    "max": lambda a, b: _select(_is_greater(a, b), b, a),
    "min": lambda a, b: _select(_is_greater(a, b), a, b),
    "mul": _multiply,
    "neg": functools.partial(_subtract, Series()),
    "rsqrt": lambda a: _raise(a, -0.5),
    "sin": _sin,
    "sqrt": lambda a: _raise(a, 0.5),
    "square": lambda a: _multiply(a, a),
    "sub": _subtract,
    "tanh": lambda a: _subtract(_multiply(_compute_logistic(a, 2.0), Series({0: 2.0})), _ONE),
    **dict.fromkeys(("gt", "ge"), _is_greater),
    **dict.fromkeys(("lt", "le"), lambda a, b: _is_greater(b, a)),
}
_LINEAR = ("broadcast_in_dim", "convert_element_type", "copy", "reduce_sum", "reshape", "squeeze")


def _apply(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    name, first = eqn.primitive.name, inputs[0] if inputs else None
    if not any(isinstance(value, Series) for value in inputs):
        return apply_equation(eqn, inputs)
    if name in _RULES:
        return [_RULES[name](*map(_as_series, inputs))]
    if name in ("pow", "integer_pow"):
        return [_raise(_as_series(first), inputs[1] if name == "pow" else eqn.params["y"])]
    if name == "select_n" and get_type(eqn.invars[0]).dtype == bool:
        return [_select(inputs[0], *map(_as_series, inputs[1:]))]
    if name in _LINEAR and jnp.issubdtype(get_type(eqn.outvars[0]).dtype, jnp.floating):
        aval = get_type(eqn.invars[0])
        expand = lambda c: jnp.broadcast_to(jnp.asarray(c, aval.dtype), aval.shape)
        return [Series({k: apply_equation(eqn, [expand(c)])[0] for k, c in inputs[0].items()})]
    raise _NoSeriesError


def expand_profile(jaxpr: core.Jaxpr, constants: Sequence[Array], unit: Array) -> Series | None:
    """The series in t of the function `jaxpr` of r² = unit·t².

    It is None unless the function takes a root of a multiple of r², and has such a series.
    """
    r2: Any = Series({2: unit})
    roots: list[Series] = []

    def apply(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        # Guards of r² against zero are resolved here, so that r² keeps its leading power.
        if len(inputs) == 2 and inputs[0] is r2 and _is_number(inputs[1]) and inputs[1] == 0:
            guards = {"max": r2, "gt": True, "ge": True, "ne": True, "eq": False, "le": False}
            if eqn.primitive.name in guards:
                return [guards[eqn.primitive.name]]
        outputs = _apply(eqn, inputs)
        if eqn.primitive.name in ("sqrt", "pow") and isinstance(outputs[0], Series):
            roots.extend(root for root in outputs if any(k % 2 for k in root))
        return outputs

    try:
        (result,) = evaluate_inline(jaxpr, constants, [r2], apply, lambda _: False)
    except _NoSeriesError:
        return None
    if not roots or not isinstance(result, Series):
        return None
    return Series({k: jnp.asarray(c, unit.dtype) for k, c in sorted(result.items())})
