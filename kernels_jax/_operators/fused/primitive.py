"""The product (φ(A₁B₁ᵀ, …, AᵣBᵣᵀ; θ) ⊙ PQᵀ) V as a JAX primitive.

It is linear in each of P, Q and V, and each of its derivatives and transposes has the same form,
with a derivative of the profile φ from `jax.jvp`. So only the forward pass needs a GPU kernel.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Float

from ..._kernels.jaxprs import trace_flat
from ..._module import use_highest_precision
from .product import Factors, compute_product
from .profile import SCALAR

fused_product_p = core.Primitive("fused_kernel_product")


@dataclasses.dataclass(frozen=True, eq=False)
class _Config:
    """The static part of a product.

    Attributes:
        profile: `profile(parameters, values)` is φ, for one scalar of each pair of factors.
        entry_count: The most entries in a tile that is held in memory.
    """

    profile: Callable[[Sequence[Array], Sequence[Array]], Array]
    pair_count: int
    entry_count: int
    is_interpreted: bool


class _Operands(NamedTuple):
    V: Float[Array, "m t"]
    linear: Factors
    """P and Q."""
    pairs: tuple[Factors, ...]
    parameters: tuple[Array, ...]

    @classmethod
    def from_list(cls, operands: Sequence[Array], config: _Config) -> "_Operands":
        V, P, Q, *rest = operands
        end = 2 * config.pair_count
        return cls(V, (P, Q), tuple(zip(rest[:end:2], rest[1:end:2], strict=True)), (*rest[end:],))

    def multiply(self, config: _Config, **changes: object) -> Float[Array, "n t"]:
        V, linear, pairs, parameters = self._replace(**changes)  # type: ignore[arg-type]
        flat = [V, *linear, *(factor for pair in pairs for factor in pair), *parameters]
        return fused_product_p.bind(
            *flat, config=dataclasses.replace(config, pair_count=len(pairs))
        )


@dataclasses.dataclass(frozen=True)
class FusedTile:
    """The matrix `profile(A₁B₁ᵀ, …, AᵣBᵣᵀ)`. The profile may close over traced values."""

    profile: Callable[..., Array]
    pairs: tuple[Factors, ...]
    entry_count: int
    is_interpreted: bool

    @property
    def left(self) -> tuple[Array, ...]:
        return tuple(A for A, _ in self.pairs)

    def replace_left(self, left: tuple[Array, ...]) -> "FusedTile":
        pairs = tuple((A, B) for A, (_, B) in zip(left, self.pairs, strict=True))
        return dataclasses.replace(self, pairs=pairs)

    def transpose(self) -> "FusedTile":
        return dataclasses.replace(self, pairs=tuple((B, A) for A, B in self.pairs))

    def matmul(self, V: Float[Array, "m t"]) -> Float[Array, "n t"]:
        traced = jax.make_jaxpr(lambda *s: self.profile(*s))(*[SCALAR] * len(self.pairs))
        jaxpr = traced.jaxpr
        profile = lambda parameters, values: jax.core.eval_jaxpr(jaxpr, parameters, *values)[0]
        config = _Config(profile, len(self.pairs), self.entry_count, self.is_interpreted)
        P, Q = (jnp.ones((len(factor), 1), V.dtype) for factor in self.pairs[0])
        return _Operands(V, (P, Q), self.pairs, tuple(traced.consts)).multiply(config)


@fused_product_p.def_abstract_eval
def _get_output_type(
    V: jax.core.ShapedArray, P: jax.core.ShapedArray, *_: object, config: _Config
) -> jax.core.ShapedArray:
    return V.update(shape=(P.shape[0], V.shape[1]), weak_type=False)


@use_highest_precision
def _evaluate(*flat: Array, config: _Config) -> Array:
    V, (P, Q), pairs, parameters = _Operands.from_list(flat, config)
    options = config.entry_count, config.is_interpreted
    if P.shape[1] == 1:
        profile = lambda *values: config.profile(parameters, values)
        return P * compute_product(profile, pairs, Q * V, *options)
    profile = lambda *values: config.profile(parameters, values[:-1]) * values[-1]
    return compute_product(profile, (*pairs, (P, Q)), V, *options)


def _differentiate_in_pair(
    operands: _Operands, config: _Config, index: int, tangent: Factors
) -> Array:
    """The product with ∂φ/∂s·(`tangent`'s product) in place of φ, for the pair at `index`."""
    count, (P, Q) = config.pair_count, operands.linear

    def profile(parameters: Sequence[Array], values: Sequence[Array]) -> Array:
        vary = lambda s: config.profile(
            parameters, [*values[:index], s, *values[index + 1 : count]]
        )
        slope = jax.jvp(vary, (values[index],), (jnp.ones_like(values[index]),))[1]
        return math.prod(values[count:], start=slope)

    derivative = dataclasses.replace(config, profile=profile)
    if P.shape[1] == 1:
        return P * operands.multiply(derivative, V=Q * operands.V, linear=tangent)
    return operands.multiply(derivative, linear=tangent, pairs=(*operands.pairs, (P, Q)))


def _differentiate_in_parameter(
    operands: _Operands, config: _Config, index: int, tangent: Array
) -> Array | None:
    """One product for each entry of the parameter at `index`; None if φ does not depend on it."""

    def profile(extended: Sequence[Array], values: Sequence[Array]) -> Array:
        *parameters, direction = extended
        vary = lambda p: config.profile([*parameters[:index], p, *parameters[index + 1 :]], values)
        return jax.jvp(vary, (parameters[index],), (direction,))[1]

    # A custom rule takes all of a kernel's arrays, though it may read few of them.
    jaxpr, _ = trace_flat(
        lambda direction, *values: profile([*operands.parameters, direction], values),
        jax.ShapeDtypeStruct(tangent.shape, tangent.dtype),
        *[SCALAR] * config.pair_count,
    )
    atoms = (*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars))
    if not any(atom is jaxpr.invars[0] for atom in atoms):
        return None
    derivative = dataclasses.replace(config, profile=profile)
    multiply = lambda unit: operands.multiply(derivative, parameters=(*operands.parameters, unit))
    basis = jnp.eye(tangent.size, dtype=tangent.dtype).reshape(-1, *tangent.shape)
    return (tangent.reshape(-1, 1, 1) * jax.lax.map(multiply, basis)).sum(0)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Array], *, config: _Config
) -> tuple[Array, Array]:
    operands, changes = (_Operands.from_list(flat, config) for flat in (primals, tangents))
    is_nonzero = lambda *arrays: not any(isinstance(x, ad.Zero) for x in arrays)
    vary_pair = lambda pair, change: [
        factors for factors in ((change[0], pair[1]), (pair[0], change[1])) if is_nonzero(*factors)
    ]
    terms = [operands.multiply(config, V=changes.V)] if is_nonzero(changes.V) else []
    for factors in vary_pair(operands.linear, changes.linear):
        terms.append(operands.multiply(config, linear=factors))
    for index, (pair, change) in enumerate(zip(operands.pairs, changes.pairs, strict=True)):
        for factors in vary_pair(pair, change):
            terms.append(_differentiate_in_pair(operands, config, index, factors))
    for index, tangent in enumerate(changes.parameters):
        if is_nonzero(tangent) and tangent.dtype == np.float32:
            term = _differentiate_in_parameter(operands, config, index, tangent)
            terms += [] if term is None else [term]
    value = operands.multiply(config)
    return value, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(value)


