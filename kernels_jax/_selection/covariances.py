"""Prior covariances of a selection's model, as functions of their log hyperparameters."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from .._kernels.base import Kernel
from .._kernels.dot_product import Linear
from .._kernels.stationary import Matern32
from .._operators.api import gram
from .ard_kernel import ARDAdditiveKernel, CosineBasis

type Logs = Float[np.ndarray, " hyperparameters"]
type Matrix = Float[np.ndarray, "rows columns"]
type PullBack = Callable[[Matrix], Logs]
"""From the derivative of a scalar in the kernel matrix to its derivative in the logs."""

_BASIS = CosineBasis()

_INITIAL_JOINT_SCALE, _INITIAL_INVERSE_LENGTH = 0.6, 0.7
_INITIAL_ADDITIVE_SCALE, _INITIAL_LINEAR_SCALE = 0.2, 0.5
"""For y of unit variance. All but the first are divided by the root of the variable count."""

_LENGTH_PRIOR_SPREAD, _ADDITIVE_PRIOR_SPREAD, _LINEAR_PRIOR_SPREAD = 0.4, 0.5, 0.3
"""Each kind of log hyperparameter has a normal prior around its mean over the variables, with
this standard deviation. Without it, hyperparameters of many weak effects overfit."""


def compute_gram(kernel: Kernel, X: Matrix, Z: Matrix) -> Matrix:
    """The kernel matrix in float64, whatever JAX's setting."""
    with jax.enable_x64(True):
        return np.asarray(gram(kernel, np.asarray(X, np.float64), np.asarray(Z, np.float64)))


class Covariance(abc.ABC):
    """A family of kernels without an intercept.

    Args:
        ties: For each column, the index of its hyperparameters, or −1 if it is not read. The
            indicators of a variable share theirs.
    """

    def __init__(self, ties: Int[np.ndarray, " p"]) -> None:
        self.count = int(ties.max()) + 1
        self._membership = np.float64(ties[:, None] == np.arange(self.count))

    @abc.abstractmethod
    def get_initial_logs(self) -> Logs: ...

    @abc.abstractmethod
    def build_kernel(self, logs: Logs) -> Kernel: ...

    @abc.abstractmethod
    def linearise(self, logs: Logs, X: Matrix) -> tuple[Matrix, PullBack]:
        """The kernel matrix of X, and its pull-back."""

    @abc.abstractmethod
    def expand(self, logs: Logs, centers: Matrix, coef: Matrix) -> Callable[[Matrix], Matrix]:
        """The function X ↦ K(X, centers)·coef."""

    def differentiate_prior(self, logs: Logs) -> Logs:
        """The gradient of the log prior density."""
        return np.zeros_like(logs)


def _compute_prior_gradient(logs: Matrix, spreads: list[float]) -> Logs:
    """For a joint scale, which has a flat prior, and one row of `logs` for each kind."""
    return np.r_[0, ((logs.mean(1, keepdims=True) - logs) / np.square(spreads)[:, None]).ravel()]


class LinearCovariance(Covariance):
    """s² x·z, which gives ridge regression."""

    def get_initial_logs(self) -> Logs:
        return np.log([_INITIAL_LINEAR_SCALE / np.sqrt(self.count)])

    def build_kernel(self, logs: Logs) -> Kernel:
        return Linear(lengthscale=np.exp(-logs[0]))

    def linearise(self, logs: Logs, X: Matrix) -> tuple[Matrix, PullBack]:
        K = np.exp(2 * logs[0]) * (X @ X.T)
        return K, lambda cotangent: np.array([2 * np.vdot(cotangent, K)])

    def expand(self, logs: Logs, centers: Matrix, coef: Matrix) -> Callable[[Matrix], Matrix]:
        slopes = np.exp(2 * logs[0]) * (centers.T @ coef)
        return lambda X: X @ slopes


class CustomCovariance(Covariance):
    """σ² k(s∘x, s∘z) for the caller's kernel k, with s = 0 in the columns that are not read."""

    def __init__(self, ties: Int[np.ndarray, " p"], kernel: Kernel) -> None:
        super().__init__(ties)
        self.kernel = kernel

    def get_initial_logs(self) -> Logs:
        return np.r_[0, np.full(self.count, np.log(_INITIAL_INVERSE_LENGTH / np.sqrt(self.count)))]

    def build_kernel(self, logs: Logs) -> Kernel:
        values = logs.__array_namespace__().exp(logs)
        return ARDAdditiveKernel(self.kernel, values[0] ** 2, self._membership @ values[1:], None)

    def linearise(self, logs: Logs, X: Matrix) -> tuple[Matrix, PullBack]:
        def pull_back(cotangent: Matrix) -> Logs:
            with jax.enable_x64(True):
                contract = lambda logs: jnp.vdot(cotangent, gram(self.build_kernel(logs), X))
                return np.asarray(jax.grad(contract)(logs))

        return compute_gram(self.build_kernel(logs), X, X), pull_back

    def expand(self, logs: Logs, centers: Matrix, coef: Matrix) -> Callable[[Matrix], Matrix]:
        return lambda X: compute_gram(self.build_kernel(logs), X, centers) @ coef

    def differentiate_prior(self, logs: Logs) -> Logs:
        return _compute_prior_gradient(logs[None, 1:], [_LENGTH_PRIOR_SPREAD])


