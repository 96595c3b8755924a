"""The classifier beside a calibrated support vector machine, and the coverage of intervals."""

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss
from sklearn.svm import SVC

import kernels_jax as kj
from kernels_jax.sklearn import KernelClassifier, KernelRidgeRegressor

from .harness import load_dataset, print_row, time_in_subprocess

CLASSIFICATION_PROBLEMS = [("protein", 2), ("kin40k", 2), ("kin40k", 4)]
"""A set, and the number of equally frequent classes into which its target is cut."""


def prepare_classifier(method, X, labels, X_test):
    """Both use scikit-learn's default Gaussian kernel, with gamma = 1/d."""
    if method == "KernelClassifier":
        estimator = KernelClassifier(kj.Gaussian((X.shape[1] / 2) ** 0.5))
    else:
        estimator = CalibratedClassifierCV(SVC(cache_size=2000), ensemble=False, n_jobs=-1)
    return lambda: estimator.fit(X, labels).predict_proba(X_test)


def benchmark_classifier(options):
    for name, class_count in CLASSIFICATION_PROBLEMS:
        X, y, X_test, y_test = load_dataset(options, name, 20_000, 5000)
        edges = np.quantile(y, np.arange(1, class_count) / class_count)
        labels, test_labels = np.digitize(y, edges), np.digitize(y_test, edges)
        for method in ("KernelClassifier", "calibrated SVC"):
            run = time_in_subprocess(prepare_classifier, method, X, labels, X_test, repeats=0)
            loss = log_loss(test_labels, run.result)
            print_row(f"{name}, {class_count} classes, {method}", run, f"log loss {loss:.4f}")


def benchmark_intervals(options):
    """Small sets are averaged over five folds, or the test rows would be too few."""
    for name in ["airfoil", "concrete", "energy"]:
        X, y, X_test, y_test = load_dataset(options, name, 10**6)
        X, y, is_covered = np.r_[X, X_test], np.r_[y, y_test], []
        for fold in range(5):
            is_test = np.arange(len(X)) % 5 == fold
            lower, upper = (
                KernelRidgeRegressor().fit(X[~is_test], y[~is_test]).predict_interval(X[is_test])
            )
            is_covered.extend((lower <= y[is_test]) & (y[is_test] <= upper))
        print_row(name, f"{np.mean(is_covered):.1%} of {len(X)} rows")
    for name in ["pumadyn32nm", "pol", "elevators", "kin40k", "protein"]:
        X, y, X_test, y_test = load_dataset(options, name, 4000, 4000)
        lower, upper = KernelRidgeRegressor().fit(X, y).predict_interval(X_test)
        print_row(name, f"{np.mean((lower <= y_test) & (y_test <= upper)):.1%} of 4000 rows")
