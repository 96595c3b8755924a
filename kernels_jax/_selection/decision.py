"""From inclusion probabilities to the selected groups."""

import numbers

import numpy as np
from jaxtyping import Int

from .posterior import Posterior
from .table import Table

DEFAULT_FDR = 0.1

_MAX_ODDS_PER_FDR = 10
"""The odds against a selected group are below this times `fdr`: even odds at the default.

The mean alone would admit an improbable group whenever several others are certain.
"""

_RANKING_DECIMALS = 3
"""Probabilities that agree to this many decimals are ranked by the size of their effects."""


def check_fdr(fdr: float) -> float:
    if not isinstance(fdr, numbers.Real) or not 0 < fdr < 1:
        raise ValueError(f"fdr must be a number between 0 and 1, such as 0.1, but is {fdr!r}.")
    return float(fdr)


def rank_groups(table: Table, posterior: Posterior) -> Int[np.ndarray, " _"]:
    """The groups that are not required, most probable first."""
    variances = posterior.main_variances + posterior.joint_variances
    probabilities = posterior.probabilities
    rounded = np.where(probabilities > 0.5, probabilities.round(_RANKING_DECIMALS), probabilities)
    order = np.lexsort([-variances, -rounded])
    return order[~np.isin(order, list(table.required_groups))]


def select_groups(
    table: Table, posterior: Posterior, fdr: float, n_selected: int | None = None
) -> frozenset[int]:
    """The required groups, and the most others whose expected false discovery rate is ≤ `fdr`.

    Given `n_selected`, the most probable groups up to that total instead.
    """
    order = rank_groups(table, posterior)
    if n_selected is None:
        null = 1 - posterior.probabilities[order]
        is_admissible = (np.cumsum(null) <= fdr * np.arange(1, len(null) + 1)) & (
            null < _MAX_ODDS_PER_FDR * fdr * (1 - null)
        )
        count = int(np.cumprod(is_admissible).sum())
    else:
        count = n_selected - len(table.required_groups)
    return table.required_groups | frozenset(order[:count].tolist())
