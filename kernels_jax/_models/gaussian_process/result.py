"""The result of `fit_gaussian_process`."""

import dataclasses
import sys
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from ..._checks import arrays, precision
from ..._checks.runtime import Checks, ConvergenceError
from ..._module import convert_to_jax, is_traced
from ..._operators.execution import Backend, ExecutionConfig
from ..._operators.expansion import preserve_float64
from ..._operators.inputs import Inputs
from ..._operators.tiles import map_rows
from ..._solvers.linear import SolverName
from ..config import (
    SolverConfig,
    build_solver_config,
    check_convergence,
    check_key,
    create_linear_criteria,
    run_interruptibly,
)
from ..data import ValueData, read_value_data
from ..fit import Fit, as_columns, assemble_fit
from ..objective import FitArguments
from .exact import IterativePosterior
from .model import Checked, Model, Posterior, Probes
from .random_features import find_unsupported_kernel
from .samples import SampleFunctions, SampleOptions, draw_samples
from .solve import build_posterior, solve_posterior

_VARIANCE_TOLERANCES = {4: 1e-2, 8: 1e-6}
"""The default relative error of a matrix-free variance, by the bytes in a float."""

_PROBE_ENTRY_COUNT, _PROBE_COUNT_RANGE = 160_000, (16, 128)
"""The default number of probes is this over n, within this range. The standard error of the
likelihood for each row falls as the root of n times that number."""

_BLOCK_ARRAY_COUNT, _MIN_BLOCK_POINTS, _MAX_BLOCK_POINTS = 24, 16, 1024
"""Variances are computed for blocks of points, whose arrays of n rows take this fraction of the
memory budget each."""

_ANCHOR_MATRIX_COUNT, _COVARIANCE_ARRAY_COUNT = 6, 4
"""The square matrices of samples from anchors, and the n × len(Z) arrays of a covariance."""


