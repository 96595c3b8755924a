"""Ridge and ℓ² within the span of m centers, in memory that grows as n·d + m²."""

import dataclasses
from collections.abc import Callable
from typing import Self

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float

from .._checks import arrays
from .._kernels.base import Kernel
from .._linalg import compute_max_abs, dot, get_epsilon, safe_divide, safe_sqrt, tree_where
from .._module import Module
from .._operators.execution import ExecutionConfig
from .._operators.functionals import Values
from .._operators.gram import Gram
from .._operators.inputs import Inputs
from .._operators.jets import Coefficients
from .._operators.nystrom_features import NystromFeatureOperator
from .._solvers.implicit import TangentSolveConfig
from .._solvers.least_squares import NormalEquations
from .._solvers.linear import PreparedSystem
from .._solvers.precision import call_in_float64
from .._solvers.protocols import Scaling
from .._solvers.refinement import (
    MAX_PREDICTION_ERROR,
    PREDICTION_ROUNDING,
    ROUNDING_AMPLIFICATION,
    compute_max_error,
    compute_rms,
    compute_spread,
    solve_and_verify,
)
from .._solvers.sketching import (
    RowSample,
    compute_graded_basis,
    compute_whitening_basis,
    sample_rows,
    sketch_rows,
)
from .._solvers.termination import Info, StoppingCriteria, StopReason, is_usable
from .config import SolverConfig, draw_exponential_keys
from .data import Data, DataTerm
from .fit import get_row_weights
from .linear import LeastSquaresFit, estimate_entry_scales, solve_linear_fit

CENTER_MATRIX_COUNT = 6
"""The m × m matrices that a linear fit with m centers holds."""


_BIAS_AMPLIFICATION = 8
"""The safety factor on the bias of the shift. One Newton step underestimates it."""

_MAX_DAMPING_PENALTY = 1e-8
"""Damping also penalises the squared RKHS norm of its change, by the lesser of λ and this multiple
of the size of the kernel. That limits the change away from the training rows."""

_MAX_BASIS_NOISE = 1e-4
"""A derivative is taken in float64 if the squared rounding error of a kernel entry exceeds this
fraction of λ times the harmonic mean of the eigenvalues of K(Z, Z)."""

_COTANGENT_ROUNDING = 0.5 * get_epsilon(np.dtype(np.float32))
"""The typical relative rounding error of a cotangent of the coefficients."""

_MAX_MEASURED_ERROR, _MEASURED_ERROR_MARGINS = 1e-2, (0.02, 0.3)
"""The bound on the RMS error of predictions, over the spread of y, where it is measured on every
row against a float64 fit, and the range of the relative margin below it."""


class _Count(Module):
    value: int = eqx.field(static=True)


def _sample_centers(
    execution: ExecutionConfig, X: Array, weights: Array | None, key: Array | None, count: _Count
) -> Array:
    weights = stop_gradient(get_row_weights(weights, X))
    # Reverse the keys, so that the centers differ from the rows that `sample_rows` samples.
    priorities = (weights / weights.max()).astype(np.float32)
    indices = jax.lax.top_k(priorities / draw_exponential_keys(key, len(X))[::-1], count.value)[1]
    return X[jnp.where(weights[indices] > 0, indices, indices[0])]


def select_centers(
    centers: ArrayLike | None,
    inputs: Inputs,
    weights: Array | None,
    key: Array | None,
    execution: ExecutionConfig,
    matrix_count: int = CENTER_MATRIX_COUNT,
) -> Float[Array, "m *point"] | None:
    """The points that `centers=` specifies. The fit will hold `matrix_count` m × m matrices."""
    if centers is None:
        return None
    points = arrays.as_numeric_array("centers", centers)
    m = len(points) if points.ndim else min(arrays.check_integer("centers", centers), len(inputs))
    byte_count = matrix_count * m**2 * inputs.dtype.itemsize
    remedy = "Use fewer, or none for a matrix-free fit."
    execution.require_memory(f"A fit with {m} centers", byte_count, remedy)
    if points.ndim:
        return inputs.read_points("centers", centers, points)
    return execution.run(_sample_centers, inputs.X, weights, key, _Count(m))


