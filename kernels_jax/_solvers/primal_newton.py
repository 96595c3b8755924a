"""Newton steps for h(Kx) plus a penalty on the coefficients x, which have shape (m, t).

A step solves H z = b with H = KᵀDK + the penalty's Hessian, where D is that of h. As for least
squares, CG runs on RᵀHR with RRᵀ ≈ H⁻¹. R treats the outputs separately unless H is small.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array
from jaxtyping import Float

from .._linalg import compute_inner_products, compute_max_abs, dot, get_epsilon, safe_divide
from .._module import Module
from .cg import compute_column_norms, run_cg
from .convex_terms import Envelope, Term, compute_row_hessians
from .least_squares import SqrtPreconditioner, approximate_row_space
from .linear import should_factorise
from .newton import Formulation, Image, NewtonStep, StepAccuracy, run_truncated_cg
from .protocols import LinearOperator
from .termination import Info, StoppingCriteria

_ROWS_PER_COLUMN, _MIN_SKETCH_ROWS = 4, 1500
"""The rows from which the Hessian is estimated."""

_MIN_RANK, _BREAK_EVEN_PRODUCTS = 384, 6
"""The preconditioner has at least this rank, and otherwise takes as long as this many products."""

_TAIL_LENGTH = 16
"""The last pivots of the leading block, whose mean stands for the rest of the diagonal."""

_DIAGONAL_INFLATION = 100
"""The relative increase of a diagonal, in units of ε, that keeps a matrix definite."""

_DERIVATIVE_DAMPING_EXPONENT = 1.25
"""In a derivative the damping is ε to this power. It selects one solution where columns repeat."""

type _Root = Callable[[Float[Array, "m t"], bool], Float[Array, "m t"]]
"""`root(V, transposed)` applies R or Rᵀ."""


def _factorise_inflated(M: Float[Array, "k k"]) -> Float[Array, "k k"]:
    inflation = _DIAGONAL_INFLATION * get_epsilon(M) * jnp.eye(len(M), dtype=M.dtype)
    return jax.lax.linalg.cholesky(M * (1 + inflation), symmetrize_input=False)


def _apply_inverse_root(factor: Float[Array, "k k"], V: Array, transposed: bool) -> Array:
    return jsl.solve_triangular(factor, V, lower=True, trans=int(not transposed))


class StorableOperator(LinearOperator, Protocol):
    def cache_if_affordable(self) -> "StorableOperator": ...


class _Hessian(Module):
    """H, at the arguments `image` of the smooth `terms`."""

    formulation: "PrimalFormulation"
    terms: Sequence[Term]
    image: Image
    blocks: Float[Array, "n t t"]
    damping: Float[Array, ""]

    @property
    def diagonals(self) -> Float[Array, "t n"]:
        """The diagonal of D for each output."""
        return jnp.maximum(jnp.diagonal(self.blocks, 0, 1, 2), 0).T

    def multiply_penalty(self, V: Array) -> Array:
        """The product with the Hessian of the penalty's envelope, if there is one."""
        if len(self.terms) == 1:
            return jnp.zeros_like(V)
        envelope = self.terms[1]
        assert isinstance(envelope, Envelope)
        product = jax.jvp(envelope.compute_gradient, (self.image.arguments[1],), (V,))[1]
        return product + self.damping * envelope.compute_secants(self.image.arguments[1]) * V

    def multiply(self, V: Float[Array, "m t"]) -> tuple[Float[Array, "m t"], Image]:
        image = self.formulation.apply(V)
        rows = (self.blocks * image.arguments[0][:, None]).sum(2)
        product = self.formulation.apply_transposed(rows) + image.quadratic
        return product + self.multiply_penalty(V), image

    def build_root(self) -> _Root:
        root = self.formulation.build_root(self)
        if not self.formulation.has_centered_rows:
            return root
        center = lambda V: V - V.mean(1, keepdims=True)
        return lambda V, transposed: root(center(V), True) if transposed else center(root(V, False))


class _Jacobian(Module):
    """H, which is symmetric. Its root is built inside a solve, since it is a function."""

    hessian: _Hessian

    def solve_weighted(
        self, B: Array, criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Array, Info]:
        root, shape = self.hessian.build_root(), (-1, self.hessian.blocks.shape[1])
        apply_root = lambda V, transposed: root(V.reshape(shape), transposed).reshape(-1, 1)
        scale = compute_max_abs(B)

        def compute_residual(v: Array, c: Array) -> Array:
            product = self.hessian.multiply(v.reshape(shape))[0].reshape(-1, 1)
            return apply_root(product - c * B / scale, True)

        rhs = apply_root(B / scale, True)
        norms, output_map = compute_column_norms(rhs), lambda p: apply_root(p, False)
        X, info = run_cg(compute_residual, rhs, norms, lambda r: r, 0.0, criteria, output_map)
        return scale * X, info

    def solve_weighted_transposed(
        self, B: Array, criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Array, Info]:
        return self.solve_weighted(B, criteria, is_singular)


