"""The fit of the selected columns: a latent Gaussian process, tuned by marginal likelihood."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float

from .._checks.runtime import Checks, ConvergenceError
from .._kernels.algebra import Constant
from .._kernels.base import Kernel
from .._kernels.properties import prepare_kernel
from .._models.fit import Fit
from .._models.ridge import fit_ridge
from .._solvers.termination import Info, StopReason, create_history
from .._tuning.conformal import predict_held_out
from .._tuning.fit_strategy import fit_with_retries, select_center_count
from .._tuning.problem import Problem, build_problem
from .._tuning.splits import Splits
from . import families, laplace
from .covariances import Covariance, Logs, Matrix
from .laplace import Rows
from .table import Family

_MAX_TUNING_ROWS, MAX_DENSE_ROWS = 1000, 2000
"""Hyperparameters are learnt on a sample of rows. Above the second count, `fit_ridge` makes the
fit. Both are lowered if each output needs a factorisation of its own."""

_TUNING_STEPS = 20

_INITIAL_STEP, _MAX_STEP, _STEP_INCREASE, _STEP_DECREASE = 0.2, 0.7, 1.25, 0.5
"""Rprop's step sizes, on the log scale, and their factors after an equal and an opposite sign."""

_MIN_LOG, _MAX_LOG = -9.0, 3.0

_LOGIT_PRIOR_SPREAD = 0.7
"""For classes, positive logs have a half-normal prior with this scale. Selected columns may
separate the training rows by chance, and the probabilities would then be too extreme."""

_INITIAL_DISPERSION = 0.3

_MIN_RELATIVE_NOISE = 1e-6
"""The least noise variance, over the prior variance. Below it float32 predictions would cancel."""

_MAX_PREDICTION_ENTRIES = 2**22
"""The largest block of a kernel matrix that a prediction stores."""


def limit_rows(max_rows: int, family: Family, output_count: int) -> int:
    """The rows for which the factors of all outputs take the memory of one for `max_rows`."""
    return max_rows if family == "gaussian" else int(max_rows / np.sqrt(output_count))


def _estimate_dispersion(
    family: Family, rows: Rows, K: Matrix, coef: Matrix, parameter_count: float
) -> float:
    """Pearson's statistic over its degrees of freedom: a fixed point of the marginal likelihood."""
    mean = families.compute_mean(family, K @ coef)
    statistic = rows.weights @ (np.square(rows.Y - mean) / families.compute_variance(family, mean))
    dispersion = statistic.sum() / max(rows.Y.size - parameter_count, 1)
    curvature = families.compute_variance(family, rows.compute_mean()).max()
    floor = _MIN_RELATIVE_NOISE * K.diagonal().mean() * curvature
    return max(dispersion, floor, 1 if family == "poisson" else 0)


def _learn_hyperparameters(
    covariance: Covariance, family: Family, rows: Rows, intercept_variance: float
) -> tuple[Logs, float]:
    """The logs and the dispersion. Steps of Rprop alternate with those of Newton's method."""
    # Several classes are tuned one against the rest, where their likelihoods are independent.
    family = "binomial" if family == "multinomial" else family
    logs, latent = covariance.get_initial_logs(), laplace.estimate_latent(family, rows)
    dispersion = _INITIAL_DISPERSION if family == "gaussian" else 1.0
    sizes, signs = np.full_like(logs, _INITIAL_STEP), np.zeros_like(logs)
    for _ in range(_TUNING_STEPS):
        K, pull_back = covariance.linearise(logs, rows.X)
        K = K + intercept_variance
        system = laplace.NewtonSystem(family, K, rows.weights / dispersion, latent)
        coef, latent, _ = system.take_step(rows.Y)
        cotangent, parameter_count = laplace.differentiate_evidence(system, coef)
        if family != "binomial":
            dispersion = _estimate_dispersion(family, rows, K, coef, parameter_count)
        gradient = pull_back(cotangent) + covariance.differentiate_prior(logs)
        if family == "binomial":
            gradient -= np.maximum(logs, 0) / _LOGIT_PRIOR_SPREAD**2
        previous, signs = signs, np.sign(gradient)
        sizes *= np.where(previous * signs < 0, _STEP_DECREASE, _STEP_INCREASE)
        sizes = np.minimum(sizes, _MAX_STEP)
        logs = np.clip(logs + sizes * signs, _MIN_LOG, _MAX_LOG)
    return logs, dispersion


