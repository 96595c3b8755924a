"""Kernel ridge regression, with or without observed gradients."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays, frames
from .._kernels.base import Kernel, KernelLike
from .._kernels.properties import require_definite, require_differentiable
from .._linalg import safe_sqrt
from .._operators.execution import Backend, ExecutionConfig
from .._operators.functionals import Rows
from .._operators.gram import Gram
from .._operators.inputs import Inputs
from .._operators.jets import Coefficients
from .._solvers.linear import PreparedSystem, SolverName, prepare_system
from .._solvers.protocols import Scaling
from .._solvers.spectral import diagonalise_system, select_path_solver
from .._solvers.termination import Info, is_usable
from .centers import Centers, solve_with_centers
from .config import SolverConfig, build_solver_config, check_convergence
from .data import Data, GradientData, read_value_data
from .fit import Fit, as_columns, get_row_weights
from .leave_one_out import compute_ridge_residuals
from .linear import LinearFit, run_linear_fit, solve_linear_fit
from .loss_data import LossLike, normalise_loss, read_data
from .loss_fit import solve_loss_fit
from .loss_penalties import CenterLossFit, RidgeLossFit
from .objective import RIDGE_DECADES, FitArguments, FitOptions, Objective, Scales, run_fit


class RidgeFit(LinearFit):
    """Minimise Σᵢ wᵢ (Lᵢf − yᵢ)² + λ‖f‖²_H, that is, c + (w/λ)(G c − y) = 0.

    Attributes:
        rows: The functionals Lᵢ, or the points at which values are observed.
        offset_mask: Which rows are values, and so share the mean of y; None for all.
    """

    kernel: Kernel
    rows: Rows | Array

    @property
    def G(self) -> Gram:
        return Gram(self.kernel, self.rows, None, self.execution, symmetric=True)

    @property
    def scaling(self) -> Scaling:
        return Scaling(jnp.sqrt(self.weights / self.lam))

    def prepare_system(self, config: SolverConfig, is_path: bool) -> PreparedSystem:
        solver = select_path_solver(config.solver, len(self.weights)) if is_path else config.solver
        system = prepare_system(solver, self.G, self.scaling, config.draw_keys)
        return diagonalise_system(system) if is_path else system

    def predict(self, coef: Array) -> Array:
        return self.G.matmul(coef)

    def compute_entry_scales(self) -> Array:
        diagonal = self.G.get_diagonal()
        return safe_sqrt(diagonal * jnp.average(diagonal, 0, self.weights))

    def compute_stationarity(self, coef: Array, residuals: Array) -> Array:
        return coef + (self.weights / self.lam)[:, None] * residuals


def _solve_ridge(
    execution: ExecutionConfig, arguments: FitArguments, config: SolverConfig
) -> tuple[Coefficients, Info]:
    kernel, data, regularisers, centers, init = arguments
    if centers is not None:
        span = Centers(centers, penalises_rkhs_norm=True)
        return solve_with_centers(execution, kernel, data, regularisers["lam"], span, config)
    term = data.build_term()
    problem = RidgeFit(
        term.targets,
        term.weights,
        term.offset_mask,
        regularisers["lam"],
        execution,
        kernel,
        term.rows,
    )
    start = data.flatten_coefficients(init)
    solution, info = solve_linear_fit(problem, start, config, data.may_have_zero_weights)
    return data.expand_solution(term.rows, solution), info


class Ridge(Objective):
    """The data term plus λ‖f‖²_H."""

    @property
    def is_linear(self) -> bool:
        return self.loss is None

    @property
    def has_quadratic_penalty(self) -> bool:
        return True

    def check_inputs(self, inputs: Inputs, data: Data, *, has_centers: bool) -> None:
        arguments = self.function_name, inputs.kernel, inputs.X, inputs.checks
        require_definite(*arguments)
        require_differentiable(*arguments, data.order)

    def solve(
        self, execution: ExecutionConfig, arguments: FitArguments, config: SolverConfig
    ) -> tuple[Coefficients, Info]:
        if self.loss is None:
            return arguments.solve_linear(self.function_name, execution, config, _solve_ridge)
        if arguments.centers is None:
            fit = RidgeLossFit.from_arguments(arguments)
        else:
            fit = CenterLossFit.from_arguments(arguments, penalises_rkhs_norm=True)
        return solve_loss_fit(self.function_name, execution, fit, arguments, config)

    def get_default_range(self, scales: Scales) -> tuple[Array, float]:
        return scales.curvature * scales.kernel, RIDGE_DECADES[scales.kernel.dtype.itemsize]

    def get_loo_residual_function(self) -> Callable[..., Array] | None:
        return compute_ridge_residuals if self.is_linear else None


def _read_gradient_data(
    inputs: Inputs,
    y: Float[Array, "n *outputs"] | None,
    gradients: arrays.NumericArray,
    gradient_weights: ArrayLike,
    weights: Float[Array, " n"] | None,
) -> GradientData:
    n, *point = inputs.X.shape
    # For a vector X, the gradient at a point may be a number.
    has_point_axes = inputs.point_ndim or gradients.ndim > (1 if y is None else y.ndim)
    given = point if has_point_axes else []
    outputs = gradients.shape[1 : gradients.ndim - len(given)] if y is None else y.shape[1:]
    gradients = arrays.check_shape("gradients", gradients, (n, *outputs, *given))
    aligned = frames.align_frame("gradient_weights", gradient_weights, inputs.column_labels)
    gamma = arrays.cast_array(arrays.as_numeric_array("gradient_weights", aligned), inputs.dtype)
    if gamma.shape not in ((), (n,), (n, *point)):
        raise ValueError(
            f"gradient_weights has shape {gamma.shape}. Pass one number, one for each row, or an "
            "array shaped like X."
        )
    inputs.checks.require_positive("gradient_weights", gamma, or_zero=True)
    gamma = gamma.reshape(gamma.shape + (1,) * (inputs.X.ndim - gamma.ndim))
    checked = inputs.read_finite("gradients", gradients).reshape(n, *outputs, *point)
    return GradientData(inputs.X, y, checked, gamma, weights=weights)


def fit_ridge(
    kernel: KernelLike,
    X: ArrayLike,
    y: ArrayLike | None,
    lam: ArrayLike,
    *,
    loss: LossLike | None = None,
    weights: ArrayLike | None = None,
    centers: ArrayLike | None = None,
    gradients: ArrayLike | None = None,
    gradient_weights: ArrayLike = 1.0,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    throw: bool = True,
    solver: SolverName = "auto",
    init: Fit | None = None,
    memory: int | None = None,
    mesh: Mesh | None = None,
    backend: Backend = "auto",
    key: Array | None = None,
) -> Fit:
    """Minimise (1/n) Σᵢ (yᵢ − f(xᵢ))² + λ‖f‖²_H, that is, solve (K + nλI)α = y.

    There is no intercept and no scaling. scikit-learn's `alpha` is n·λ.

    Args:
        kernel: A symmetric, positive semi-definite kernel, or a plain function `k(x, z)`.
        X: The points, of shape (n, *point).
        y: The targets, of shape (n, *outputs). It may be None if there are gradients.
        lam: λ, greater than zero: one number, or one for each output.
        loss: What replaces the squared error: one of `kj.losses`, or a smooth, convex function
            `loss(prediction, target)`.
        weights: How many times each row counts. Zero deletes a row, and n becomes their sum.
        centers: For large n, keep f within the span of these points, or of this many random
            rows. Memory then grows as n·d + m² for m centers.
        gradients: Observed gradients gᵢ, shaped like `f.gradient(X)`. They add
            (1/n) Σᵢ γᵢ‖∇f(xᵢ) − gᵢ‖² to the loss.
        gradient_weights: γ: one number, one a row, or one for each entry of X.
        tol: The relative residual to reach. The default is 1e-4 in float32 and 1e-10 in
            float64, and accepts stagnation at rounding level. Zero runs `max_steps` steps.
            With `loss` it is a relative gap, as in `fit_derivative_penalty`.
        max_steps: The most iterations to take.
        throw: Whether a failure raises. Otherwise `info.converged` is false.
        solver: "direct" factorises, "cg" is matrix-free, and "auto" chooses by size.
        init: An earlier fit of the same size, to start from. The squared error with `centers`
            ignores it.
        memory: The budget for matrices, in bytes.
        mesh: A `jax.sharding.Mesh` to spread the work over.
        backend: What computes products with K: "auto", "xla", "pallas" or "interpret".
        key: A random key for the preconditioner. The default is fixed, so runs repeat.

    Examples:
        >>> X = jnp.linspace(0, 3, 50)
        >>> f = kj.fit_ridge(kj.Gaussian(), X, jnp.sin(X), lam=1e-6)
        >>> round(float(f(1.0)), 2), round(float(f.gradient(1.0)), 2)
        (0.84, 0.54)
    """
    aligned = frames.align_frame("gradients", gradients, frames.get_column_labels(X))
    observed = None if gradients is None else arrays.as_numeric_array("gradients", aligned)
    raw = None if y is None and observed is not None else arrays.as_numeric_array("y", y)
    inputs = Inputs(kernel, X, raw, observed, weights=weights, init=init)
    objective = Ridge("fit_ridge", loss=normalise_loss(loss))
    if observed is None:
        data: Data = read_data(inputs, raw, weights, objective.loss)
    elif objective.loss is not None:
        raise ValueError("gradients are fitted with the squared error only. Omit loss.")
    else:
        values = None if raw is None else read_value_data(inputs, raw, None).y
        data = _read_gradient_data(
            inputs, values, observed, gradient_weights, inputs.read_weights(weights)
        )
    options = FitOptions(centers, tol, max_steps, throw, solver, init, memory, mesh, backend, key)
    return run_fit(objective, inputs, data, {"lam": lam}, options)


def _solve_shifted(
    execution: ExecutionConfig,
    kernel: Kernel,
    X: Array,
    B: Array,
    shift: Array,
    config: SolverConfig,
) -> tuple[Array, Info]:
    weights, no_offset = get_row_weights(None, X), jnp.zeros(len(X), bool)
    problem = RidgeFit(as_columns(B), weights, no_offset, shift, execution, kernel, X)
    solution, info = solve_linear_fit(problem, None, config, is_singular=False)
    return solution.reshape(B.shape), info


def solve(
    kernel: KernelLike,
    X: ArrayLike,
    B: ArrayLike,
    shift: ArrayLike,
    *,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    throw: bool = True,
    solver: SolverName = "auto",
    memory: int | None = None,
    mesh: Mesh | None = None,
    backend: Backend = "auto",
    key: Array | None = None,
) -> Array:
    """(K + shift·I)⁻¹ B, for a positive semi-definite kernel and shift > 0.

    The options are those of `fit_ridge`. With `throw=False` a failure gives NaN.

    Examples:
        >>> kj.solve(kj.Linear(), [1.0], [8.0], shift=3.0).round(3).tolist()
        [2.0]
    """
    B = arrays.as_numeric_array("B", B)
    inputs = Inputs(kernel, X, B)
    B, shift = (
        inputs.read_finite("B", arrays.check_row_count("B", B, len(inputs))),
        inputs.read_positive("shift", shift),
    )
    require_definite("solve", inputs.kernel, inputs.X, inputs.checks)
    config, execution = (
        build_solver_config(inputs, tol, max_steps, throw, solver, key),
        ExecutionConfig.from_options(memory, mesh, backend, (inputs.X, B)),
    )
    arguments = _solve_shifted, inputs.kernel, inputs.X, B, shift
    solution, info = run_linear_fit(
        "solve", execution, config, *arguments, entry_count=len(inputs) ** 2
    )
    solution, info = check_convergence("solve", "shift", solution, info, inputs, config, execution)
    return solution if throw else jnp.where(is_usable(info, config.criteria), solution, jnp.nan)