def whiten_centers(
    kernel: Kernel,
    Z: Float[Array, "m *point"],
    execution: ExecutionConfig,
    lam: Float[Array, ""],
    coef_dtype: DTypeLike | None = None,
) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    """`compute_whitening_basis` for K(Z, Z)."""
    materialise = lambda operands: Gram(operands[0], operands[1], None, execution).materialise()
    return compute_whitening_basis(materialise, (kernel, Z), coef_dtype or Z.dtype, lam)


class Centers(Module):
    """The centers, and whether the penalty is ‖f‖²_H or m‖α‖²."""

    points: Float[Array, "m *point"]
    penalises_rkhs_norm: bool = eqx.field(static=True)


class CenterFit(LeastSquaresFit):
    """Minimise Σᵢ wᵢ (Gα − y)ᵢ² + λm‖α‖², where G = A·basis⁻¹.

    The basis has no derivative. For α = basis·x, the penalty is ‖x‖² / gain².

    Attributes:
        sample: The rows of the sketch. They depend on `gain`, so they are set after construction.
    """

    A: NystromFeatureOperator
    sample: RowSample | None

    @property
    def gain(self) -> Float[Array, ""]:
        return jax.lax.rsqrt(self.lam * len(self.A.Z))

    @property
    def scaling(self) -> Scaling:
        return Scaling(jnp.full(len(self.A.Z), self.gain))

    @property
    def operator(self) -> NystromFeatureOperator:
        return self.A

    def prepare_system(self, config: SolverConfig, is_path: bool) -> NormalEquations:
        return self._sketch_system(is_path)

    def _sketch_system(self, is_path: bool) -> NormalEquations:
        assert self.sample is not None
        sketch = sketch_rows(self.A, self.sample)
        approximation = sketch.diagonalise() if is_path else sketch
        return NormalEquations(self.scaling, self.A, self.weights, approximation, self.gain)

    def predict(self, coef: Array) -> Array:
        return Gram(self.A.kernel, self.A.rows, self.A.Z, self.execution).matmul(coef)

    def compute_fitted_values(self, coef: Array) -> Array:
        # Unlike `predict`, this holds the kernel's features for only one block of rows.
        identity = jnp.eye(coef.shape[1], dtype=coef.dtype)
        return dataclasses.replace(self.A, basis=coef).matmul(identity)

    def compute_entry_scales(self) -> Array:
        points = self.A.rows.parts[0].points
        return estimate_entry_scales(self.A.kernel, points, self.A.Z, self.execution)

    def _to_basis(self, V: Float[Array, "m t"]) -> Float[Array, "m t"]:
        return dot(V.T, self.A.basis).T

    def compute_loss_gradient(self, residuals: Array) -> Array:
        return self.A.matmul_transposed(self.weights[:, None] * residuals)

    def compute_penalty_gradient(self, coef: Array) -> Array:
        return self._to_basis(coef)


