"""The marginal likelihood of a linear model on a set of atoms, and of its neighbours.

The coefficients and the noise variance are integrated out. With ridge penalties Λ, the Gram matrix
G of the active atoms, N rows and t outputs, the log likelihood is
−(t/2)·log det(I + Λ⁻¹G) − (Nt/2)·log(penalised residual sum of squares).
"""

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import lapack

_MIN_RELATIVE_NOISE = 1e-5
"""This fraction of the targets' variance is added to the noise's, so that no fit is exact."""

_MAX_STORED_GRAM_SIZE = 1500
"""With more atoms, the rows of the Gram matrix are computed when they are needed."""


class SufficientStatistics:
    """Inner products of features and targets, both centered and multiplied by √weights."""

    def __init__(
        self, features: Float[np.ndarray, "atoms n"], weights: Float[np.ndarray, " n"]
    ) -> None:
        self.features, self.weights = features, weights
        self.root_weights, self.row_count = np.sqrt(weights)[:, None], float(weights.sum())
        self.squared_norms = np.vecdot(features, features)
        self._gram: Float[np.ndarray, "atoms atoms"] | None = None
        self._rows: dict[int, Float[np.ndarray, " atoms"]] = {}

    def set_targets(self, targets: Float[np.ndarray, "n t"]) -> None:
        self.mean = self.weights @ targets / self.row_count
        self.targets = self.root_weights * (targets - self.mean)
        self.products = self.features @ self.targets
        self.total_squares = (1 + _MIN_RELATIVE_NOISE) * float(np.vdot(self.targets, self.targets))

    def store_gram_matrix(self) -> None:
        if len(self.features) <= _MAX_STORED_GRAM_SIZE:
            self._gram = self.features @ self.features.T

    def get_gram_rows(self, atoms: Int[np.ndarray, " k"]) -> Float[np.ndarray, "k atoms"]:
        if self._gram is not None:
            return self._gram.take(atoms, 0)
        indices = atoms.tolist()
        if missing := [atom for atom in indices if atom not in self._rows]:
            self._rows.update(zip(missing, self.features[missing] @ self.features.T, strict=True))
        return np.array([self._rows[atom] for atom in indices]).reshape(-1, len(self.features))


class Regression:
    """The posterior of the coefficients of the `active` atoms.

    Attributes:
        inverse_factor: L⁻¹, where LLᵀ = G + Λ.
        coef: The posterior mean.
        residual_squares: The penalised residual sum of squares.
    """

    def __init__(
        self,
        statistics: SufficientStatistics,
        active: Int[np.ndarray, " k"],
        penalties: Float[np.ndarray, " atoms"],
    ) -> None:
        self.statistics, self.active, self._penalties = statistics, active, penalties
        rows = statistics.get_gram_rows(active)
        self.inverse_factor = rows.take(active, 1)
        if len(active):
            self.inverse_factor.flat[:: len(active) + 1] += penalties[active]
            factor = lapack.dpotrf(self.inverse_factor, lower=True)[0]
            self.inverse_factor = lapack.dtrtri(factor, lower=True)[0]
        self._whitened_rows = self.inverse_factor @ rows
        whitened = self.inverse_factor @ statistics.products[active]
        self.coef = self.inverse_factor.T @ whitened
        self.residual_squares = statistics.total_squares - float(np.vdot(whitened, whitened))
        self._half_outputs = whitened.shape[1] / 2
        self._scores = statistics.products - self._whitened_rows.T @ whitened
        explained = np.einsum("ij,ij->j", self._whitened_rows, self._whitened_rows)
        self._pivots = statistics.squared_norms - explained + penalties
        self._coefficient_variances = np.vecdot(self.inverse_factor.T, self.inverse_factor.T)

    def compute_noise_fraction(self) -> float:
        return self.residual_squares / self.statistics.total_squares

    def compute_log_likelihood(self) -> float:
        precisions = np.diagonal(self.inverse_factor) ** 2 * self._penalties[self.active]
        log_squares = self.statistics.row_count * np.log(self.residual_squares)
        return float(self._half_outputs * (np.log(precisions).sum() - log_squares))

    def _compute_log_bayes_factors(
        self,
        scores: Float[np.ndarray, "*shape t"],
        pivots: Float[np.ndarray, "*shape"],
        residual_squares: Float[np.ndarray, "..."] | float,
    ) -> Float[np.ndarray, "*shape"]:
        squares = np.square(scores[..., 0]) if scores.shape[-1] == 1 else np.vecdot(scores, scores)
        # The clipping affects only the active atoms, for which the formula does not hold.
        remainders = np.maximum(1 - squares / (pivots * residual_squares), _MIN_RELATIVE_NOISE / 2)
        return -self._half_outputs * (
            self.statistics.row_count * np.log(remainders) + np.log(pivots / self._penalties)
        )

    def compute_addition_ratios(self) -> Float[np.ndarray, " atoms"]:
        """The change in log likelihood from adding each inactive atom."""
        return self._compute_log_bayes_factors(self._scores, self._pivots, self.residual_squares)

    def compute_removal_ratios(self) -> Float[np.ndarray, " k"]:
        """The change in log likelihood from removing each active atom."""
        variances = self._coefficient_variances
        increases = np.vecdot(self.coef, self.coef) / (variances * self.residual_squares)
        return -self._half_outputs * (
            self.statistics.row_count * np.log1p(increases)
            + np.log(variances * self._penalties[self.active])
        )

    def compute_replacement_ratios(self, index: int) -> Float[np.ndarray, " atoms"]:
        """`compute_addition_ratios` for the model without the active atom at `index`."""
        variance, coef = self._coefficient_variances[index], self.coef[index]
        row = self.inverse_factor[:, index] @ self._whitened_rows
        return self._compute_log_bayes_factors(
            self._scores + row[:, None] * (coef / variance),
            self._pivots + row**2 / variance,
            self.residual_squares + coef @ coef / variance,
        )

    def predict(self, coef: Float[np.ndarray, "k t"]) -> Float[np.ndarray, "n t"]:
        statistics = self.statistics
        return statistics.features[self.active].T @ coef / statistics.root_weights + statistics.mean

    def compute_leverages(self) -> Float[np.ndarray, " n"]:
        whitened = self.inverse_factor @ self.statistics.features[self.active]
        return np.square(whitened).sum(0) + self.statistics.weights / self.statistics.row_count