def _evaluate_matern(U: Matrix, V: Matrix) -> tuple[Matrix, Matrix]:
    """(1 + s)·exp(−s) and exp(−s), for s = √3 ‖u − v‖."""
    s = (-6 * U) @ V.T
    s += 3 * np.square(U).sum(1)[:, None]
    s += 3 * np.square(V).sum(1)
    np.sqrt(np.maximum(s, 0, out=s), out=s)
    decay = np.negative(s)
    np.exp(decay, out=decay)
    s += 1
    s *= decay
    return s, decay


class DefaultCovariance(Covariance):
    """σ² Matérn₃⸝₂(s∘x, s∘z) + Σₐ cₐ² φ(xₐ)·φ(zₐ) + Σₐ bₐ² xₐzₐ: joint, additive and linear.

    Args:
        is_indicator: The columns without an additive term, which would repeat their linear one.
    """

    def __init__(self, ties: Int[np.ndarray, " p"], is_indicator: Bool[np.ndarray, " p"]) -> None:
        super().__init__(ties)
        self._is_smooth = ~is_indicator

    def get_initial_logs(self) -> Logs:
        scales = [_INITIAL_INVERSE_LENGTH, _INITIAL_ADDITIVE_SCALE, _INITIAL_LINEAR_SCALE]
        return np.log(np.r_[_INITIAL_JOINT_SCALE, np.repeat(scales, self.count) / self.count**0.5])

    def _unpack(self, logs: Logs) -> tuple[np.ndarray, ...]:
        """σ², and s, c and b for each column."""
        inverse_length, additive, linear = np.exp(logs[1:]).reshape(3, -1) @ self._membership.T
        return np.exp(2 * logs[0]), inverse_length, additive * self._is_smooth, linear

    def build_kernel(self, logs: Logs) -> Kernel:
        variance, inverse_length, additive, linear = map(np.asarray, self._unpack(logs))
        smooth = ARDAdditiveKernel(Matern32(), variance, inverse_length, additive, _BASIS)  # type: ignore[arg-type]
        return smooth + Linear(lengthscale=1 / linear)

    def _compute_features(self, logs: Logs, X: Matrix) -> Matrix:
        """The linear features, followed by the additive ones of each column that has any."""
        _, _, additive, linear = self._unpack(logs)
        smooth = _BASIS.evaluate(X[:, self._is_smooth]) * additive[self._is_smooth, None]
        return np.hstack([X * linear, smooth.reshape(len(X), -1)])

    def linearise(self, logs: Logs, X: Matrix) -> tuple[Matrix, PullBack]:
        (variance, inverse_length, _, _), features = (
            self._unpack(logs),
            self._compute_features(logs, X),
        )
        joint, decay = _evaluate_matern(U := X * inverse_length, U)
        joint *= variance

        def pull_back(cotangent: Matrix) -> Logs:
            # The profile's derivative in r² is −(3/2)·exp(−s).
            G = cotangent * decay
            length = 6 * variance * ((G @ U) * U - G.sum(1)[:, None] * U**2).sum(0)
            by_feature = 2 * ((cotangent @ features) * features).sum(0)
            linear, smooth = np.split(by_feature, [X.shape[1]])
            additive = np.zeros_like(linear)
            additive[self._is_smooth] = smooth.reshape(-1, _BASIS.frequency_count + 1).sum(1)
            by_column = np.stack([length, additive, linear])
            return np.r_[2 * np.vdot(cotangent, joint), (by_column @ self._membership).ravel()]

        K = features @ features.T
        K += joint
        return K, pull_back

    def expand(self, logs: Logs, centers: Matrix, coef: Matrix) -> Callable[[Matrix], Matrix]:
        variance, inverse_length, _, _ = self._unpack(logs)
        slopes, V = self._compute_features(logs, centers).T @ coef, centers * inverse_length

        def evaluate(X: Matrix) -> Matrix:
            joint = _evaluate_matern(X * inverse_length, V)[0] @ coef
            return variance * joint + self._compute_features(logs, X) @ slopes

        return evaluate

    def differentiate_prior(self, logs: Logs) -> Logs:
        spreads = [_LENGTH_PRIOR_SPREAD, _ADDITIVE_PRIOR_SPREAD, _LINEAR_PRIOR_SPREAD]
        return _compute_prior_gradient(logs[1:].reshape(3, -1), spreads)
