"""Write the files of the current format to tests/stored: python -m tests.write_stored_files.

Run it once for each format, before its release. It never overwrites a file.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

import kernels_jax as kj
from kernels_jax._io.schema import VERSION
from kernels_jax.sklearn import (
    CoefficientRegressor,
    DerivativePenaltyRegressor,
    KernelClassifier,
    KernelRidgeRegressor,
)

from .custom_kernels import Cauchy, evaluate_gaussian, scale_columns

LABELS = ["a", "b", "c"]
CUSTOM_KERNEL = (
    Cauchy(2.0) + kj.Mapped(kj.Gaussian(), scale_columns, {"scale": np.float32([1, 0.5, 0.2])})
) + evaluate_gaussian
KERNELS_TO_PASS = {"custom-kernel": CUSTOM_KERNEL, "custom-estimator": CUSTOM_KERNEL}


def add_typed_columns(frame):
    """Replace c by a category, and add a datetime and a number with missing values."""
    return frame.assign(
        c=np.array(["x", "y", "z"])[np.digitize(frame.c, [-0.5, 0.5])],
        date=pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(300 * frame.a, "D"),
        partial=frame.b.where(frame.c > 0),
    )


def predict(result):
    """The predictions at fixed points, whose columns are reversed to exercise the stored labels."""
    points = pd.DataFrame(np.random.default_rng(1).normal(size=(5, 3)), columns=LABELS)
    model = getattr(result, "model_", getattr(result, "model", result))
    if "date" in (model.column_labels or ()):
        points = add_typed_columns(points)
    if hasattr(result, "predict_proba"):
        return result.predict_proba(points)
    if hasattr(result, "predict"):
        return result.predict(points)
    return np.asarray(model(points.iloc[:, ::-1]))


def build_results():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(30, 3)), columns=LABELS)
    y = np.sin(X.a) + X.b + 0.05 * rng.normal(size=30)
    mixed = add_typed_columns(X)
    kernel = 2 * kj.Matern52([1.0, 2.0, 3.0]) + 1
    laplacian = lambda u, x: jnp.trace(jax.hessian(u)(x))
    groups = [kj.Observations(X[:10], y[:10]), kj.Observations(X[10:], y[10:], laplacian)]
    observed = kj.fit_observations(kernel, groups, 1e-3)
    return {
        "observations": observed,
        "sum": observed - 2 * kj.fit_ridge(kernel, X, y, 1e-3),
        "gradients": kj.fit_ridge(kernel, X, y, 1e-3, gradients=X, gradient_weights=0.1),
        "function": kj.SamplingOperator(kernel, X).adjoint(y),
        "path": kj.path(kj.fit_ridge, kernel, X, y, lam=[1e-1, 1e-3]),
        "tuned": kj.tune(kj.fit_ridge, kernel, X, y, steps=3),
        "gaussian-process": kj.fit_gaussian_process(kernel, X, y, 0.1),
        "gaussian-process-centers": kj.fit_gaussian_process(kernel, X, y, 0.1, centers=10),
        "selection": kj.select_variables(X, y),
        "selection-classes": kj.select_variables(mixed, np.where(y > 0, "high", "low"), keep=["c"]),
        "selection-counts": kj.select_variables(mixed, np.round(np.exp(y)), keep=["c"]),
        "table-estimator": KernelRidgeRegressor(kj.Gaussian(2.0), 1e-3).fit(mixed, y),
        "custom-kernel": kj.fit_ridge(CUSTOM_KERNEL, X, y, 1e-3),
        "ridge-estimator": KernelRidgeRegressor(kernel, cv=kj.BlockedKFold(3)).fit(X, y),
        "coefficient-estimator": CoefficientRegressor(kernel, cv=KFold(3)).fit(X, y),
        "selector": DerivativePenaltyRegressor(keep=["c"]).fit(X, y),
        "classifier": KernelClassifier(kj.Gaussian(), 1e-2).fit(X, np.where(y > 0, "high", "low")),
        "huber-estimator": KernelRidgeRegressor(kernel, 1e-2, loss=kj.losses.Huber(0.1)).fit(X, y),
        "custom-estimator": KernelRidgeRegressor(CUSTOM_KERNEL, 1e-3).fit(X, y),
    }


def write_files(output_directory):
    if any(output_directory.glob(f"{VERSION}-*")):
        raise FileExistsError(f"{output_directory} already has files of format {VERSION}.")
    results = build_results()
    for name, result in results.items():
        kj.save(output_directory / f"{VERSION}-{name}.kj", result)
    predictions = {name: predict(result).tolist() for name, result in results.items()}
    (output_directory / f"{VERSION}-predictions.json").write_text(json.dumps(predictions))


if __name__ == "__main__":
    write_files(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "stored")
