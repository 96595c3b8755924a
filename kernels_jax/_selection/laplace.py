"""The Laplace approximation for a latent Gaussian process, on a stored kernel matrix.

It is exact for the Gaussian family. It runs in NumPy, since compiling a program for each number of
selected columns would take longer than the factorisations. With W the Hessian of the negative
log-likelihood in the latent values f = Kα, Newton's step is α = (I + WK)⁻¹(Wf + gradient).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular

from .._tuning.splits import Indices
from . import families
from .table import Family

_MAX_NEWTON_STEPS, _LATENT_TOL = 100, 1e-3
"""Newton's method stops once a step changes no latent value by more than the tolerance. It
converges quadratically, so the error that remains is about the square of that."""

_RELATIVE_JITTER = 1e-7
"""Added to the diagonal of K, relative to its mean, before K itself is factorised."""


class Rows(NamedTuple):
    """Points and targets. Gaussian targets are in standard units, and classes are indicators."""

    X: Float[np.ndarray, "n p"]
    Y: Float[np.ndarray, "n t"]
    weights: Float[np.ndarray, " n"]

    def take(self, indices: Indices) -> "Rows":
        return Rows(*(array[indices] for array in self))

    def sample(self, max_rows: int) -> "Rows":
        if len(self.X) <= max_rows:
            return self
        return self.take(np.random.default_rng(0).permutation(len(self.X))[:max_rows])

    def compute_mean(self) -> Float[np.ndarray, " t"]:
        return np.average(self.Y, 0, self.weights)


def _invert_factor(factor: Float[np.ndarray, "n n"]) -> Float[np.ndarray, "n n"]:
    lower = lapack.dpotri(factor, lower=True)[0]
    inverse = lower + lower.T
    np.fill_diagonal(inverse, lower.diagonal())
    return inverse


class NewtonSystem:
    """I + WK, factorised at `latent`. `precisions` are the weights over the dispersion."""

    def __init__(
        self,
        family: Family,
        K: Float[np.ndarray, "n n"],
        precisions: Float[np.ndarray, " n"],
        latent: Float[np.ndarray, "n t"],
    ) -> None:
        self.family, self.K, self.latent = family, K, latent
        self.mean, self.precisions = families.compute_mean(family, latent), precisions[:, None]
        self.roots = np.sqrt(self.precisions * families.compute_variance(family, self.mean))
        # Gaussian outputs share one factor.
        self._factors = list(
            map(self._factorise, self.roots.T[: 1 if family == "gaussian" else None])
        )
        if family == "multinomial":
            # The classes are coupled by a rank-one term in each row: Woodbury's identity.
            total = sum(map(self.invert_block, range(len(self._factors))))
            self._coupling = cholesky(total, lower=True, check_finite=False)

    def _factorise(self, root: Float[np.ndarray, " n"]) -> Float[np.ndarray, "n n"]:
        B = self.K * root
        B *= root[:, None]
        B.flat[:: len(B) + 1] += 1
        # The transpose is in LAPACK's memory order.
        return cholesky(B.T, lower=True, overwrite_a=True, check_finite=False)

    def invert_block(self, output: int) -> Float[np.ndarray, "n n"]:
        """(K + D⁻¹)⁻¹ for one output, where D is the diagonal part of W."""
        inverse, root = _invert_factor(self._factors[output]), self.roots[:, output]
        inverse *= root
        inverse *= root[:, None]
        return inverse

    def _solve_blocks(self, V: Float[np.ndarray, "n t s"]) -> Float[np.ndarray, "n t s"]:
        scaled = self.roots[:, :, None] * V
        solved = [
            cho_solve((self._factors[c % len(self._factors)], True), block, check_finite=False)
            for c, block in enumerate(scaled.swapaxes(0, 1))
        ]
        return self.roots[:, :, None] * np.stack(solved, 1)

    def solve(self, B: Float[np.ndarray, "n t s"]) -> Float[np.ndarray, "n t s"]:
        correction = self._solve_blocks(np.tensordot(self.K, B, 1))
        if self.family == "multinomial":
            shared = cho_solve((self._coupling, True), correction.sum(1), check_finite=False)
            correction -= self._solve_blocks(shared[:, None])
        return B - correction

    def _multiply_root(self, V: Float[np.ndarray, "n t s"]) -> Float[np.ndarray, "n t s"]:
        """SV, where SSᵀ = W."""
        product = self.roots[:, :, None] * V
        if self.family == "multinomial":
            product -= self.mean[:, :, None] * product.sum(1, keepdims=True)
        return product

    def take_step(self, Y: Float[np.ndarray, "n t"]) -> tuple[np.ndarray, np.ndarray, float]:
        """α of the full step, the next latent values, and the size of the full step."""
        gradient = self.precisions * (Y - self.mean)
        if self.family == "multinomial":
            product = self._multiply_root((self.roots * self.latent)[:, :, None])
            coef = self.solve(product + gradient[:, :, None])[:, :, 0]
        else:
            # Unlike `solve`, this form does not cancel where W is large, as for large counts.
            coef = self._solve_blocks((self.latent + gradient / self.roots**2)[:, :, None])[:, :, 0]
        change = self.K @ coef - self.latent
        if self.family == "gaussian" or not (size := float(np.abs(change).max())):
            return coef, self.latent + change, 0.0
        # These losses have |ℓ‴| ≲ ℓ″, for which this step length decreases the objective.
        return coef, self.latent + np.log1p(size) / size * change, size

    def draw_deviations(self, count: int) -> Float[np.ndarray, "n t count"]:
        """Draws of α minus its mode, whose posterior precision is K + KWK."""
        prior, noise = np.random.default_rng(0).standard_normal((2, *self.latent.shape, count))
        jitter = _RELATIVE_JITTER * self.K.diagonal().mean() * np.eye(len(self.K))
        prior = solve_triangular(cholesky(self.K + jitter), prior.reshape(len(prior), -1))
        return self.solve(prior.reshape(noise.shape) + self._multiply_root(noise))


def estimate_latent(family: Family, rows: Rows) -> Float[np.ndarray, "n t"]:
    """The usual start of iteratively reweighted least squares."""
    return families.compute_link(family, (rows.Y + rows.compute_mean()) / 2)


class Mode(NamedTuple):
    """The posterior mode, the Newton steps taken, and the size of the last."""

    coef: Float[np.ndarray, "n t"]
    latent: Float[np.ndarray, "n t"]
    steps: int
    error: float

    @property
    def has_converged(self) -> bool:
        return self.error <= _LATENT_TOL


def find_mode(
    family: Family,
    K: Float[np.ndarray, "n n"],
    rows: Rows,
    dispersion: float,
    start: Float[np.ndarray, "n t"] | None = None,
) -> Mode:
    latent = estimate_latent(family, rows) if start is None else start
    for step in range(1, _MAX_NEWTON_STEPS + 1):
        system = NewtonSystem(family, K, rows.weights / dispersion, latent)
        coef, latent, error = system.take_step(rows.Y)
        if (mode := Mode(coef, latent, step, error)).has_converged:
            break
    return mode


def differentiate_evidence(
    system: NewtonSystem, coef: Float[np.ndarray, "n t"]
) -> tuple[Float[np.ndarray, "n n"], float]:
    """The derivative of the log marginal likelihood in K, and the effective parameter count.

    The outputs must be independent, so the family is not the multinomial.
    """
    cotangent, parameter_count = coef @ coef.T, 0.0
    output_count = coef.shape[1]
    multiplicity = output_count if system.family == "gaussian" else 1
    for output in range(output_count // multiplicity):
        inverse = system.invert_block(output)
        leverages = 1 - inverse.diagonal() / system.roots[:, output] ** 2
        parameter_count += multiplicity * leverages.sum()
        if system.family != "gaussian":
            # K moves the mode, and with it the log determinant, through W.
            skewness = 1 - 2 * system.mean[:, output] if system.family == "binomial" else 1
            slope = -leverages * skewness / 2
            implicit = np.outer(slope - inverse @ (system.K @ slope), coef[:, output])
            cotangent += implicit + implicit.T
        inverse *= multiplicity
        cotangent -= inverse
    cotangent /= 2
    return cotangent, parameter_count