class GaussianProcess(Fit):
    """The posterior of a Gaussian process. As a `Fit`, it is the posterior mean.

    It keeps the factor or the preconditioner of its fit, which every method reuses. `memory`,
    `mesh` and `backend` are as in `fit_ridge`. If the fit failed with `throw=False`, the methods
    return NaN.

    Attributes:
        X: The training points.
        y: The targets.
        row_weights: The weight of each training row.
        posterior: The factor or preconditioner. A file omits it, and `load` computes it again.
        validity: One, or NaN if the fit failed. Results are multiplied by it, so that `jit`
            cannot remove the fit's checks as unused.
    """

    X: Float[Array, "n *point"] = eqx.field(kw_only=True)
    y: Float[Array, "n *outputs"] = eqx.field(kw_only=True)
    row_weights: Float[Array, " n"] = eqx.field(kw_only=True)
    posterior: Posterior = eqx.field(kw_only=True)
    validity: Float[Array, ""] = eqx.field(kw_only=True)
    solver: SolverName = eqx.field(static=True, kw_only=True)
    throw: bool = eqx.field(static=True, kw_only=True)

    @property
    def noise_variance(self) -> Float[Array, " #n"]:
        """One number, or one for each row."""
        return self.regularisers["noise_variance"]

    def _build_model(self, execution: ExecutionConfig) -> Model:
        fields = self.X, as_columns(self.y), self.row_weights, self.noise_variance, self.centers
        return Model(self.kernel, *fields, self.weights is None, execution)

    def _build_config(self) -> SolverConfig:
        criteria = create_linear_criteria(self.coef.dtype)
        return SolverConfig(criteria, criteria, np.True_, None, self.solver, self.throw, False)

    def _run(
        self,
        caller: str,
        execution: ExecutionConfig,
        core: Callable[..., tuple[PyTree, Array]],
        *args: PyTree,
    ) -> PyTree:
        """`core(execution, gp, config, *args)` for each fit of the stack, checked."""
        config, is_iterative = self._build_config(), isinstance(self.posterior, IterativePosterior)
        run = lambda: self._run_on_stack(core, config, *args, execution=execution)  # type: ignore[arg-type]
        entry_count = self.row_weights.shape[-1] ** 2 if is_iterative else 0
        result, converged = run_interruptibly(caller, execution, config, entry_count, run)
        if not self.throw:
            return result
        checks = Checks()
        checks.require(
            (converged if is_traced(converged) else np.asarray(converged)).all(),
            f"{caller} did not converge. Use a larger noise_variance, float64 (jax_enable_x64), "
            "or fit with solver='direct'.",
            error=ConvergenceError,
        )
        return jax.tree.map(lambda x: checks.enforce(x, execution.mesh), result)

    def _mark_failure(self, value: Array, converged: Array) -> Checked:
        return value * jnp.where(converged, self.validity, np.nan), converged

    def _read_test_points(self, Z: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        Z, leading, _ = self._read_points(Z)
        return arrays.cast_array(Z, self.coef.dtype), leading

    def _read_tolerance(self, tol: ArrayLike | None) -> Array:
        dtype = self.coef.dtype
        tol = _VARIANCE_TOLERANCES[dtype.itemsize] if tol is None else tol
        tol = arrays.cast_array(arrays.check_shape("tol", tol, ()), dtype)
        checks = Checks()
        checks.require_positive("tol", tol)
        return checks.enforce(tol)

    @precision.evaluate_in_own_precision
    def predict_variance(
        self,
        Z: ArrayLike,
        *,
        tol: ArrayLike | None = None,
        memory: int | None = None,
        mesh: Mesh | None = None,
        backend: Backend = "auto",
    ) -> Array:
        """The posterior variance of f at each point of Z, without the noise. Outputs share it.

        `tol` bounds its relative error on the matrix-free route, where it is never too small. The
        default is 1e-2 in float32 and 1e-6 in float64.
        """
        (Z, leading), tol = self._read_test_points(Z), self._read_tolerance(tol)
        execution = ExecutionConfig.from_options(memory, mesh, backend, (Z, self.coef))
        variances = self._run("predict_variance", execution, _compute_variances, Z, tol)
        return variances.reshape(self._stack_shape + leading)

    @precision.evaluate_in_own_precision
    def predict_covariance(
        self,
        Z: ArrayLike,
        *,
        tol: ArrayLike | None = None,
        memory: int | None = None,
        mesh: Mesh | None = None,
        backend: Backend = "auto",
    ) -> Array:
        """The posterior covariance matrix of f(Z), whose diagonal is `predict_variance`."""
        (Z, leading), tol = self._read_test_points(Z), self._read_tolerance(tol)
        execution = ExecutionConfig.from_options(memory, mesh, backend, (Z, self.coef))
        center_count = self.centers.shape[len(self._stack_shape)]
        execution.require_memory(
            f"The covariance of {len(Z)} points",
            _COVARIANCE_ARRAY_COUNT * len(Z) * (len(Z) + center_count) * Z.dtype.itemsize,
            "Use predict_variance or sample_functions, which are matrix-free.",
        )
        covariance = self._run("predict_covariance", execution, _compute_covariance, Z, tol)
        return covariance.reshape(self._stack_shape + 2 * leading)

    @precision.evaluate_in_own_precision
    def compute_log_marginal_likelihood(
        self,
        *,
        probe_count: int | None = None,
        key: Array | None = None,
        memory: int | None = None,
        mesh: Mesh | None = None,
        backend: Backend = "auto",
    ) -> Array:
        """log p(y), summed over the outputs. With `centers`, it is the variational lower bound.

        Args:
            probe_count: The random vectors from which a large fit estimates the log determinant
                and its derivative. The default is 16 from 10,000 rows, and more for fewer.
            key: A random key for them. The default is fixed, so runs repeat.
        """
        if probe_count is None:
            probe_count = int(
                np.clip(_PROBE_ENTRY_COUNT // self.row_weights.shape[-1], *_PROBE_COUNT_RANGE)
            )
        probes = Probes(
            key if key is None else check_key(key), arrays.check_integer("probe_count", probe_count)
        )
        execution = ExecutionConfig.from_options(memory, mesh, backend, self.coef)
        return self._run("compute_log_marginal_likelihood", execution, _compute_likelihood, probes)

    def sample_functions(
        self,
        key: Array,
        count: int,
        *,
        feature_count: int = 4096,
        anchors: ArrayLike | None = None,
        memory: int | None = None,
        mesh: Mesh | None = None,
        backend: Backend = "auto",
    ) -> SampleFunctions:
        """`count` functions from the posterior, by pathwise conditioning of prior samples.

        Args:
            key: A random key.
            count: The number of functions.
            feature_count: The random features of the prior samples. The relative error of the
                samples' covariance falls as the root of it.
            anchors: Points that cover the region of interest, for a kernel without random
                features. The prior is then exact at them and at the centers, and is interpolated
                between them.
        """
        execution = ExecutionConfig.from_options(memory, mesh, backend, self.coef)
        with preserve_float64(self):
            if anchors is not None:
                anchors = self._read_test_points(anchors)[0]
                size = len(anchors) + self.centers.shape[len(self._stack_shape)]
                byte_count = _ANCHOR_MATRIX_COUNT * size**2 * anchors.dtype.itemsize
                remedy = "Use fewer anchors, or fit with centers."
                execution.require_memory(f"Sampling at {size} points", byte_count, remedy)
            elif (part := find_unsupported_kernel(self.kernel)) is not None:
                raise ValueError(
                    "sample_functions has no random features for a kernel of type "
                    f"{type(part).__name__.lstrip('_')}. Pass anchors=, points that cover the "
                    "region where the samples will be evaluated."
                )
            sizes = map(arrays.check_integer, ("count", "feature_count"), (count, feature_count))
            options = SampleOptions(check_key(key), anchors, *sizes)
            prior, coef = self._run("sample_functions", execution, _draw_samples, options)
        return SampleFunctions(prior, self._with_terms(self.centers, (coef,), self.column_labels))

    def _read_new_rows(
        self, X: Array, y: Array, weights: ArrayLike | None
    ) -> tuple[Inputs, ValueData]:
        if weights is None:
            inputs = Inputs(self.kernel, X)
            return inputs, read_value_data(inputs, y, None)
        weights = arrays.cast_array(arrays.as_numeric_array("weights", weights), X.dtype)
        weights = np.ones(len(X), X.dtype) * weights if weights.ndim == 0 else weights
        weights = arrays.check_shape("weights", weights, (len(X),))
        # The new weights may all be zero, so they are checked together with a present row.
        X, y = _concatenate(X, self.X[:1]), _concatenate(y, self.y[:1])
        weights = _concatenate(weights, np.ones(1, X.dtype))
        inputs = Inputs(self.kernel, X, weights=weights)
        data = jax.tree.map(lambda x: x[:-1], read_value_data(inputs, y, weights))
        inputs.replace_points(data.X)
        return inputs, data

    def add_observations(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        noise_variance: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        tol: ArrayLike | None = None,
        max_steps: int | None = None,
        memory: int | None = None,
        mesh: Mesh | None = None,
        backend: Backend = "auto",
    ) -> "GaussianProcess":
        """The fit to the present rows and these, from the present factor and solution.

        X is one point or several. `noise_variance` is that of the new rows, and is required if the
        fit has one for each row. `weights` is one number or one for each new row, and may be all
        zero. The other options are those of `fit_gaussian_process`.
        """
        if self._stack_shape:
            raise ValueError("add_observations takes one fit, not a stack. Use vmap, or fits[i].")
        with preserve_float64(self):
            points, leading = self._read_test_points(X)
            y = arrays.check_shape("y", y, (*leading, *self._output_shape))
            y = arrays.cast_array(y.reshape(len(points), *self._output_shape), points.dtype)
            if len(points) == 0:
                return self
            inputs, new = self._read_new_rows(points, y, weights)
            noise = self.noise_variance
            if noise_variance is not None:
                given = read_noise_variance(inputs, noise_variance, new.weights)
                noise = _concatenate(
                    np.ones(len(self.X), noise.dtype) * noise,
                    np.ones(len(points), noise.dtype) * given,
                )
            elif noise.ndim:
                raise ValueError(
                    "This fit has one noise variance for each row. Pass noise_variance for the "
                    "new rows."
                )
            data = ValueData(
                _concatenate(self.X, new.X),
                _concatenate(self.y, new.y),
                weights=_concatenate(self.row_weights, _get_weights(new)),
            )
            inputs.point_ndim, inputs.column_labels = self.point_ndim, self.column_labels
            config = build_solver_config(inputs, tol, max_steps, self.throw, self.solver, None)
            execution = ExecutionConfig.from_options(memory, mesh, backend, data)
            centers, start = (self.centers, None) if self.weights is None else (None, self.coef)
            arguments = FitArguments(
                self.kernel, data, {"noise_variance": noise}, centers, (start, None)
            )
            return run_inference("add_observations", inputs, arguments, config, execution, self)

    def prune(self) -> Fit:
        """The posterior mean alone, without the centers whose coefficients are zero."""
        return Fit(**_get_fit_fields(self)).prune()

    def __repr__(self) -> str:
        return super().__repr__().replace("Fit(", "GaussianProcess(", 1)


def _get_fit_fields(fit: Fit) -> dict[str, PyTree]:
    return {field.name: getattr(fit, field.name) for field in dataclasses.fields(Fit)}


def _concatenate(old: arrays.NumericArray, new: arrays.NumericArray) -> Array:
    """NumPy compiles nothing for each new size."""
    is_on_host = all(
        not is_traced(x) and getattr(x, "is_fully_addressable", True) for x in (old, new)
    )
    return (np if is_on_host else jnp).concatenate([old, new])


def _get_weights(data: ValueData) -> Array:
    return np.ones(len(data.X), data.X.dtype) if data.weights is None else data.weights  # type: ignore[return-value]


def read_noise_variance(inputs: Inputs, value: ArrayLike, weights: Array | None) -> Array:
    value = arrays.as_numeric_array("noise_variance", value)
    if value.shape not in ((), (len(inputs),)):
        raise ValueError(
            f"noise_variance must be a single number, or one for each row with shape "
            f"{(len(inputs),)}, but has shape {value.shape}."
        )
    value = arrays.cast_array(value, inputs.dtype)
    if value.ndim and weights is not None:
        # A row of zero weight may hold anything.
        xp = jnp if is_traced(value) or is_traced(weights) else np
        value = xp.where((weights == 0) & ~(xp.isfinite(value) & (value > 0)), 1, value)
    inputs.checks.require_positive("noise_variance", value)
    return value


def run_inference(
    caller: str,
    inputs: Inputs,
    arguments: FitArguments,
    config: SolverConfig,
    execution: ExecutionConfig,
    previous: GaussianProcess | None = None,
) -> GaussianProcess:
    """Solve and check. `previous` is a fit to the first rows, whose work is reused."""
    data, centers = arguments.data, arguments.centers
    assert isinstance(data, ValueData)
    reused = None if previous is None else (previous.posterior, previous.y)
    (coef, posterior, validity), info = solve_posterior(
        caller, execution, arguments, config, reused
    )
    if previous is not None:
        validity = validity * previous.validity
    (coef, validity), info = check_convergence(
        caller, "noise_variance", (coef, validity), info, inputs, config, execution
    )
    X, y, weights = convert_to_jax((data.X, data.y, _get_weights(data)))
    centers, center_weights = (X, weights) if centers is None else (centers, None)
    mean = assemble_fit(inputs, centers, (coef,), center_weights, arguments.regularisers, info)
    return GaussianProcess(
        **_get_fit_fields(mean),
        X=X,
        y=y,
        row_weights=weights,
        posterior=posterior,
        validity=validity,
        solver=config.solver,
        throw=config.throw,
    )


def restore_posterior(gp: GaussianProcess) -> Posterior:
    """The factor or preconditioner of a fit that was stored without it."""
    with preserve_float64(gp):
        execution = ExecutionConfig.from_options(data=gp.coef)
        if gp.solver == "direct":
            # The fit may have had a larger budget, and this matrix is no larger than its own.
            execution = dataclasses.replace(execution, memory=sys.maxsize)
        return gp._run_on_stack(_restore_posterior, gp._build_config(), execution=execution)  # type: ignore[return-value, arg-type]


def _restore_posterior(
    execution: ExecutionConfig, gp: GaussianProcess, config: SolverConfig
) -> Posterior:
    return build_posterior(gp._build_model(execution), config)


def _compute_variances(
    execution: ExecutionConfig, gp: GaussianProcess, config: SolverConfig, Z: Array, tol: Array
) -> Checked:
    if len(Z) == 0:
        return jnp.zeros(0, Z.dtype), jnp.array(True)
    model = gp._build_model(execution)

    def compute_block(block: Array) -> Checked:
        variances, converged = gp.posterior.compute_covariance(model, config, block, tol, True)
        return variances, jnp.broadcast_to(converged, variances.shape)

    affordable = execution.memory // (_BLOCK_ARRAY_COUNT * len(gp.centers) * Z.dtype.itemsize)
    block_size = int(np.clip(affordable, _MIN_BLOCK_POINTS, _MAX_BLOCK_POINTS))
    # The devices of a mesh share the products of each block.
    variances, converged = map_rows(compute_block, Z, block_size, execution.localise())
    return gp._mark_failure(jnp.maximum(variances, 0), converged)


def _compute_covariance(
    execution: ExecutionConfig, gp: GaussianProcess, config: SolverConfig, Z: Array, tol: Array
) -> Checked:
    if len(Z) == 0:
        return jnp.zeros((0, 0), Z.dtype), jnp.array(True)
    C, converged = gp.posterior.compute_covariance(
        gp._build_model(execution), config, Z, tol, False
    )
    C = jnp.where(jnp.eye(len(C), dtype=bool), jnp.maximum(C, 0), (C + C.T) / 2)
    return gp._mark_failure(C, converged)


def _compute_likelihood(
    execution: ExecutionConfig, gp: GaussianProcess, config: SolverConfig, probes: Probes
) -> Checked:
    model, coef = gp._build_model(execution), as_columns(gp.coef)
    return gp._mark_failure(*gp.posterior.compute_log_likelihood(model, config, coef, probes))


def _draw_samples(
    execution: ExecutionConfig, gp: GaussianProcess, config: SolverConfig, options: SampleOptions
) -> tuple[PyTree, Array]:
    model = gp._build_model(execution)
    (prior, coef), converged = draw_samples(model, config, gp.posterior, gp.coef, options)
    return (prior, gp._mark_failure(coef, converged)[0]), converged