class PrimalFormulation(Formulation):
    """The terms are the data's, of Kx, and optionally a `ColumnPenalty` of x.

    Attributes:
        has_centered_rows: Whether each row of the solution sums to zero. Along other directions h
            is then flat, which a preconditioner for separate outputs would miss.
    """

    K: StorableOperator
    has_centered_rows: bool = eqx.field(static=True)

    @abc.abstractmethod
    def apply_transposed(self, V: Float[Array, "n t"]) -> Float[Array, "m t"]:
        """The adjoint of the data term's argument."""

    @abc.abstractmethod
    def build_root(self, hessian: _Hessian) -> _Root: ...

    def estimate_gradients(self, x: Array) -> tuple[Array, ...]:
        return jnp.zeros((self.K.size, x.shape[1]), x.dtype), jnp.zeros_like(x)

    def prepare(self) -> Self:
        return dataclasses.replace(self, K=self.K.cache_if_affordable())

    def compute_stationarity(self, terms: Sequence[Term], x: Array, image: Image) -> Array:
        gradients = [h.compute_gradient(z) for h, z in zip(terms, image.arguments, strict=True)]
        return sum(gradients[1:], self.apply_transposed(gradients[0]) + image.quadratic)

    def _build_hessian(self, terms: Sequence[Term], image: Image, damping: Array) -> _Hessian:
        blocks = compute_row_hessians(terms[0], image.arguments[0])
        if isinstance(terms[0], Envelope):
            secants = damping * terms[0].compute_secants(image.arguments[0])
            blocks += jax.vmap(jnp.diag)(secants)
        return _Hessian(self, terms, image, blocks, damping)

    def compute_step(
        self, terms: Sequence[Term], x: Array, image: Image, damping: Array, accuracy: StepAccuracy
    ) -> NewtonStep:
        hessian = self._build_hessian(terms, image, damping)
        root = hessian.build_root()

        def multiply(p: Array) -> tuple[Array, tuple[Array, Image]]:
            direction = root(p, False)
            product, image = hessian.multiply(direction)
            return root(product, True), (direction, image)

        rhs = -root(self.compute_stationarity(terms, x, image), True)
        measure = lambda _, r, energy: (energy / 2, jnp.square(r).sum() / 2)
        zero = jax.tree.map(jnp.zeros_like, (x, image))
        (direction, change), gap, steps = run_truncated_cg(
            multiply, lambda r: r, rhs, zero, measure, accuracy
        )
        # The damping term remains as an error in stationarity, which is of first order.
        hidden = sum(
            jnp.linalg.norm(damping * h.compute_secants(z) * dz)
            * jnp.linalg.norm(z + dz - h.term.estimate_minimiser(z))
            for h, z, dz in zip(terms, image.arguments, change.arguments, strict=True)
            if isinstance(h, Envelope)
        )
        return NewtonStep(direction, change, gap, steps, hidden)

    def prepare_jacobian(self, terms: Sequence[Term], image: Image) -> _Jacobian:
        dtype = image.quadratic.dtype
        damping = jnp.asarray(get_epsilon(dtype) ** _DERIVATIVE_DAMPING_EXPONENT, dtype)
        return _Jacobian(self.prepare()._build_hessian(terms, image, damping))


