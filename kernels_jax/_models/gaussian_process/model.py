"""The data of a Gaussian process, and the interface of the work that its fit keeps."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..._kernels.base import Kernel
from ..._linalg import safe_sqrt
from ..._module import Module
from ..._operators.execution import ExecutionConfig
from ..._operators.gram import Gram
from ..._solvers.protocols import Scaling
from ..._solvers.termination import Info
from ..config import SolverConfig

type Checked = tuple[Array, Bool[Array, ""]]
"""A result, and whether the solves behind it converged."""


class Model(Module):
    """yᵢ = f(xᵢ) + εᵢ, for f with mean zero and covariance k. Row i is observed wᵢ times.

    With T² = diag(w / noise_variance), every solve is with B = T K T + I, which stays definite
    where a weight is zero.

    Attributes:
        centers: The inducing points if `is_sparse`, and otherwise X.
    """

    kernel: Kernel
    X: Float[Array, "n *point"]
    Y: Float[Array, "n t"]
    weights: Float[Array, " n"]
    noise_variance: Float[Array, " #n"]
    centers: Float[Array, "m *point"]
    is_sparse: bool = eqx.field(static=True)
    execution: ExecutionConfig = eqx.field(static=True)

    @property
    def precisions(self) -> Float[Array, " n"]:
        return self.weights / self.noise_variance

    @property
    def T(self) -> Scaling:
        return Scaling(safe_sqrt(self.precisions))

    @property
    def G(self) -> Gram:
        return self.create_gram(self.X)

    def create_gram(self, left: Array, right: Array | None = None) -> Gram:
        return Gram(self.kernel, left, right, self.execution, symmetric=True)

    def matmul(self, V: Float[Array, "n s"]) -> Float[Array, "n s"]:
        """B @ V."""
        return self.T(self.G.matmul(self.T(V))) + V

    def compute_prior_covariance(self, Z: Array, is_diagonal: bool) -> Array:
        G = self.create_gram(Z)
        return G.get_diagonal() if is_diagonal else G.materialise()

    def compute_log_normaliser(self) -> Float[Array, ""]:
        """−½ Σᵢ wᵢ log(2π·noise_varianceᵢ), for all outputs."""
        logs = jnp.log(2 * np.pi * self.noise_variance)
        return -self.Y.shape[1] / 2 * (self.weights * logs).sum()


class Probes(Module):
    """The random vectors of a stochastic trace estimate. `key` is None for the default."""

    key: Array | None
    count: int = eqx.field(static=True)

    def get_key(self) -> Array:
        return jax.random.key(0) if self.key is None else self.key


def contract_columns(A: Float[Array, "n k"], B: Float[Array, "n k"], is_diagonal: bool) -> Array:
    """The symmetric part of AᵀB, or its diagonal."""
    if is_diagonal:
        return (A * B).sum(0)
    product = A.T @ B
    return (product + product.T) / 2


class Posterior(Module):
    """A factor or a preconditioner. It is a function of a `Model`, and has no derivative.

    The methods attach the derivatives with respect to `model`.
    """

    @abc.abstractmethod
    def solve_mean(
        self, model: Model, config: SolverConfig, start: Array | None
    ) -> tuple[Float[Array, "m t"], Info]:
        """The coefficients of the posterior mean."""

    @abc.abstractmethod
    def append_rows(self, model: Model, config: SolverConfig, count: int) -> "Posterior":
        """The posterior of `model`, whose last `count` rows are new."""

    @abc.abstractmethod
    def compute_covariance(
        self, model: Model, config: SolverConfig, Z: Array, tol: Array, is_diagonal: bool
    ) -> Checked:
        """The covariance of f(Z), or its diagonal. `tol` is the relative error of a variance."""

    @abc.abstractmethod
    def compute_log_likelihood(
        self, model: Model, config: SolverConfig, coef: Array, probes: Probes
    ) -> Checked: ...

    @abc.abstractmethod
    def condition_samples(
        self, model: Model, config: SolverConfig, prior: Callable[[Array], Array], key: Array
    ) -> Checked:
        """The coefficients that turn the prior samples `prior` into deviations from the mean."""
