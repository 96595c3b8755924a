"""`fit_gaussian_process`, and the objective by which tuning knows it."""

from typing import ClassVar

from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from ..._checks import arrays
from ..._kernels.base import KernelLike
from ..._kernels.properties import require_definite
from ..._operators.execution import Backend, ExecutionConfig
from ..._operators.inputs import Inputs
from ..._operators.jets import Coefficients
from ..._solvers.linear import SolverName
from ..._solvers.termination import Info
from ..centers import select_centers
from ..config import SolverConfig, build_solver_config
from ..data import Data, read_value_data
from ..fit import Fit, get_initial_coefficients
from ..objective import FitArguments, Objective, Scales
from .result import GaussianProcess, read_noise_variance, run_inference
from .solve import solve_posterior

_CENTER_MATRIX_COUNT = 14
"""The m × m matrices that a fit with m centers holds. Those in float64 count twice."""

_NOISE_DECADES = 2.0
"""Tuning starts from a noise variance half of this many decades below the mean square of y."""


class MarginalLikelihood(Objective):
    """The objective of a Gaussian process, whose regulariser is the noise variance."""

    regulariser_name: ClassVar[str] = "noise_variance"
    has_marginal_likelihood: ClassVar[bool] = True

    @property
    def is_linear(self) -> bool:
        return True

    def check_inputs(self, inputs: Inputs, data: Data, *, has_centers: bool) -> None:
        require_definite(self.function_name, inputs.kernel, inputs.X, inputs.checks)

    def solve(
        self, execution: ExecutionConfig, arguments: FitArguments, config: SolverConfig
    ) -> tuple[Coefficients, Info]:
        (coef, *_), info = solve_posterior(self.function_name, execution, arguments, config, None)
        return (coef,), info

    def get_default_range(self, scales: Scales) -> tuple[Array, float]:
        return scales.y**2, _NOISE_DECADES


def fit_gaussian_process(
    kernel: KernelLike,
    X: ArrayLike,
    y: ArrayLike,
    noise_variance: ArrayLike,
    *,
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
) -> GaussianProcess:
    """Condition a Gaussian process with mean zero and covariance k on yᵢ = f(xᵢ) + εᵢ.

    The posterior mean solves (K + diag(noise_variance))α = y. The options that are not listed here
    are those of `fit_ridge`.

    Args:
        kernel: A symmetric, positive semi-definite kernel, or a plain function `k(x, z)`.
        X: The points, of shape (n, *point).
        y: The targets, of shape (n, *outputs). Outputs are independent, and share the kernel and
            the noise variance.
        noise_variance: The variance of εᵢ, greater than zero: one number, or one for each row.
        weights: How many times each row was observed. Zero deletes a row.
        centers: For large n, the inducing points of a variational approximation, or a number of
            random rows to use.
        solver: "direct" factorises and "cg" is matrix-free. "auto" factorises up to 12,000 rows on
            a CPU and 32,768 on an accelerator, as far as `memory` allows.

    Examples:
        >>> gp = kj.fit_gaussian_process(kj.Gaussian(), [0.0], [2.0], noise_variance=1.0)
        >>> round(float(gp(0.0)), 3), round(float(gp.predict_variance(0.0)), 3)
        (1.0, 0.5)
    """
    objective, raw = MarginalLikelihood("fit_gaussian_process"), arrays.as_numeric_array("y", y)
    inputs = Inputs(kernel, X, raw, weights=weights, init=init)
    data = read_value_data(inputs, raw, weights)
    noise = read_noise_variance(inputs, noise_variance, data.weights)
    objective.check_inputs(inputs, data, has_centers=centers is not None)
    execution = ExecutionConfig.from_options(memory, mesh, backend, data)
    centers = select_centers(centers, inputs, data.weights, key, execution, _CENTER_MATRIX_COUNT)
    start = get_initial_coefficients(init if centers is None else None, inputs, data.y.shape)
    config = build_solver_config(inputs, tol, max_steps, throw, solver, key)
    arguments = FitArguments(inputs.kernel, data, {"noise_variance": noise}, centers, start)
    return run_inference(objective.function_name, inputs, arguments, config, execution)