def _assemble_fit(
    kernel: Kernel,
    rows: Rows,
    mode: laplace.Mode,
    lam: float,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> Fit:
    X, coef, weights, regulariser, error = (
        np.asarray(array, dtype)
        for array in (rows.X, mode.coef.reshape(-1, *shape), rows.weights, lam, mode.error)
    )
    reason = np.int32(StopReason.TOLERANCE)
    info = Info(np.True_, np.int32(mode.steps), error, create_history(dtype), reason)  # type: ignore[arg-type]
    kernel = prepare_kernel(kernel, X.shape[1:], dtype, Checks())
    values = {"lam": regulariser}
    fit = Fit(kernel, X, coef, None, 1, weights, values, info, is_float64=dtype == np.float64)  # type: ignore[arg-type, dict-item]
    return jax.device_put(fit)


@dataclasses.dataclass(frozen=True)
class KernelRefit:
    """The posterior mode of a latent function with the prior `covariance` plus an intercept.

    Attributes:
        dispersion: The noise variance of the Gaussian family, or the quasi-Poisson dispersion.
        shape: The shape of one value of the function.
        dtype: The precision of `fit`.
    """

    covariance: Covariance
    logs: Logs
    intercept_variance: float
    dispersion: float
    family: Family
    rows: Rows
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def from_rows(
        cls,
        covariance: Covariance,
        family: Family,
        rows: Rows,
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> "KernelRefit":
        variance = 1 + float(np.square(families.compute_link(family, rows.compute_mean())).max())
        sample = rows.sample(limit_rows(_MAX_TUNING_ROWS, family, rows.Y.shape[1]))
        logs, dispersion = _learn_hyperparameters(covariance, family, sample, variance)
        return cls(covariance, logs, variance, dispersion, family, rows, shape, dtype)

    @property
    def is_dense(self) -> bool:
        return len(self.rows.X) <= limit_rows(MAX_DENSE_ROWS, self.family, self.rows.Y.shape[1])

    @property
    def _kernel(self) -> Kernel:
        return self.covariance.build_kernel(self.logs) + Constant(self.intercept_variance)

    @property
    def _lam(self) -> float:
        # The squared error is twice the negative log-likelihood.
        return self.dispersion / self.rows.weights.sum() / (1 if self.family == "gaussian" else 2)

    @functools.cached_property
    def _gram(self) -> Matrix:
        return self.covariance.linearise(self.logs, self.rows.X)[0] + self.intercept_variance

    @functools.cached_property
    def _mode(self) -> laplace.Mode:
        mode = laplace.find_mode(self.family, self._gram, self.rows, self.dispersion)
        if not mode.has_converged:
            raise ConvergenceError(
                f"The {self.family} model did not converge in {mode.steps} Newton steps, the last "
                f"of size {mode.error:.2g}. Pass family='gaussian'."
            )
        return mode

    def _build_problem(self) -> Problem:
        X, Y, weights = (np.asarray(array, self.dtype) for array in self.rows)
        y = (
            np.asarray(Y.argmax(1), self.dtype)
            if self.family == "multinomial"
            else Y.reshape(-1, *self.shape)
        )
        loss = families.create_loss(self.family, Y.shape[1])
        options = {"weights": weights, "lam": self._lam, "loss": loss}
        return select_center_count(build_problem(fit_ridge, self._kernel, X, y, options))

    @functools.cached_property
    def fit(self) -> Fit:
        if not self.is_dense:
            return fit_with_retries(self._build_problem())
        return _assemble_fit(self._kernel, self.rows, self._mode, self._lam, self.shape, self.dtype)

    @functools.cached_property
    def _expansion(self) -> tuple[Callable[[Matrix], Matrix], Float[np.ndarray, " t"]]:
        if self.is_dense:
            centers, coef = self.rows.X, self._mode.coef
        else:
            centers, coef = (np.asarray(a, np.float64) for a in (self.fit.centers, self.fit.coef))
        coef = coef.reshape(len(coef), -1)
        return self.covariance.expand(self.logs, centers, coef), self.intercept_variance * coef.sum(
            0
        )

    def predict(self, X: Matrix) -> Matrix:
        """The mean of `rows.Y` at X, in float64 and without compiling."""
        evaluate, intercept = self._expansion
        blocks = np.array_split(X, 1 + len(X) * len(self.rows.X) // _MAX_PREDICTION_ENTRIES)
        latent = np.concatenate([evaluate(block) for block in blocks if len(block)])
        return families.compute_mean(self.family, latent + intercept)

    def predict_held_out(self, splits: Splits) -> Matrix:
        """The mean at the test rows of all splits, from their training rows. Nothing is tuned."""
        if splits and not self.is_dense:
            # λ multiplies a mean over fewer rows, so the same prior needs a larger one.
            weights = self.rows.weights
            ratio = weights.sum() / np.mean([weights[train].sum() for train, _ in splits])
            problem = self._build_problem().replace_options(lam=float(ratio * self._lam))
            latent = predict_held_out(problem, splits)[1]
            return families.compute_mean(self.family, np.float64(latent).reshape(len(latent), -1))
        latents = [np.zeros((0, self.rows.Y.shape[1]))]
        for train, test in splits:
            K, start = self._gram[train][:, train], self._mode.latent[train]
            mode = laplace.find_mode(self.family, K, self.rows.take(train), self.dispersion, start)
            latents.append(self._gram[test][:, train] @ mode.coef)
        return families.compute_mean(self.family, np.concatenate(latents))


@dataclasses.dataclass(frozen=True)
class ConstantRefit:
    """The model without variables. Its `fit` takes one column of zeros."""

    family: Family
    rows: Rows
    shape: tuple[int, ...]
    dtype: np.dtype
    dispersion: float = 1.0

    @property
    def fit(self) -> Fit:
        latent = families.compute_link(self.family, self.rows.compute_mean())[None]
        single, mode = (
            Rows(np.zeros((1, 1)), latent, np.ones(1)),
            laplace.Mode(latent, latent, 0, 0),
        )
        return _assemble_fit(Constant(1), single, mode, 1, self.shape, self.dtype)

    def predict(self, X: Matrix) -> Matrix:
        return np.tile(self.rows.compute_mean(), (len(X), 1))

    def predict_held_out(self, splits: Splits) -> Matrix:
        means = [
            np.tile(self.rows.take(train).compute_mean(), (len(test), 1)) for train, test in splits
        ]
        return np.concatenate([self.rows.Y[:0], *means])


type Refit = KernelRefit | ConstantRefit
