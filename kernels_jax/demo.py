"""Variable selection and the three fits: python -m kernels_jax.demo."""

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

import kernels_jax as kj

from ._checks.extras import require_extra

with require_extra("sklearn"):
    from sklearn.datasets import load_diabetes

_TEST_ROW_COUNT = 100
_SHUFFLED_COPY_COUNT = 3


def compute_rmse(predicted: ArrayLike, y: Float[np.ndarray, " n"]) -> float:
    return float(np.sqrt(np.mean((np.asarray(predicted) - y) ** 2)))


def run_friedman_demo() -> None:
    X, y, relevant = kj.datasets.make_problem("friedman")
    print(f"Friedman's function of columns {relevant.tolist()}, among 50, from 200 rows")
    print(kj.select_variables(X, y), end="\n\n")


def run_diabetes_demo() -> None:
    data, rng = load_diabetes(), np.random.default_rng(0)
    X, y, names = data.data, data.target, data.feature_names
    test, train = np.split(rng.permutation(len(X)), [_TEST_ROW_COUNT])

    print("The ten diabetes columns, among 30 shuffled copies")
    order = rng.permutation((1 + _SHUFFLED_COPY_COUNT) * len(names))
    augmented = np.hstack([X, *(rng.permuted(X, axis=0) for _ in range(_SHUFFLED_COPY_COUNT))])[
        :, order
    ]
    selection = kj.select_variables(augmented[train], y[train])
    print(
        "selected:",
        ", ".join(
            names[a] if a < len(names) else "a shuffled copy" for a in order[selection.indices]
        ),
    )

    print("\nHeld-out RMSE")
    print(f"  {'the mean':24}{compute_rmse(y[train].mean(), y[test]):5.1f}")
    print(
        f"  {'select_variables':24}{compute_rmse(selection.model(augmented[test]), y[test]):5.1f}"
    )
    X, mean, deviation = (X - X[train].mean(0)) / X[train].std(0), y[train].mean(), y[train].std()
    train_data = X[train], (y[train] - mean) / deviation
    fits = {
        "fit_ridge": kj.fit_ridge(kj.Gaussian(5.0), *train_data, lam=3e-3),
        "fit_coefficient (tanh)": kj.fit_coefficient(kj.Tanh(0.05, -0.5), *train_data, lam=1e-4),
        "fit_derivative_penalty": kj.fit_derivative_penalty(
            kj.Gaussian(5.0), *train_data, tau=0.05, nu=0.05
        ),
    }
    for name, f in fits.items():
        print(f"  {name:24}{compute_rmse(mean + deviation * np.asarray(f(X[test])), y[test]):5.1f}")

    print(f"\n{'Derivative norms':26}" + "".join(f"{name:>5}" for name in names))
    for name, f in fits.items():
        print(f"  {name:24}" + "".join(f"{norm:5.2f}" for norm in f.derivative_norms().tolist()))


if __name__ == "__main__":
    run_friedman_demo()
    run_diabetes_demo()
