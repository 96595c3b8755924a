"""A classifier that also reads the columns correlated with the selected ones.

A class label carries little information, so a few of many redundant measurements separate the
training rows and the rest are not discoveries. Averaging over all of them still predicts better.
"""

import math

import numpy as np
from jaxtyping import Float

from .._tuning.conformal import create_default_splits
from .._tuning.dataset import Dataset
from .._tuning.scaling import Scaler
from .._tuning.splits import Splits
from . import families
from .procedure import Design, Procedure
from .refit import KernelRefit, Refit

_MIN_REDUNDANCY = 0.25
"""An extension is tried if the selected columns explain this fraction of another's variance."""

_MAX_ADDED_COLUMNS = 64

_OPTIMISM_PER_NAT = 1.5
"""The best of m sets of columns lowers the deviance by about this times log m, by chance. For
independent sets the factor is two."""


def _compute_redundancies(data: Dataset, design: Design) -> Float[np.ndarray, " d"]:
    """For each column that `design` does not read, its adjusted R² on those that it does."""
    X = data.X[data.weights > 0]
    X = np.asarray(Scaler.from_moments(X, np.ones(len(X)))(X))
    coef, _, rank, _ = np.linalg.lstsq(X[:, design.is_read], X)
    is_candidate = (np.ptp(X, axis=0) > 0) & ~design.is_read
    residuals = (X - X[:, design.is_read] @ coef)[:, is_candidate]
    unexplained = residuals.var(0) * len(X) / max(len(X) - rank, 1)
    redundancies = np.full(len(data.encoder.encodings), -np.inf)
    np.maximum.at(redundancies, data.encoder.sources[is_candidate], 1 - unexplained)
    return redundancies


def _compute_held_out_deviance(refit: Refit) -> float:
    splits = create_default_splits(len(refit.rows.X))
    _, Y, weights = refit.rows.take(np.concatenate([test for _, test in splits]))
    return weights @ families.compute_deviance(refit.family, Y, refit.predict_held_out(splits))


def fit_extension(
    procedure: Procedure, data: Dataset, design: Design, refit: Refit, splits: Splits | None
) -> tuple[Design, Refit] | None:
    """The fit with more columns than `refit`, if its held-out deviance is lower.

    The comparison allows for the columns of `refit` having been chosen on the same rows. There is
    no extension if the caller set the kernel, the number of columns or the splits.
    """
    is_default = procedure.kernel is None and procedure.n_selected is None and splits is None
    has_classes = procedure.family in ("binomial", "multinomial")
    if not (is_default and has_classes and isinstance(refit, KernelRefit) and refit.is_dense):
        return None
    redundancies = _compute_redundancies(data, design)
    if redundancies.max() < _MIN_REDUNDANCY:
        return None
    added = np.argsort(-redundancies)[:_MAX_ADDED_COLUMNS]
    columns = sorted(design.columns + added[np.isfinite(redundancies[added])].tolist())
    extension = procedure.fit_selected(data, columns)
    optimism = _OPTIMISM_PER_NAT * math.log(math.comb(len(columns), len(design.columns)))
    excess = _compute_held_out_deviance(extension[1]) - _compute_held_out_deviance(refit)
    return extension if excess < optimism else None
