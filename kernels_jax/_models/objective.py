"""What distinguishes one fit from another, and the sequence of steps that all of them share."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays, frames
from .._kernels.base import Kernel
from .._operators.execution import Backend, ExecutionConfig
from .._operators.inputs import Grid, Inputs
from .._operators.jets import Coefficients
from .._solvers.linear import SolverName
from .._solvers.termination import Info
from .centers import CENTER_MATRIX_COUNT, select_centers
from .config import SolverConfig, build_solver_config, check_convergence
from .data import Data
from .fit import Fit, assemble_fit, get_initial_coefficients
from .linear import run_linear_fit
from .loss_data import LossLike, get_failure_hint

RIDGE_DECADES = {4: 6, 8: 8}
"""The decades of λ below the kernel's magnitude that ridge can resolve, by the bytes in a float."""

_LOSS_ROW_DIVISOR = 5
"""A general loss takes several times the products of squared error, and each λ takes its own. So an
automatic fit is exact up to fewer rows, by this factor."""

_LOSS_ROWS_PER_CENTER, _MIN_LOSS_CENTERS = 16, 1000
"""Above that, its centers grow with the rows, up to the count for squared error."""


class FitOptions(NamedTuple):
    """The options that every fit takes, as `fit_ridge` documents them."""

    centers: ArrayLike | None
    tol: ArrayLike | None
    max_steps: int | None
    throw: bool
    solver: SolverName
    init: Fit | None
    memory: int | None
    mesh: Mesh | None
    backend: Backend
    key: Array | None


class Scales(NamedTuple):
    """Typical magnitudes: of the kernel's values, of y, and of the widest column of X.

    A general loss resembles `curvature` times the squared error for targets of magnitude `y`.
    """

    kernel: Float[Array, ""]
    y: Float[Array, ""]
    X: Float[Array, ""]
    curvature: Float[Array, ""] | float = 1.0


