"""Newton steps for ½μ‖f‖²_H + Σₖ hₖ, where f = Σᵢ xᵢ Lᵢk and the terms depend on Gx.

A step solves (T G T + I) z = b, where μT² is the Hessian of the terms. x has shape (n, t, b): for
each point and output, the coefficient of the value and then of any partial derivatives.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array
from jaxtyping import Float

from .._linalg import compute_max_abs, get_epsilon, safe_divide
from .._module import Module
from .convex_terms import Envelope, GroupNorm, Term, compute_row_hessians
from .linear import (
    DirectSystem,
    IterativeSystem,
    PreparedSystem,
    SolverName,
    prepare_system,
    should_factorise,
)
from .newton import Formulation, Image, NewtonStep, StepAccuracy, run_truncated_cg
from .protocols import BlockScaling, LinearOperator, Resources, Scaling

_CURVATURE_FLOOR = 1e-3
"""T² is raised by this over the trace of G, which changes a step by at most this fraction."""

_SMOOTH_SOLVE_COUNT, _NONSMOOTH_SOLVE_COUNT = 0.15, 0.25
"""The cost of a Newton step in ordinary solves. Each one refactorises the Woodbury matrix."""

_SMOOTH_DIRECT_RATIO, _NONSMOOTH_DIRECT_RATIO = 1 / 8, 1 / 2
"""Each Newton step would need its own factorisation, but only a few CG steps. So `solver="auto"`
factorises up to this fraction of the usual size."""


class KroneckerOperator(Module):
    """S G S for each of t outputs, on vectors laid out as (n, t, b). S is diag(scale)."""

    G: LinearOperator
    scale: Float[Array, "n b"]
    output_count: int = eqx.field(static=True)

    @property
    def size(self) -> int:
        return self.G.size * self.output_count

    @property
    def flops(self) -> float:
        return self.G.flops * self.output_count**0.5

    @property
    def execution(self) -> Resources:
        return self.G.execution

    def matmul(self, V: Array) -> Array:
        (n, b), scale = self.scale.shape, self.scale[:, :, None, None]
        V = scale * V.reshape(n, self.output_count, b, -1).swapaxes(1, 2)
        product = scale * self.G.matmul(V.reshape(n * b, -1)).reshape(V.shape)
        return product.swapaxes(1, 2).reshape(self.size, -1)

    def matmul_transposed(self, V: Array) -> Array:
        return self.matmul(V)

    def _expand_rows(self, rows: Float[Array, "k n*b"], indices: Array) -> Array:
        (n, b), t = self.scale.shape, self.output_count
        factors = jax.nn.one_hot(indices // b % t, t, dtype=rows.dtype)
        factors *= self.scale[indices // (b * t), indices % b][:, None]
        rows = rows.reshape(-1, n, 1, b) * self.scale[None, :, None]
        return (rows * factors[:, None, :, None]).reshape(len(indices), -1)

    def _get_source_rows(self, indices: Array) -> Array:
        b = self.scale.shape[1]
        return indices // (b * self.output_count) * b + indices % b

    def get_rows(self, indices: Array) -> Array:
        return self._expand_rows(self.G.get_rows(self._get_source_rows(indices)), indices)

    def get_columns(self, indices: Array) -> Array:
        return self.get_rows(indices).T

    def get_diagonal(self) -> Array:
        diagonal = self.G.get_diagonal().reshape(self.scale.shape) * jnp.square(self.scale)
        return diagonal[:, None].repeat(self.output_count, 1).ravel()

    def materialise(self) -> Array:
        indices = jnp.arange(self.size, dtype=jnp.int32)
        return self._expand_rows(self.G.materialise()[self._get_source_rows(indices)], indices)

    def cache_if_beneficial(self) -> "KroneckerOperator":
        return KroneckerOperator(self.G.cache_if_beneficial(), self.scale, self.output_count)


class _RotatedScaling(Scaling):
    """`inner`, with the values of each point expressed in the columns of its `vectors`."""

    inner: Scaling
    vectors: Float[Array, "n t t"]

    def _conjugate(self, apply: Callable[[Array], Array], V: Array) -> Array:
        def rotate(V: Array, vectors: Array) -> Array:
            blocks = V.reshape(*vectors.shape[:2], -1, V.shape[1])
            values = jnp.einsum("nij,njk->nik", vectors, blocks[:, :, 0])
            return jnp.concatenate([values[:, :, None], blocks[:, :, 1:]], 2).reshape(V.shape)

        return rotate(apply(rotate(V, self.vectors.mT)), self.vectors)

    def __call__(self, V: Array) -> Array:
        return self._conjugate(self.inner, V)

    def apply_pseudoinverse(self, V: Array) -> Array:
        return self._conjugate(self.inner.apply_pseudoinverse, V)

    def project_on_null_space(self, V: Array) -> Array:
        return self._conjugate(self.inner.project_on_null_space, V)


class _Hessian(Module):
    """The eigendecomposition of the Hessian of the terms.

    Attributes:
        values: The eigenvalues of the data term.
        vectors: Their eigenvectors; None for one output.
        directions: A unit vector for each partial derivative; None without a `GroupNorm`.
        across: The eigenvalue orthogonal to each direction.
        along: The eigenvalue along it.
    """

    values: Float[Array, "n t"]
    vectors: Float[Array, "n t t"] | None
    directions: Float[Array, "n t d"] | None = None
    across: Float[Array, " d"] | None = None
    along: Float[Array, " d"] | None = None

    @classmethod
    def from_terms(cls, terms: Sequence[Term], arguments: Sequence[Array]) -> "_Hessian":
        blocks = compute_row_hessians(terms[0], arguments[0])
        values, vectors = (blocks[:, 0], None) if blocks.shape[1] == 1 else jnp.linalg.eigh(blocks)
        # Smaller eigenvalues are rounding error.
        threshold = (blocks.shape[1] - 1) * get_epsilon(values) * values[:, -1:]
        values = jnp.where(values <= threshold, 0, values)
        if len(terms) == 1:
            return cls(values, vectors)
        envelope = terms[1]
        assert isinstance(envelope, Envelope) and isinstance(envelope.term, GroupNorm)
        v, strength = envelope.shift(arguments[1]), envelope.term.strength
        norms = GroupNorm.compute_norms(v)
        across = strength / jnp.maximum(norms[0, 0], envelope.step * strength)
        along = jnp.where(norms[0, 0] > envelope.step * strength, 0, across)
        return cls(values, vectors, v * safe_divide(1, norms), across, along)

    def apply_function(self, fn: Callable[[Array], Array], row_mask: Array) -> Scaling:
        """The matrix with `fn` of each eigenvalue, and zeros in the data term's unused rows."""
        factors = jnp.where(row_mask[:, None], fn(self.values), 0)
        join = lambda values: values.ravel()
        scaling = Scaling(join(factors))
        if self.directions is not None and self.across is not None and self.along is not None:
            across = jnp.broadcast_to(fn(self.across), self.directions.shape)
            join = lambda values: jnp.concatenate([values[:, :, None], across], 2).ravel()
            directions = jnp.pad(self.directions.reshape(factors.size, -1), [(0, 0), (1, 0)])
            ratio = safe_divide(fn(self.along), fn(self.across))
            scaling = BlockScaling(join(factors), directions, jnp.pad(ratio, (1, 0), "edge"))
        if self.vectors is None:
            return scaling
        diagonal = jnp.linalg.norm(self.vectors * factors[:, None], axis=2)
        return _RotatedScaling(join(diagonal), scaling, self.vectors)