class _RidgeCenterFit(CenterFit):
    """The penalty is λ·αᵀ(K(Z, Z) + diag(shift))α, which is λ‖f‖²_H up to the shift.

    Iterative refinement cannot remove the bias of the shift, nor measure it along eigenvectors far
    below the shift. So an inaccurate float32 fit is repeated in float64, with a new basis.

    Attributes:
        shift: The diagonal that was added to K(Z, Z) to factorise it.
        min_lam: The least λ, if there are several that share the sketch.
        total_weight: The result of `_compute_total_weight`.
    """

    shift: Float[Array, " m"]
    min_lam: Float[Array, ""] | None
    total_weight: Float[Array, ""]

    @property
    def gain(self) -> Float[Array, ""]:
        return jax.lax.rsqrt(self.lam)

    def compute_penalty_gradient(self, coef: Array) -> Array:
        gradient = Gram(self.A.kernel, self.A.Z, None, self.execution).matmul(coef)
        return self._to_basis(gradient + self.shift[:, None] * coef)

    def estimate_bias(self, coef: Array, system: PreparedSystem) -> Array:
        """A multiple of the change of the fitted values in a Newton step that removes `shift`."""
        assert isinstance(system, NormalEquations)
        half = system.root(self._to_basis(self.shift[:, None] * coef) / self.gain, True)
        squares = jnp.square(half) - jnp.square(system.root(half))
        return _BIAS_AMPLIFICATION * safe_sqrt(squares.sum(0) / self.weights.sum())

    def _rebuild_in_float64(
        self, rounding: float
    ) -> tuple[Self, NormalEquations, Callable[[Array], Array]]:
        """For a promoted problem: itself in a float64 basis, its system, and a damping map.

        The exact α* can be too large for float32 predictions. The map takes it to the α that
        minimises the squared change of the fitted values plus their expected rounding error, which
        is `rounding` times the norm of their terms.
        """
        A, is_path = self.A, self.min_lam is not None
        lam = self.lam if self.min_lam is None else self.min_lam
        shift, basis = whiten_centers(A.kernel, A.Z, self.execution, lam / self.total_weight)
        problem = eqx.tree_at(lambda p: (p.shift, p.A.basis), self, (shift, basis))
        constant = stop_gradient(problem)
        shared = eqx.tree_at(lambda p: p.lam, constant, stop_gradient(lam))
        system = shared._sketch_system(is_path)
        scales, root_weight = shared.compute_entry_scales(), jnp.sqrt(shared.total_weight)
        scales = jnp.where(scales > 0, scales, compute_max_abs(scales))
        # With H = AᵀwA + μK(Z, Z) and N = diag(noise), MᵀM is about N H⁻¹ N.
        noise = rounding * root_weight * scales[:, None]
        max_mu = _MAX_DAMPING_PENALTY * root_weight**2 * scales.max()
        gain = jnp.maximum(shared.gain, jax.lax.rsqrt(max_mu))
        M = system.approximation.build_preconditioner(gain)(gain * (noise * basis).T, True)
        factor = jnp.linalg.cholesky(M.T @ M + jnp.eye(len(M), dtype=M.dtype))
        damp = lambda alpha: jsl.cho_solve((factor, True), noise * alpha) / noise
        return problem, system.rescale(constant.scaling) if is_path else system, damp

    def _solve_in_float64(self, criteria: StoppingCriteria) -> tuple[Array, Info, Array]:
        """The damped coefficients, the outcome, and the residuals of the undamped fit."""
        problem, system, damp = self._rebuild_in_float64(PREDICTION_ROUNDING)
        coef, info, residuals = problem._solve_for_residuals(system, criteria)
        return damp(coef), info, residuals

    def _solve_for_residuals(
        self, system: NormalEquations, criteria: StoppingCriteria
    ) -> tuple[Array, Info, Array]:
        coef, info = system.solve_regression(self.targets, None, criteria, None)
        return coef, info, self.compute_fitted_values(coef) - self.targets

    def solve(
        self, system: PreparedSystem, config: SolverConfig, start: Array | None
    ) -> tuple[Array, Info, Array]:
        assert isinstance(system, NormalEquations)
        criteria = config.criteria
        if self.targets.dtype.itemsize > 4:
            return super().solve(system, config, start)
        spread = compute_spread(self.targets, self.weights, self.offset_mask)[1]
        unit_error = (
            ROUNDING_AMPLIFICATION * get_epsilon(spread) * self.compute_entry_scales().mean()
        )
        has_default_tol = jnp.greater(criteria.stagnation_tol, criteria.tol)
        max_norms = jnp.where(has_default_tol, MAX_PREDICTION_ERROR * spread / unit_error, np.inf)
        system = system.limit_coef_norms(max_norms)
        coef, info, ratio = solve_and_verify(self, system, criteria, start, can_refine=False)
        has_stagnated = ~info.converged & (info.stop_reason == int(StopReason.STAGNATION))
        info = info.override(has_stagnated & has_default_tol, StopReason.INACCURATE)
        if not config.can_use_float64:
            return coef, info, ratio
        is_needed = info.stop_reason == int(StopReason.INACCURATE)

        def repeat_and_verify() -> tuple[Array, Info]:
            remaining = criteria._replace(
                max_steps=criteria.max_steps - info.steps, spread_ratio=ratio
            )
            new_coef, new_info, residuals = call_in_float64(
                lambda x: x[0]._solve_in_float64(x[1]),
                (self, remaining, coef, info),
                tpu_fn=lambda x: (x[2], x[3], jnp.zeros_like(x[0].targets)),
            )
            error = compute_rms(self.predict(new_coef) - self.targets - residuals, self.weights)
            # The error at new points can exceed the measured one, the more so as m approaches n.
            margin = 2 * len(coef) / (self.weights > 0).sum(dtype=coef.dtype)
            fraction = 1 - jnp.clip(margin, *_MEASURED_ERROR_MARGINS)
            max_error = compute_max_error(criteria, fraction * _MAX_MEASURED_ERROR)
            is_accurate = (error <= max_error * spread).all()
            new_info = new_info.override(new_info.converged & ~is_accurate, StopReason.INACCURATE)
            new_info = new_info._replace(steps=info.steps + new_info.steps)
            return tree_where(is_needed, (new_coef, new_info), (coef, info))

        result = jax.lax.cond(eqxi.unvmap_any(is_needed), repeat_and_verify, lambda: (coef, info))
        return result[0], result[1], ratio

    def needs_float64_derivative(self, coef: Array, system: NormalEquations) -> Bool[Array, ""]:
        # The basis amplifies the rounding errors of both the tangent and the cotangent.
        scales = get_epsilon(coef) * self.compute_entry_scales()[:, None]
        noise = self.total_weight * jnp.square(self.gain * scales * self.A.basis).sum() / len(coef)
        return (noise > _MAX_BASIS_NOISE) | super().needs_float64_derivative(coef, system)

    def attach_step_in_float64(
        self, coef: Array, system: NormalEquations, config: TangentSolveConfig
    ) -> Array:
        problem, system, damp = self._rebuild_in_float64(_COTANGENT_ROUNDING)
        _, info, residuals = stop_gradient(problem)._solve_for_residuals(system, config.criteria)
        config = dataclasses.replace(
            config, is_valid=config.is_valid & is_usable(info, config.criteria)
        )
        return coef + damp(problem.attach_step(coef, system, config, residuals) - coef)