class FitArguments(NamedTuple):
    """The checked arrays of a fit.

    Attributes:
        regularisers: Each has shape () for one value, (k,) for a path of k, or (1, t) for one
            value for each of t outputs.
        init: The coefficients to start from, or (None, None).
    """

    kernel: Kernel
    data: Data
    regularisers: dict[str, Array]
    centers: Float[Array, "m *point"] | None
    init: Coefficients

    @property
    def entry_count(self) -> int:
        """The kernel entries in one product."""
        return self.data.size * len(self.data.points if self.centers is None else self.centers)

    def solve_linear(
        self,
        caller: str,
        execution: ExecutionConfig,
        config: SolverConfig,
        core: Callable[..., tuple[Coefficients, Info]],
    ) -> tuple[Coefficients, Info]:
        """`run_linear_fit` for `core(execution, self, config)`."""
        is_path = any(value.ndim == 1 for value in self.regularisers.values())
        can_resume = self.centers is None and not is_path and self.data.has_warm_start
        resume_from = lambda result: (self._replace(init=(*result, None)[:2]),)
        options = {
            "entry_count": self.entry_count,
            "resume_from": resume_from if can_resume else None,
        }
        return run_linear_fit(caller, execution, config, core, self, **options)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """The form of a fit's objective. Tuning uses these members, and never asks which fit it has.

    Attributes:
        function_name: The public function, for error messages.
        loss: The argument `loss`, or None for the squared error.
    """

    function_name: str
    loss: LossLike | None = dataclasses.field(default=None, kw_only=True)

    regulariser_name: ClassVar[str] = "lam"
    """The regulariser that a path varies."""

    lam_exponent: ClassVar[int] = 1
    """λ has the units of this power of an eigenvalue of K / n."""

    has_marginal_likelihood: ClassVar[bool] = False
    """Whether the fit has `compute_log_marginal_likelihood`, which then replaces validation."""

    @classmethod
    def from_options(cls, function_name: str, options: Mapping[str, Any]) -> Self:
        """The objective that these keyword arguments of the public function select."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(function_name, **{name: options[name] for name in names if name in options})

    @property
    @abc.abstractmethod
    def is_linear(self) -> bool:
        """Whether the solution solves a linear system, so that a path shares its products."""

    @property
    def has_quadratic_penalty(self) -> bool:
        """Whether the penalty is λ times a squared norm, which allows `centers` for any loss."""
        return self.is_linear

    @abc.abstractmethod
    def check_inputs(self, inputs: Inputs, data: Data, *, has_centers: bool) -> None:
        """Require what this objective needs of the kernel and the data."""

    @abc.abstractmethod
    def solve(
        self, execution: ExecutionConfig, arguments: FitArguments, config: SolverConfig
    ) -> tuple[Coefficients, Info]: ...

    @abc.abstractmethod
    def get_default_range(self, scales: Scales) -> tuple[Float[Array, ""], float]:
        """A regulariser at which the fit is nearly zero, and the useful decades below it."""

    def get_secondary_defaults(self, get_scales: Callable[[], Scales]) -> dict[str, Array]:
        """Defaults for the regularisers that a path does not vary."""
        return {}

    def get_loo_residual_function(self) -> Callable[..., Array] | None:
        """`fn(K, Y, weights, lam)` for exact leave-one-out residuals; None if there is none."""
        return None

    def count_center_matrices(self, dimension: int) -> int:
        """The m × m matrices that a fit with m centers holds."""
        return CENTER_MATRIX_COUNT

    def select_center_count(
        self, X: Float[Array, "n ..."], execution: ExecutionConfig
    ) -> int | None:
        """The centers that an automatic fit uses; None for an exact fit."""
        max_rows, count = execution.profile.max_exact_rows, execution.profile.center_count
        if self.loss is not None:
            max_rows //= _LOSS_ROW_DIVISOR
            count = min(count, max(_MIN_LOSS_CENTERS, len(X) // _LOSS_ROWS_PER_CENTER))
        return count if self.has_quadratic_penalty and len(X) > max_rows else None


def _check_regulariser(
    inputs: Inputs, name: str, value: ArrayLike | Grid, output_shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """The value as the user gave it, and in the shape of `FitArguments`."""
    if isinstance(value, Grid):
        return (inputs.read_positive(name, value),) * 2
    array = arrays.as_numeric_array(name, value)
    if array.shape not in ((), output_shape):
        alternative = f", or one for each output with shape {output_shape}" * bool(output_shape)
        raise ValueError(
            f"{name} must be a single number{alternative}, but has shape {array.shape}. For "
            "several values of it, use path."
        )
    checked = inputs.read_positive(name, Grid(array))
    return checked, checked.reshape(1, -1) if checked.ndim else checked


def run_fit(
    objective: Objective,
    inputs: Inputs,
    data: Data,
    regularisers: dict[str, ArrayLike],
    options: FitOptions,
) -> Fit:
    """Check the options, solve, check convergence, and wrap the coefficients."""
    given, normalised = {}, {}
    for name, value in regularisers.items():
        frames.check_unlabelled(name, value)
        given[name], normalised[name] = _check_regulariser(
            inputs, name, value, data.regulariser_shape
        )
    objective.check_inputs(inputs, data, has_centers=options.centers is not None)
    execution = ExecutionConfig.from_options(options.memory, options.mesh, options.backend, data)
    matrix_count = objective.count_center_matrices(math.prod(inputs.X.shape[1:]))
    centers = select_centers(
        options.centers, inputs, data.get_sampling_weights(), options.key, execution, matrix_count
    )
    coef_shape = (len(inputs if centers is None else centers), *data.output_shape)
    uses_init = centers is None or objective.loss is not None
    init = get_initial_coefficients(options.init if uses_init else None, inputs, coef_shape)
    if objective.loss is not None and init[0] is None:
        # A cold start then shares its compiled program with a warm start.
        init = jnp.zeros(coef_shape, inputs.dtype), None
    solver_options = options.tol, options.max_steps, options.throw, options.solver, options.key
    config = build_solver_config(inputs, *solver_options, uses_gap=not objective.is_linear)
    arguments = FitArguments(inputs.kernel, data, normalised, centers, init)
    coefficients, info = objective.solve(execution, arguments, config)
    names, hint = (objective.function_name, " or ".join(given)), get_failure_hint(objective.loss)
    coefficients, info = check_convergence(
        *names, coefficients, info, inputs, config, execution, hint
    )
    weights: Any = None
    if centers is None:
        centers, weights = data.points, data.weights
        # A refit with weights then has the same pytree structure, as the carry of a scan requires.
        weights = np.ones(len(centers), inputs.dtype) if weights is None else weights
    return assemble_fit(inputs, centers, coefficients, weights, given, info)
