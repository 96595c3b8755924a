"""The error analysis of Chang and Chen (2017), for the ℓ² fit on a Mercer kernel.

β in (0, 1] is the target's smoothness, D(λ) ≤ a₀²λ^β. y has p ≥ 2 finite moments. The sample's
mixing coefficients are αₗ ≤ l^(−t): t = inf is geometric mixing, and None independence.
docs/theory.md says what is proved, and where this departs from the printed text.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from ._checks import arrays
from ._checks.runtime import Checks
from ._kernels.base import KernelLike
from ._models.coefficient import fit_coefficient
from ._models.fit import Fit
from ._models.ridge import fit_ridge

__all__ = [
    "Errors",
    "approximation_error",
    "bound",
    "error_split",
    "rate",
    "regularised_target",
    "schedule",
]

type Target = Callable[[Array], Array] | ArrayLike


def _check_exponents(beta: float, p: float) -> None:
    if not 0 < beta <= 1:
        raise ValueError(f"beta must be in (0, 1], but is {beta!r}.")
    if not p >= 2:
        raise ValueError(f"p must be at least 2, but is {p!r}.")


def _compute_schedule_exponent(beta: float, p: float, t: float | None) -> float:
    _check_exponents(beta, p)
    if t is None:
        return 1.0
    if not t > 0:
        raise ValueError(f"t must be greater than zero, or None for independence, but is {t!r}.")
    if p == 2:
        raise ValueError("The bound gives no rate for dependent samples at p = 2. It needs p > 2.")
    return min(1.0, t * (1 - 2 / p) / (1 + (beta - 1) / p))


def schedule(m: int, beta: float, p: float, t: float | None = None) -> float:
    """The λ = m^(−g) that balances the bound, with g = min{1, (p − 2)t / (p + β − 1)}.

    Examples:
        >>> kj.theory.schedule(10_000, beta=1, p=4, t=1), kj.theory.rate(beta=1, p=4, t=1)
        (0.01, 0.125)
    """
    return arrays.check_integer("m", m) ** -_compute_schedule_exponent(beta, p, t)


def rate(beta: float, p: float, t: float | None = None) -> float:
    """βg/4: under `schedule` the bound falls as m^(−rate), up to a logarithm."""
    return beta * _compute_schedule_exponent(beta, p, t) / 4


def bound(
    m: int,
    lam: float,
    beta: float,
    p: float,
    mixing: ArrayLike | Sequence[float] = (),
    *,
    a0: float = 1,
    eta: float = 1,
    constant: float = 1,
) -> float:
    """Theorem 2.1's bound on ‖f − f_ρ‖, which holds with probability 1 − η.

    `mixing` holds α₁, α₂, …, and omitted ones are zero. `constant` is the theorem's C, which
    it does not give.
    """
    _check_exponents(beta, p)
    for name, value in {"lam": lam, "eta": eta}.items():
        if not 0 < value <= 1:
            raise ValueError(f"{name} must be in (0, 1], but is {value!r}.")
    alphas = np.ravel(arrays.as_numeric_array("mixing", mixing))[: arrays.check_integer("m", m)]
    Checks().require_positive("mixing", alphas, or_zero=True)
    mixing_sum, moment_sum = 1 + alphas.sum(), (alphas[alphas > 0] ** (1 - 2 / p)).sum()
    operator_term = 1 + (mixing_sum / (m * lam)) ** 0.25
    noise_term = (
        1
        + lam ** ((beta - 1) * (1 - 2 / p) / 4) * moment_sum**0.5
        + lam ** ((beta - 1) / 4) * mixing_sum**0.5
    )
    sample_error = constant * operator_term * noise_term / math.sqrt(m) / lam**0.25
    return float(2 * a0 * lam ** (beta / 4) + sample_error) / eta


def _evaluate_target(target: Target, X: ArrayLike) -> Float[Array, " n"]:
    return jax.vmap(target)(jnp.asarray(X)) if callable(target) else jnp.asarray(target)


def approximation_error(
    kernel: KernelLike, X: ArrayLike, target: Target, lam: float
) -> Float[Array, ""]:
    """D(λ) = min ‖f − f_ρ‖²_μ + λ‖f‖²_H.

    X approximates μ: a large sample from it, or a fine grid. `target` is f_ρ, as a function of one
    point or as its values at X.
    """
    y = _evaluate_target(target, X)
    return lam * jnp.vdot(fit_ridge(kernel, X, y, lam).coef, y)


def regularised_target(kernel: KernelLike, X: ArrayLike, target: Target, lam: float) -> Fit:
    """f_{μ,λ} = L²(λ + L²)⁻¹f_ρ: the fit to infinitely many noiseless samples."""
    return fit_coefficient(kernel, X, _evaluate_target(target, X), lam)


class Errors(NamedTuple):
    """Norms in L²(μ): of f − f_ρ, of f − f_{μ,λ}, and of f_{μ,λ} − f_ρ."""

    total: Float[Array, ""]
    sample: Float[Array, ""]
    regularisation: Float[Array, ""]


def error_split(f: Fit, X: ArrayLike, target: Target) -> Errors:
    """The errors of an ℓ² fit. The total is at most the sum of the other two."""
    y, fitted = _evaluate_target(target, X), f(X)
    limit = regularised_target(f.kernel, X, y, f.regularisers["lam"])(X)  # type: ignore[arg-type]
    return Errors(*(jnp.sqrt(jnp.mean(e**2)) for e in (fitted - y, fitted - limit, limit - y)))
