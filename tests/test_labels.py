"""Labelled input is matched by label, and masked or zero-weight values are never used."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kernels_jax as kj
from kernels_jax.sklearn import KernelRidgeRegressor

from .reference import assert_close, compute_gaussian, generate_problem, solve_ridge

LENGTHSCALE = np.array([1.0, 2.0, 4.0])
KERNEL = kj.Gaussian(LENGTHSCALE)
X, Y = generate_problem()
FRAME = pd.DataFrame(X, columns=["age", "dose", "mass"])
REVERSED = FRAME.iloc[:, ::-1]
FITS = {
    "ridge": lambda X, y, **options: kj.fit_ridge(KERNEL, X, y, 1e-3, **options),
    "coefficient": lambda X, y, **options: kj.fit_coefficient(KERNEL, X, y, 1e-4, **options),
    "derivative_penalty": lambda X, y, **options: kj.fit_derivative_penalty(
        KERNEL, X, y, 0.02, 0.1, **options
    ),
}


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_fit_matches_columns_by_label(convert, tmp_path):
    K = compute_gaussian(X, X, LENGTHSCALE)
    kj.save(tmp_path / "fit.kj", FITS["ridge"](convert(FRAME), Y))
    fit = kj.load(tmp_path / "fit.kj")
    for table in (convert(REVERSED), convert(REVERSED.assign(note="text")), REVERSED, X):
        assert_close(fit(table), K @ solve_ridge(K, Y, 1e-3), 1e-9)
    np.testing.assert_array_equal(fit.gradient(convert(REVERSED)), fit.gradient(X))
    with pytest.raises(ValueError, match=r"missing or repeated: \['dose'\]"):
        fit(convert(FRAME.rename(columns={"dose": "height"})))


def test_series_is_a_labelled_row_or_the_only_column():
    fit = FITS["ridge"](FRAME, Y)
    assert fit(REVERSED.iloc[3]) == fit(X[3])
    with pytest.raises(ValueError, match="missing or repeated"):
        fit(pd.Series(X[3]))
    with pytest.raises(ValueError, match="missing or repeated"):
        fit(FRAME[["age", "age", "dose", "mass"]])
    with pytest.raises(ValueError, match="missing or repeated"):
        kj.fit_ridge(kj.Gaussian(), FRAME[["age"]], Y, 1e-3)(FRAME.dose[:1])


@pytest.mark.slow
def test_centers_gradients_and_second_point_sets_are_matched():
    with_centers = [FITS["ridge"](FRAME, Y, centers=Z[:9])(X) for Z in (REVERSED, X)]
    np.testing.assert_array_equal(*with_centers)
    with_gradients = [
        FITS["ridge"](FRAME, Y, gradients=G, gradient_weights=G**2)(X) for G in (REVERSED, X)
    ]
    np.testing.assert_array_equal(*with_gradients)
    K = compute_gaussian(X, X, LENGTHSCALE)
    assert_close(kj.gram(KERNEL, FRAME, REVERSED), K, 1e-12)
    assert_close(kj.matvec(KERNEL, FRAME, REVERSED, Y), K @ Y, 1e-12)
    assert_close(kj.SamplingOperator(KERNEL, FRAME).adjoint(Y)(REVERSED), K @ Y, 1e-12)


def test_functions_of_differently_ordered_columns_do_not_combine():
    f, g = FITS["ridge"](FRAME, Y), FITS["ridge"](REVERSED, Y)
    for combine in (g.inner, kj.SamplingOperator(KERNEL, REVERSED)):
        with pytest.raises(ValueError, match="same order"):
            combine(f)


def test_labels_do_not_compile_predictions_again(caplog):
    FITS["ridge"](X, Y)(X)
    labelled = FITS["ridge"](FRAME, Y)
    with jax.log_compiles():
        labelled(REVERSED)
    assert not caplog.records


def test_refit_on_arrays_keeps_the_labels_of_init():
    refit = lambda fit, y: (FITS["ridge"](X, y, init=fit), None)
    fit, _ = jax.lax.scan(refit, FITS["ridge"](FRAME, Y), jnp.stack([Y, 2 * Y]))
    assert_close(fit(REVERSED), FITS["ridge"](X, 2 * Y)(X), 1e-8)


@pytest.mark.parametrize("convert", [lambda x: x, list, lambda x: [list(row) for row in x]])
def test_masked_values_are_missing(convert):
    masked = convert(np.ma.masked_array(X, X[4, 1] == X))
    with pytest.raises(ValueError, match="row 4"):
        FITS["ridge"](masked, Y)
    assert np.flatnonzero(np.isnan(FITS["ridge"](X, Y)(masked))).tolist() == [4]


def corrupt_first_rows():
    X_corrupt, y_corrupt = X.copy(), Y.copy()
    X_corrupt[0, 1], X_corrupt[1], y_corrupt[1:3] = np.inf, np.nan, np.nan
    return X_corrupt, y_corrupt, np.float64(np.arange(len(X)) > 2)


@pytest.mark.parametrize(
    "name", ["ridge", "coefficient", pytest.param("derivative_penalty", marks=pytest.mark.slow)]
)
def test_rows_of_zero_weight_may_hold_nan(name):
    X_corrupt, y_corrupt, weights = corrupt_first_rows()
    expected = FITS[name](X[3:], Y[3:])(X)
    assert_close(FITS[name](X_corrupt, y_corrupt, weights=weights)(X), expected, 1e-5)
    weights[2] = 1e-9
    with pytest.raises(ValueError, match="row 2"):
        FITS[name](X_corrupt, y_corrupt, weights=weights)


def test_nan_in_rows_of_zero_weight_does_not_reach_gradients():
    def compute_loss(X_train, y, weights):
        return FITS["ridge"](X_train, y, weights=weights)(X[:5]).sum()

    compute_gradients = jax.jit(jax.grad(compute_loss, (0, 1)))
    X_corrupt, y_corrupt, weights = corrupt_first_rows()
    actual, expected = (
        compute_gradients(*data, weights) for data in [(X_corrupt, y_corrupt), (X, Y)]
    )
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, 1e-8)
        assert not a[:3].any()


@pytest.mark.slow
def test_path_and_tune_keep_the_labels():
    fits = kj.path(kj.fit_ridge, KERNEL, FRAME, Y, lam=[1.0, 1e-3], centers=REVERSED[:9])
    assert_close(fits(REVERSED)[1], FITS["ridge"](X, Y, centers=X[:9])(X), 1e-7)
    model = kj.tune(kj.fit_ridge, KERNEL, FRAME, Y, steps=1).model
    np.testing.assert_array_equal(model(REVERSED), model(X))


def test_list_of_series_is_matched_by_label():
    rows = [REVERSED.iloc[0], FRAME.iloc[1]]
    fit, estimator = FITS["ridge"](FRAME, Y), KernelRidgeRegressor(KERNEL, 1e-3).fit(FRAME, Y)
    np.testing.assert_array_equal(fit(rows), fit(X[:2]))
    np.testing.assert_array_equal(kj.gram(KERNEL, FRAME, rows), kj.gram(KERNEL, X, X[:2]))
    np.testing.assert_array_equal(estimator.model_(rows), estimator.model_(X[:2]))
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_array_equal(estimator.predict(rows), estimator.model_(X[:2]))


def test_labelled_series_as_parameter_raises():
    scales = REVERSED.std()
    for call in (
        lambda: kj.Gaussian(scales),
        lambda: kj.Periodic(period=scales),
        lambda: KernelRidgeRegressor(KERNEL).set_params(kernel__lengthscale=scales),
        lambda: kj.fit_ridge(KERNEL, X, FRAME, scales),
        lambda: kj.tune(kj.fit_ridge, KERNEL, X, FRAME, lam=scales),
    ):
        with pytest.raises(ValueError, match="read by position"):
            call()
    np.testing.assert_array_equal(kj.Gaussian(pd.Series(LENGTHSCALE)).lengthscale, LENGTHSCALE)


def test_sample_of_induced_must_have_the_same_labels(tmp_path):
    kj.save(tmp_path / "fit.kj", kj.fit_ridge(2 * kj.Induced(KERNEL, FRAME), FRAME, Y, 1e-3))
    kernel = kj.load(tmp_path / "fit.kj").kernel
    with pytest.raises(ValueError, match="sample of Induced"):
        kj.gram(kernel, REVERSED)
    with pytest.raises(ValueError, match="sample of Induced"):
        KernelRidgeRegressor(kernel, 1e-3).fit(REVERSED, Y)


def test_sampling_operator_checks_the_labels_of_an_estimator_model():
    model = KernelRidgeRegressor(KERNEL, 1e-3).fit(FRAME, Y).model_
    with pytest.raises(ValueError, match="same order"):
        kj.SamplingOperator(KERNEL, REVERSED)(model)


def test_estimator_rejects_masked_scores_and_missing_groups():
    estimator, is_missing = KernelRidgeRegressor(KERNEL, 1e-3).fit(X, Y), np.arange(len(X)) == 2
    with pytest.raises(ValueError, match="NaN"):
        estimator.score(X, np.ma.masked_array(Y, is_missing))
    groups = np.arange(len(X)) % 4
    for missing in (
        np.ma.masked_array(groups, is_missing),
        np.where(is_missing, np.nan, groups),
        pd.Series(groups, dtype="string").mask(is_missing),
    ):
        with pytest.raises(ValueError, match="groups is missing or masked in row 2"):
            estimator.fit(X, Y, groups=missing)
        estimator.fit(X, Y, sample_weight=~is_missing, groups=missing)


def test_training_rows_with_different_labels_raise():
    rows = [FRAME.iloc[0], REVERSED.iloc[1]]
    for fit in (FITS["ridge"], KernelRidgeRegressor().fit, kj.select_variables):
        with pytest.raises(ValueError, match="Rows 0 and 1 of X"):
            fit(rows, Y[:2])
