"""Recognising a user's function as a radial or dot-product kernel, to give it their tiles.

In its jaxpr, x and z may enter only through ‖(x − z) / lengthscale‖², or only through x·z. The
rest must be continuous, since tiles round those sums differently from the function itself.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jaxtyping import Float, PyTree

from .dot_product import DotProduct
from .jaxprs import Atom, apply_equation, get_type
from .radial import Radial
from .tracing import Closure

_CONTINUOUS_NAMES = (
    "abs acos acosh add add_any asin asinh atan atanh bessel_i0e bessel_i1e broadcast_in_dim cbrt "
    "clamp concatenate copy cos cosh div dot_general erf erfc exp exp2 expm1 integer_pow jit log "
    "log1p logistic max min mul neg pow reduce_max reduce_min reduce_prod reduce_sum reshape rsqrt "
    "sin sinh slice sqrt square squeeze stack stop_gradient sub tanh transpose custom_jvp_call"
)
_CONTINUOUS = frozenset(_CONTINUOUS_NAMES.split())
"""The primitives that a recognised function may apply to the distance or the dot product."""


class _Term(NamedTuple):
    """An intermediate value with one entry for each coordinate, or the sum of those entries.

    Attributes:
        kind: "x", "z", "x-z", "z-x", "square" (of a difference) or "product" (of x and z).
        divisors: The length scales by which the difference was divided.
        scalings: The equations that then scaled the square or the product by a number.
    """

    kind: str
    divisors: tuple[Atom, ...] = ()
    scalings: tuple[core.JaxprEqn, ...] = ()


class _Form(NamedTuple):
    """How a jaxpr uses its points.

    Attributes:
        terms: The variables with one entry for each coordinate.
        sums: The variables that sum a term. All have the same `kind` and `divisors`.
        dependents: The variables that depend on a sum, including the sums.
    """

    terms: dict[core.Var, _Term]
    sums: dict[core.Var, _Term]
    dependents: set[core.Var]

    @property
    def reduction(self) -> _Term:
        return next(iter(self.sums.values()))


def _is_continuous(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name == "convert_element_type":
        old, new = get_type(eqn.invars[0]).dtype, get_type(eqn.outvars[0]).dtype
        return jnp.issubdtype(new, jnp.floating) and new.itemsize >= old.itemsize
    bodies = core.jaxprs_in_params(eqn.params)
    return eqn.primitive.name in _CONTINUOUS and all(
        _is_continuous(inner) for body in bodies for inner in body.eqns
    )


def _multiply_terms(a: _Term | None, b: _Term | None) -> _Term | None:
    if a is None or b is None:
        return None
    if {a.kind, b.kind} == {"x", "z"}:
        return _Term("product")
    return a._replace(kind="square") if a == b and a.kind in ("x-z", "z-x") else None


def _derive_term(eqn: core.JaxprEqn, inputs: list[_Term | None]) -> _Term | None:
    """The term that `eqn` computes or sums; None if it is none. Constant inputs are None."""
    name, output = eqn.primitive.name, get_type(eqn.outvars[0])
    a, b = inputs[0], inputs[-1]
    first, term = next((atom, t) for atom, t in zip(eqn.invars, inputs, strict=True) if t)
    is_sum = name in ("reduce_sum", "dot_general")
    if output.dtype != get_type(first).dtype or output.shape != (
        () if is_sum else get_type(first).shape
    ):
        return None
    match name, tuple(t and t.kind for t in inputs):
        case "sub", ("x", "z") | ("z", "x"):
            return _Term("x-z" if term.kind == "x" else "z-x")
        # Not a product, whose factor may be zero: an infinite length scale has no derivative.
        case "div", ("x-z" | "z-x", None):
            return term._replace(divisors=(*term.divisors, eqn.invars[1]))
        case (("square" | "integer_pow"), _) if eqn.params.get("y", 2) == 2:
            return _multiply_terms(a, a)
        case "mul", _ if a and b:
            return _multiply_terms(a, b)
        case (("mul" | "div" | "neg"), _) if term.kind in ("square", "product"):
            constants = [atom for atom, t in zip(eqn.invars, inputs, strict=True) if t is None]
            is_linear = name != "div" or b is None
            if is_linear and all(get_type(atom).shape == () for atom in constants):
                return term._replace(scalings=(*term.scalings, eqn))
        case "reduce_sum", ("square" | "product",):
            return term
        case "dot_general", _:
            (left_axes, right_axes), _ = eqn.params["dimension_numbers"]
            return _multiply_terms(a, b) if tuple(left_axes) == tuple(right_axes) else None
    return None


def _find_form(jaxpr: core.Jaxpr) -> _Form | None:
    """The form of a jaxpr whose last two inputs are x and z; None if it is not recognised."""
    form = _Form(dict(zip(jaxpr.invars[-2:], (_Term("x"), _Term("z")), strict=True)), {}, set())
    for eqn in jaxpr.eqns:
        inputs = [form.terms.get(a) if isinstance(a, core.Var) else None for a in eqn.invars]
        is_dependent = any(isinstance(a, core.Var) and a in form.dependents for a in eqn.invars)
        if any(inputs):
            if is_dependent or not eqn.outvars or (term := _derive_term(eqn, inputs)) is None:
                return None
            is_sum = eqn.primitive.name in ("reduce_sum", "dot_general")
            (form.sums if is_sum else form.terms)[eqn.outvars[0]] = term
            form.dependents.update(eqn.outvars if is_sum else ())
        elif is_dependent:
            if not _is_continuous(eqn):
                return None
            form.dependents.update(eqn.outvars)
    (output,) = jaxpr.outvars
    reductions = {(term.kind, term.divisors) for term in form.sums.values()}
    is_profile = isinstance(output, core.Var) and output in form.dependents
    return form if is_profile and len(reductions) == 1 and not jaxpr.effects else None


def _evaluate(
    fn: Closure, params: PyTree, reduction: Array | None, atoms: tuple[Atom, ...]
) -> list[Array]:
    """The values of `atoms` at this value of the sum, which is None if they do not need it."""
    jaxpr, form = fn.jaxpr, _find_form(fn.jaxpr)
    assert form is not None
    inputs = (*jaxpr.consts, *fn.get_inputs(params))
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars[:-2]), inputs, strict=True))
    read = lambda atom: atom.val if isinstance(atom, core.Literal) else values[atom]
    is_term = lambda atom: isinstance(atom, core.Var) and atom in form.terms
    for eqn in jaxpr.eqns:
        output = eqn.outvars[0]
        if is_term(output) or (reduction is None and output in form.dependents):
            continue
        if reduction is not None and output in form.sums:
            total = reduction.astype(get_type(output).dtype)
            for scaling in form.sums[output].scalings:
                operands = [total if is_term(atom) else read(atom) for atom in scaling.invars]
                (total,) = apply_equation(scaling, operands)
            values[output] = total
        else:
            values |= zip(eqn.outvars, apply_equation(eqn, [*map(read, eqn.invars)]), strict=True)
    return [read(atom) for atom in atoms]


def _evaluate_profile(fn: Closure, params: PyTree, reductions: Array) -> Array:
    def evaluate(reduction: Array) -> Array:
        (value,) = _evaluate(fn, params, reduction, tuple(fn.jaxpr.outvars))
        return jnp.asarray(value, reduction.dtype).reshape(())

    return jnp.vectorize(evaluate)(reductions)


class _RecognisedRadial(Radial):
    lengthscale: Array = eqx.field(kw_only=True)
    fn: Closure = eqx.field(kw_only=True)
    params: PyTree = eqx.field(kw_only=True)
    positive: ClassVar[tuple[str, ...]] = ()

    def profile(self, r2: Float[Array, "..."]) -> Float[Array, "..."]:
        return _evaluate_profile(self.fn, self.params, r2)


class _RecognisedDotProduct(DotProduct):
    lengthscale: Array = eqx.field(kw_only=True)
    fn: Closure = eqx.field(kw_only=True)
    params: PyTree = eqx.field(kw_only=True)
    positive: ClassVar[tuple[str, ...]] = ()

    def profile(self, s: Float[Array, "..."]) -> Float[Array, "..."]:
        return _evaluate_profile(self.fn, self.params, s)


def find_kernel_class(fn: Closure) -> type[_RecognisedRadial | _RecognisedDotProduct] | None:
    """The class that `recognise_kernel` would return, without evaluating anything."""
    form = None if fn.code.jaxpr is None else _find_form(fn.jaxpr)
    if form is None:
        return None
    return _RecognisedRadial if form.reduction.kind == "square" else _RecognisedDotProduct


def recognise_kernel(fn: Closure, params: PyTree) -> Radial | DotProduct | None:
    """The kernel `fn(params, x, z)` as a radial or dot-product one, if its jaxpr shows that."""
    if (cls := find_kernel_class(fn)) is None:
        return None
    form, dtype = _find_form(fn.jaxpr), fn.jaxpr.in_avals[-1].dtype
    assert form is not None
    lengthscale = jnp.ones((), dtype)
    if form.reduction.divisors:
        for divisor in _evaluate(fn, params, None, form.reduction.divisors):
            lengthscale = lengthscale * divisor
    return cls(lengthscale=lengthscale, fn=fn, params=params)