def _get_preconditioner(system: PreparedSystem) -> Callable[[Array], Array]:
    if isinstance(system, DirectSystem):
        return lambda V: jsl.cho_solve((system.cholesky, True), V)
    assert isinstance(system, IterativeSystem)
    return system.preconditioner


class DualFormulation(Formulation):
    """The terms are the data's, of the values, and optionally a `GroupNorm` of the derivatives.

    Attributes:
        strength: μ.
        system: A prepared system of G that all steps share, if `prepare` has set one.
        trace: The trace of G, which bounds its eigenvalues, once `prepare` has set it.
    """

    G: LinearOperator
    strength: Float[Array, ""]
    system: PreparedSystem | None = None
    trace: Float[Array, ""] | None = None

    def _create_image(self, product: Float[Array, "n t b"]) -> Image:
        arguments = product[:, :, 0], product[:, :, 1:]
        return Image(arguments[: len(self.terms)], self.strength * product)

    def apply(self, x: Array) -> Image:
        multiply = self.G.matmul if self.system is None else self.system.multiply_unscaled
        return self._create_image(multiply(x.reshape(-1, 1)).reshape(x.shape))

    def estimate_gradients(self, x: Array) -> tuple[Array, ...]:
        return -self.strength * x[:, :, 0], -self.strength * x[:, :, 1:]

    def _select_solver(self) -> SolverName:
        ratio = _SMOOTH_DIRECT_RATIO if self.is_smooth else _NONSMOOTH_DIRECT_RATIO
        is_large = self.G.size > ratio * self.G.execution.profile.max_direct_size
        return "cg" if self.solver == "auto" and is_large else self.solver

    def _prepare_system(self, T: Scaling, solve_count: float) -> PreparedSystem:
        return prepare_system(
            self._select_solver(), self.G, T, lambda _: self.sampling_keys, solve_count
        )

    def prepare(self) -> Self:
        G, itemsize = self.G, self.strength.dtype.itemsize
        trace = compute_max_abs(G.get_diagonal().sum())
        if not (
            self.is_smooth or should_factorise(self._select_solver(), G.size, itemsize, G.execution)
        ):
            # The curvature of an envelope is concentrated on rows that change from step to step,
            # so each step chooses its own pivots.
            return dataclasses.replace(self, G=G.cache_if_beneficial(), trace=trace)
        scales = jnp.sqrt(self.row_curvatures / self.strength)
        T = Scaling(scales.repeat(G.size // len(scales)))
        return dataclasses.replace(
            self, system=self._prepare_system(T, _SMOOTH_SOLVE_COUNT), trace=trace
        )

    def compute_stationarity(self, terms: Sequence[Term], x: Array, image: Image) -> Array:
        gradients = [h.compute_gradient(z) for h, z in zip(terms, image.arguments, strict=True)]
        return x + jnp.concatenate([gradients[0][:, :, None], *gradients[1:]], 2) / self.strength

    def compute_step(
        self, terms: Sequence[Term], x: Array, image: Image, damping: Array, accuracy: StepAccuracy
    ) -> NewtonStep:
        assert self.trace is not None
        hessian, mu, trace = _Hessian.from_terms(terms, image.arguments), self.strength, self.trace
        floor, row_mask = _CURVATURE_FLOOR / trace, self.row_curvatures > 0
        T = hessian.apply_function(lambda h: jnp.sqrt(h / mu + floor), row_mask)
        # ‖weigh(e)‖² bounds the error in the quadratic model due to a residual e of the system.
        weigh = hessian.apply_function(
            lambda h: jnp.sqrt(jnp.minimum((h / mu + floor) * trace, 1)), row_mask
        )
        if self.system is None:
            system = self._prepare_system(T, _NONSMOOTH_SOLVE_COUNT)
        else:
            system = self.system.rescale(T)
        stationarity = self.compute_stationarity(terms, x, image).reshape(-1, 1)
        rhs = -T.apply_pseudoinverse(stationarity)
        bound_gap = lambda residual: mu / 2 * jnp.square(weigh(residual)).sum()

        def multiply(p: Array) -> tuple[Array, tuple[Array, Array, Array]]:
            product = system.multiply_unscaled(T(p))
            return T(product) + p, (T(p), product, T(product))

        def measure(outputs: tuple[Array, ...], r: Array, _: Array) -> tuple[Array, Array]:
            direction, product, scaled = outputs
            model = (2 * stationarity + direction) * product + jnp.square(scaled)
            return -mu / 2 * model.sum(), bound_gap(r)

        zero = (jnp.zeros_like(rhs),) * 3
        (direction, product, _), _, steps = run_truncated_cg(
            multiply, _get_preconditioner(system), rhs, zero, measure, accuracy
        )
        image = self._create_image(product.reshape(x.shape))
        return NewtonStep(direction.reshape(x.shape), image, bound_gap(rhs), steps)

    def prepare_jacobian(self, terms: Sequence[Term], image: Image) -> PreparedSystem:
        hessian = _Hessian.from_terms(terms, image.arguments)
        threshold = get_epsilon(self.strength) ** 0.5 * self.strength
        threshold /= compute_max_abs(self.G.get_diagonal().sum())
        root = lambda h: jnp.sqrt(jnp.where(h > threshold, h, 0) / self.strength)
        return self._prepare_system(hessian.apply_function(root, self.row_curvatures > 0), 1)
