"""Coefficient-regularised regression, for any kernel."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays
from .._kernels.base import Kernel, KernelLike
from .._module import is_traced
from .._operators.execution import Backend, ExecutionConfig
from .._operators.gram import Gram
from .._operators.inputs import Inputs
from .._operators.jets import Coefficients
from .._solvers.least_squares import NormalEquations, approximate_row_space
from .._solvers.linear import SolverName
from .._solvers.protocols import Scaling
from .._solvers.spectral import select_path_solver
from .._solvers.termination import Info
from .centers import Centers, solve_with_centers
from .config import SolverConfig, run_interruptibly
from .data import Data, ValueData
from .fit import Fit, as_columns, get_row_weights
from .leave_one_out import compute_squared_penalty_residuals
from .linear import LeastSquaresFit, estimate_entry_scales, solve_linear_fit
from .loss_data import LossLike, PromotableClosure, normalise_loss, read_data
from .loss_fit import solve_loss_fit
from .loss_penalties import CenterLossFit, CoefficientLossFit
from .objective import RIDGE_DECADES, FitArguments, FitOptions, Objective, Scales, run_fit
from .penalties import PenalisedFit, solve_penalised_fit

_L1_DECADES = 4
"""The decades of λ in a default path for q = 1. Towards q = 2, those of ridge are added."""


class _SquaredPenaltyFit(LeastSquaresFit):
    """α + w Kᵀ w (Kα − y) / (λW²) = 0."""

    kernel: Kernel
    X: Float[Array, "n *point"]

    @property
    def K(self) -> Gram:
        return Gram(self.kernel, self.X, None, self.execution)

    @property
    def gain(self) -> Float[Array, ""]:
        return 1 / (jnp.sqrt(self.lam) * self.weights.sum())

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.gain * jnp.sqrt(self.weights))

    @property
    def operator(self) -> Gram:
        return self.K.cache_if_beneficial()

    def prepare_system(self, config: SolverConfig, is_path: bool) -> NormalEquations:
        K, root_weights = self.operator, jnp.sqrt(self.weights)
        solver = select_path_solver(config.solver, K.size) if is_path else config.solver
        row_space = approximate_row_space(
            K, root_weights, root_weights, self.gain, solver, config.draw_keys
        )
        approximation = row_space.diagonalise() if is_path else row_space
        return NormalEquations(self.scaling, K, self.weights, approximation, self.gain)

    def predict(self, coef: Array) -> Array:
        return self.K.matmul(coef)

    def compute_entry_scales(self) -> Array:
        return estimate_entry_scales(self.kernel, self.X, self.X, self.execution)

    def compute_loss_gradient(self, residuals: Array) -> Array:
        w = self.weights[:, None]
        return w * self.K.matmul_transposed(w * residuals)


def _solve_squared_penalty(
    execution: ExecutionConfig, arguments: FitArguments, config: SolverConfig
) -> tuple[Coefficients, Info]:
    kernel, data, regularisers, centers, init = arguments
    assert isinstance(data, ValueData)
    if centers is not None:
        span = Centers(centers, penalises_rkhs_norm=False)
        return solve_with_centers(execution, kernel, data, regularisers["lam"], span, config)
    weights, lam = get_row_weights(data.weights, data.X), regularisers["lam"]
    problem = _SquaredPenaltyFit(as_columns(data.y), weights, None, lam, execution, kernel, data.X)
    start = data.flatten_coefficients(init)
    coef, info = solve_linear_fit(problem, start, config, data.may_have_zero_weights)
    return (coef.reshape(*coef.shape[:-1], *data.output_shape),), info


def _bind_prox(
    prox: Callable[[Array, Array], Array], y: Float[Array, "n ..."]
) -> PromotableClosure:
    closure = PromotableClosure.from_function(prox, [(len(y),), ()], y.dtype)
    if closure.result_shape != (len(y),):
        raise ValueError(f"prox must return v's shape, {(len(y),)}, not {closure.result_shape}.")
    return closure


@dataclasses.dataclass(frozen=True)
class Coefficient(Objective):
    """The data term plus λ n^(q−1) Σ |αⱼ|^q, or λ times the penalty whose prox is given."""

    q: float = 2
    prox: Callable[[Array, Array], Array] | None = None
    lam_exponent: ClassVar[int] = 2

    def __post_init__(self) -> None:
        if is_traced(self.q) or not 1 <= arrays.check_shape("q", self.q, ()) <= 2:
            raise ValueError(f"q must be a fixed number from 1 to 2, but is {self.q!r}.")
        if self.prox is not None and (self.q != 2 or not callable(self.prox)):
            raise ValueError(
                "prox must be a function prox(v, step). It replaces q, so pass only one."
            )

    @property
    def is_linear(self) -> bool:
        return self.has_quadratic_penalty and self.loss is None

    @property
    def has_quadratic_penalty(self) -> bool:
        return self.q == 2 and self.prox is None

    def check_inputs(self, inputs: Inputs, data: Data, *, has_centers: bool) -> None:
        if has_centers and not self.has_quadratic_penalty:
            raise ValueError(
                "centers needs q = 2. For few centers otherwise, use q = 1 and Fit.prune."
            )

    def solve(
        self, execution: ExecutionConfig, arguments: FitArguments, config: SolverConfig
    ) -> tuple[Coefficients, Info]:
        options = self.function_name, execution, config, arguments.entry_count
        if self.is_linear:
            return arguments.solve_linear(*options[:3], _solve_squared_penalty)
        kernel, data, regularisers, centers, init = arguments
        assert isinstance(data, ValueData)
        prox = None if self.prox is None else _bind_prox(self.prox, data.y)
        if self.loss is not None:
            if centers is None:
                loss_fit = CoefficientLossFit.from_arguments(arguments, prox=prox, q=float(self.q))
            else:
                loss_fit = CenterLossFit.from_arguments(arguments, penalises_rkhs_norm=False)
            return solve_loss_fit(self.function_name, execution, loss_fit, arguments, config)
        problem = kernel, data.X, as_columns(data.y), data.weights, None
        fit = PenalisedFit(*problem, regularisers["lam"], prox, float(self.q))
        start = data.flatten_coefficients(init)
        coef, info = run_interruptibly(
            *options, lambda: solve_penalised_fit(execution, fit, start, config)
        )
        return (coef.reshape(data.y.shape),), info

    def get_default_range(self, scales: Scales) -> tuple[Array, float]:
        decades = _L1_DECADES + (self.q - 1) * RIDGE_DECADES[scales.kernel.dtype.itemsize]
        return scales.curvature * scales.kernel**self.q * scales.y ** (2 - self.q), decades

    def get_loo_residual_function(self) -> Callable[..., Array] | None:
        return compute_squared_penalty_residuals if self.is_linear else None


def fit_coefficient(
    kernel: KernelLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    loss: LossLike | None = None,
    q: float = 2,
    prox: Callable[[Array, Array], Array] | None = None,
    weights: ArrayLike | None = None,
    centers: ArrayLike | None = None,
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
    """Fit f = Σⱼ αⱼ k(·, xⱼ) by minimising (1/n)‖Kα − y‖² + λ n^(q−1) Σⱼ |αⱼ|^q.

    The kernel may be indefinite and asymmetric. For q = 2, (KᵀK + λn²I)α = Kᵀy, so λ acts like
    the square of ridge's. The other arguments are those of `fit_ridge`.

    Args:
        kernel: Any kernel, or a plain function `k(x, z)`.
        X: The points, of shape (n, *point).
        y: The targets, of shape (n, *outputs).
        lam: λ, greater than zero: one number, or one for each output.
        loss: What replaces the squared error, as in `fit_ridge`.
        q: From 1 to 2. With q = 1 most coefficients are exactly zero: see `Fit.prune`.
        prox: Replaces the penalty by λ·P(α), for any convex P. `prox(v, step)` must return the
            α that minimises step·P(α) + ½‖α − v‖².
        centers: For q = 2, m points or a count, as in `fit_ridge`. The penalty is then λm‖α‖².
        tol: For q = 2 a relative residual, as in `fit_ridge`. Otherwise a relative duality
            gap, as in `fit_derivative_penalty`.

    Examples:
        >>> X = jnp.linspace(-2, 2, 50)
        >>> f = kj.fit_coefficient(kj.Tanh(offset=0.5), X, jnp.sin(X), lam=1e-8)
        >>> round(float(f(1.0)), 1)
        0.8
    """
    objective = Coefficient("fit_coefficient", q, prox, loss=normalise_loss(loss))
    raw = arrays.as_numeric_array("y", y)
    inputs = Inputs(kernel, X, raw, weights=weights, init=init)
    options = FitOptions(centers, tol, max_steps, throw, solver, init, memory, mesh, backend, key)
    data = read_data(inputs, raw, weights, objective.loss)
    return run_fit(objective, inputs, data, {"lam": lam}, options)