class CenterFormulation(PrimalFormulation):
    """K is tall, with the penalty ½μ·xᵀ·metric·x. Without `factor`, the metric is I.

    Attributes:
        metric: Only its derivatives are used, so `prepare` drops it.
        factor: L with LLᵀ = metric + diag(shift). The rounding error of a product with the metric
            itself would exceed its least eigenvalues.
        shift: A diagonal at rounding level.
        basis: It takes the metric to the identity, and the columns of K·basis decrease in norm.
        strength: μ.
    """

    metric: Float[Array, "m m"] | None
    factor: Float[Array, "m m"] | None
    shift: Float[Array, " m"]
    basis: Float[Array, "m m"]
    strength: Float[Array, ""]

    def apply(self, x: Array) -> Image:
        quadratic = x if self.factor is None else dot(self.factor, dot(x.T, self.factor).T)
        if self.metric is not None:
            quadratic += dot(self.metric - jax.lax.stop_gradient(self.metric), x)
        return Image((self.K.matmul(x),), self.strength * quadratic)

    def apply_transposed(self, V: Array) -> Array:
        return self.K.matmul_transposed(V)

    def prepare(self) -> Self:
        return dataclasses.replace(super().prepare(), metric=None)

    def estimate_bias(self, x: Array) -> Array:
        return self.strength / 2 * (self.shift[:, None] * jnp.square(x)).sum()

    def _choose_rank(self, output_count: int) -> int:
        m = len(self.basis)
        if not self.is_smooth:
            return m
        budget = _BREAK_EVEN_PRODUCTS * self.K.flops / (4 * _ROWS_PER_COLUMN * output_count)
        return min(m, max(_MIN_RANK, math.isqrt(int(budget / m))))

    def _sample_rows(self, curvatures: Array, count: int) -> tuple[Array, Array]:
        """Priority sampling: the indices of some rows, and unbiased weights for them."""
        if len(curvatures) <= count:
            return jnp.arange(len(curvatures), dtype=np.int32), curvatures
        scale = compute_max_abs(curvatures)
        priorities = (curvatures / scale / self.sampling_keys).astype(np.float32)
        priorities, indices = jax.lax.top_k(priorities, count)
        threshold = jnp.maximum(priorities[-1], np.finfo(np.float32).tiny).astype(scale.dtype)
        sampled = curvatures[indices]
        return indices, safe_divide(sampled, -jnp.expm1(-sampled / scale / threshold))

    def build_root(self, hessian: _Hessian) -> _Root:
        """The Hessian of the leading basis functions from sampled rows, and a constant beyond."""
        rank = self._choose_rank(hessian.blocks.shape[1])
        row_count = max(_ROWS_PER_COLUMN * rank, _MIN_SKETCH_ROWS)

        def factorise(curvatures: Float[Array, " n"]) -> Float[Array, "rank rank"]:
            indices, weights = self._sample_rows(curvatures, row_count)
            A = jnp.sqrt(weights)[None] * (self.K.get_rows(indices) @ self.basis[:, :rank]).T
            shift = self.strength * jnp.eye(rank, dtype=A.dtype)
            return _factorise_inflated(compute_inner_products(A, A) + shift)

        factors = jax.lax.map(factorise, hessian.diagonals)
        tail = jnp.diagonal(factors, 0, 1, 2)[:, -_TAIL_LENGTH:].mean(1)

        def apply_root(V: Array, transposed: bool) -> Array:
            V = dot(V.T, self.basis).T if transposed else V
            solve = lambda factor, v: _apply_inverse_root(factor, v, transposed)
            V = jnp.concatenate(
                [jax.vmap(solve, (0, 1), 1)(factors, V[:rank]), V[rank:] / tail[None]]
            )
            return V if transposed else dot(self.basis, V)

        return apply_root


class CoefficientFormulation(PrimalFormulation):
    """K is square, and the penalty is ½ Σⱼ diagonalⱼ‖xⱼ‖² plus any `ColumnPenalty`.

    Attributes:
        column_mask: Zero for the columns of K that are deleted, and else one.
    """

    diagonal: Float[Array, " n"]
    column_mask: Float[Array, " n"]

    def apply(self, x: Array) -> Image:
        arguments = self.K.matmul(self.column_mask[:, None] * x), x
        return Image(arguments[: len(self.terms)], self.diagonal[:, None] * x)

    def apply_transposed(self, V: Array) -> Array:
        return self.column_mask[:, None] * self.K.matmul_transposed(V)

    def _build_dense_root(self, hessian: _Hessian) -> _Root:
        n, t = hessian.blocks.shape[:2]
        units = jnp.eye(n * t, dtype=hessian.blocks.dtype).reshape(-1, n, t)
        K = self.K.materialise() * self.column_mask[None]
        data = jnp.einsum("ij,iab,ik->jakb", K, hessian.blocks, K).reshape(units.shape)
        penalty = jax.vmap(hessian.multiply_penalty)(units) + self.diagonal[None, :, None] * units
        factor = _factorise_inflated((data + penalty).reshape(n * t, -1))
        return lambda V, transposed: _apply_inverse_root(factor, V.ravel(), transposed).reshape(
            n, t
        )

    def build_root(self, hessian: _Hessian) -> _Root:
        (n, t), dtype = hessian.blocks.shape[:2], hessian.blocks.dtype
        is_small = should_factorise(self.solver, n * t, 2 * dtype.itemsize, self.K.execution)
        if is_small and dtype.itemsize > 4:
            return self._build_dense_root(hessian)
        # The row sums are the diagonal if the penalty is separable, and else stand for it.
        row_sums = jnp.abs(hessian.multiply_penalty(jnp.ones((n, t), dtype)))
        scales = jax.lax.rsqrt(self.diagonal[:, None] + row_sums)
        gain, draw_keys = jnp.ones((), dtype), lambda _: self.sampling_keys

        def build_output_root(operands: tuple[Array, Array]) -> SqrtPreconditioner:
            left, right = jnp.sqrt(operands[0]), self.column_mask * operands[1]
            approximation = approximate_row_space(self.K, left, right, gain, self.solver, draw_keys)
            return approximation.build_preconditioner(gain)

        roots = jax.lax.map(build_output_root, (hessian.diagonals, scales.T))

        def apply_root(V: Array, transposed: bool) -> Array:
            apply = jax.vmap(lambda root, v: root(v[:, None], transposed)[:, 0], (0, 1), 1)
            return apply(roots, scales * V) if transposed else scales * apply(roots, V)

        return apply_root