def _compute_total_weight(
    kernel: Kernel, term: DataTerm, K: Float[Array, "m m"], execution: ExecutionConfig
) -> Float[Array, ""]:
    """Σᵢ wᵢ‖Lᵢ‖² over the mean of k(z, z), which does not depend on the units of an operator."""
    if all(isinstance(part, Values) for part in term.rows.parts):
        return term.weights.sum()
    kernel, term = stop_gradient((kernel, term))
    diagonal = Gram(kernel, term.rows, None, execution, symmetric=True).get_diagonal()
    total = safe_divide((term.weights * diagonal).sum(), jnp.diagonal(K).mean())
    return jnp.where(total > 0, total, term.weights.sum())


def solve_with_centers(
    execution: ExecutionConfig,
    kernel: Kernel,
    data: Data,
    lam: Float[Array, "..."],
    centers: Centers,
    config: SolverConfig,
) -> tuple[Coefficients, Info]:
    Z, term = centers.points, data.build_term()
    K = stop_gradient(Gram(kernel, Z, None, execution)).materialise()
    fields = term.targets, term.weights, term.offset_mask, lam, execution
    create_operator = lambda B: NystromFeatureOperator(kernel, term.rows, Z, B, execution, K.mean())
    if centers.penalises_rkhs_norm:
        total_weight = stop_gradient(_compute_total_weight(kernel, term, K, execution))
        shift, basis = whiten_centers(kernel, Z, execution, lam.min() / total_weight)
        min_lam = lam.min() if lam.ndim else None
        problem: CenterFit = _RidgeCenterFit(
            *fields, create_operator(basis), None, shift, min_lam, total_weight
        )
    else:
        problem = CenterFit(*fields, create_operator(compute_graded_basis(K)), None)
    constant = stop_gradient(dataclasses.replace(problem, lam=lam.min()))
    keys = config.draw_keys(len(term.weights))
    sample = sample_rows(constant.A, constant.weights, constant.gain, keys)
    problem = dataclasses.replace(problem, sample=sample)
    coef, info = solve_linear_fit(problem, None, config, is_singular=False)
    return (coef.reshape(*coef.shape[:-1], *data.output_shape),), info