def _transpose(cotangent: Array, *flat: Array, config: _Config) -> list[Array | None]:
    operands = _Operands.from_list(flat, config)
    V, (P, Q), G = operands.V, operands.linear, ad.instantiate_zeros(cotangent)
    swapped = tuple((B, A) for A, B in operands.pairs)
    results: list[Array | None] = [None] * len(flat)
    if ad.is_undefined_primal(V):
        results[0] = operands.multiply(config, V=G, linear=(Q, P), pairs=swapped)
    elif ad.is_undefined_primal(P):
        results[1] = operands.multiply(config, V=Q, linear=(G, V))
    else:
        results[2] = operands.multiply(config, V=P, linear=(V, G), pairs=swapped)
    return results


def _batch(
    flat: Sequence[Array], axes: Sequence[int | None], *, config: _Config
) -> tuple[Array, int]:
    if all(axis is None for axis in axes[1:]):
        # Vectors that share a matrix are its columns.
        V = jnp.moveaxis(flat[0], axes[0], 1)  # type: ignore[arg-type]
        product = fused_product_p.bind(V.reshape(len(V), -1), *flat[1:], config=config)
        return product.reshape(-1, *V.shape[1:]), 1

    def multiply(items: Sequence[Array | None]) -> Array:
        operands = (shared if x is None else x for x, shared in zip(items, flat, strict=True))
        return fused_product_p.bind(*operands, config=config)

    batches = [
        None if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(flat, axes, strict=True)
    ]
    return jax.lax.map(multiply, batches), 0


fused_product_p.def_impl(_evaluate)
mlir.register_lowering(fused_product_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[fused_product_p] = _differentiate
ad.primitive_transposes[fused_product_p] = _transpose
batching.primitive_batchers[fused_product_p] = _batch
