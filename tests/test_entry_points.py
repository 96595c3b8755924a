"""The table in docs/failures.md through every entry point, and size thresholds."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernels_jax as kj
from kernels_jax._operators.devices import CPU_PROFILE
from kernels_jax.sklearn import CoefficientRegressor, KernelRidgeRegressor

from .reference import assert_close, generate_problem, select_by_dtype
from .test_inputs import FITS, K, parametrize_fits, parametrize_fits_with_slow_marker, seeds

pytestmark = pytest.mark.slow

# Each maps X and y to numbers that scale with y.
TRACEABLE = {
    "solve": lambda X, y, k=K: kj.solve(k, X, y, 0.1),
    "centers": lambda X, y, k=K: kj.fit_ridge(k, X, y, 1e-3, centers=9)(X),
    "path": lambda X, y, k=K: kj.path(kj.fit_ridge, k, X, y, lam=[0.1, 0.01])(X),
    "folds": lambda X, y, k=K: kj.validation_loss(kj.fit_ridge, k, X, y, cv=2, lam=0.01) ** 0.5,
    "loo": lambda X, y, k=K: kj.validation_loss(kj.fit_ridge, k, X, y, cv="loo", lam=0.01) ** 0.5,
}
EAGER = TRACEABLE | {
    "tune": lambda X, y, k=K: kj.tune(kj.fit_ridge, k, X, y, steps=2).model(X),
    "select": lambda X, y, k=None: kj.select_variables(X, y, kernel=k, keep=[0]).model(X),
    "estimator": lambda X, y, k=K: KernelRidgeRegressor(k).fit(X, y).predict(X),
}
parametrize_entry_points = pytest.mark.parametrize("entry", EAGER.values(), ids=EAGER)


@parametrize_entry_points
def test_containers_and_scale_of_y(entry, float32):
    X, y = generate_problem(dtype=float32)
    X = np.round(2 * X)
    expected, frame = np.asarray(entry(X, y)), pd.DataFrame(np.asfortranarray(X)).astype(np.int16)
    assert_close(np.asarray(entry(frame, pd.Series(y))), expected, 1e-2)
    for c in (1e-8, 1e8):
        assert_close(np.asarray(entry(X, c * y)) / c, expected, 1e-2)
    assert not np.any(entry(X, 0 * y))


@parametrize_entry_points
def test_bad_data_is_named(entry):
    X, y = generate_problem()
    with_nan = np.where(np.arange(40) == 7, np.nan, y)
    for args, message in [
        ((np.where(np.isnan(with_nan)[:, None], np.inf, X), y), "X holds (NaN or )?infinity"),
        ((X, with_nan), "[yB] (holds|contains) NaN"),
        ((X, y[1:]), "[yB] .*has shape|inconsistent numbers"),
        ((X[:0], y[:0]), "X has shape|0 sample"),
        ((pd.DataFrame(X).assign(price="1,50").rename(columns=str), y), "1,50"),
        ((X, y, kj.Tanh()), "fit_coefficient"),
        ((X, y, kj.Gaussian([1.0, 2.0])), "lengthscale has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            entry(*args)


@pytest.mark.parametrize("entry", TRACEABLE.values(), ids=TRACEABLE)
def test_under_jit(entry):
    X, y = generate_problem()
    run = jax.jit(lambda X, y, ell: entry(X, y, kj.Gaussian(ell)))
    assert_close(run(X, y, 1.5), entry(X, y), 1e-9)
    with_nan = np.where(np.arange(40) == 7, np.nan, y)
    for args, message in [
        ((X * with_nan[:, None], y, 1.5), "X holds NaN"),
        ((X, with_nan, 1.5), "[yB] holds NaN"),
        ((X, y, -1.5), "lengthscale must be"),
    ]:
        with pytest.raises(Exception, match=message):
            run(*args).block_until_ready()


@parametrize_entry_points
def test_one_column_duplicates_and_more_columns_than_rows(entry, float32):
    X, y = generate_problem(6, 9, float32)
    assert np.isfinite(entry(X.repeat(2, 0), y.repeat(2))).all()
    assert np.isfinite(entry(X[:, :1], y)).all()


@pytest.mark.parametrize("estimator", [KernelRidgeRegressor, CoefficientRegressor])
def test_estimators_keep_dtype_and_report_route(estimator, dtype):
    X, y = generate_problem(dtype=dtype)
    exact, low_rank = (estimator(K, 1e-3, centers=c).fit(X, y) for c in ("auto", 9))
    assert exact.predict(X).dtype == dtype
    assert (exact.route_, low_rank.route_) == ("exact", "9 centers")


@given(seed=seeds, memory=st.sampled_from([2**12, 2**18, 2**20, 2**30]))
def test_result_is_independent_of_memory_budget(seed, memory):
    X, y = generate_problem(150, seed=seed)
    assert_close(kj.matvec(K, X, X, y, memory=memory), kj.gram(K, X) @ y, 1e-12)
    assert_close(
        FITS["ridge"](K, X, y, solver="cg", memory=memory)(X), FITS["ridge"](K, X, y)(X), 1e-8
    )


@pytest.mark.parametrize("name", ["ridge", "coefficient"])
def test_direct_and_cg_agree_at_size_threshold(name):
    X, y = generate_problem(CPU_PROFILE.max_direct_size + 1)

    def run(n):
        def loss(k):
            f = FITS[name](k, X[:n], y[:n], weights=np.arange(n) < CPU_PROFILE.max_direct_size)
            return jnp.sin(f(X[:50] + 0.1)).sum(), f.info.steps

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(K)

    ((below, few), slope_below), ((above, more), slope_above) = map(
        run, [CPU_PROFILE.max_direct_size, CPU_PROFILE.max_direct_size + 1]
    )
    assert above == pytest.approx(float(below), rel=1e-8) and few <= 1 <= more
    assert slope_above.lengthscale == pytest.approx(float(slope_below.lengthscale), rel=1e-6)


def test_integer_and_float_arguments_agree():
    X, y = generate_problem()
    run = lambda five: kj.fit_ridge(
        five * kj.Gaussian(five) + kj.Polynomial(five, five),
        X,
        y,
        five,
        max_steps=five,
        centers=five,
        tol=0,
    )(X)
    np.testing.assert_array_equal(run(5), run(5.0))


@parametrize_fits_with_slow_marker
def test_tiny_and_zero_cotangents(fit, dtype):
    X, y = generate_problem(dtype=dtype)
    compute_vjp = jax.jit(lambda c: jax.vjp(lambda y: fit(K, X, y)(X), y)[1](c * y)[0])
    assert_close(compute_vjp(1e-25) * 1e25, compute_vjp(1.0), select_by_dtype(dtype, 1e-2, 1e-8))
    assert not compute_vjp(0.0).any()


@parametrize_fits
@pytest.mark.parametrize("method", ["__call__", "gradient"])
def test_prediction_memory_is_linear(fit, method, float32):
    f, T = fit(K, *generate_problem(dtype=float32)), jax.ShapeDtypeStruct((10**6, 3), float32)
    memory = jax.jit(getattr(f, method)).lower(T).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 12 * T.size * 4


@pytest.mark.parametrize(
    "request_",
    [
        lambda X, y: kj.gram(K, X),
        lambda X, y: FITS["ridge"](K, X, y, solver="direct"),
        lambda X, y: FITS["coefficient"](K, X, y, solver="direct"),
        lambda X, y: kj.validation_loss(kj.fit_ridge, K, X, y, cv="loo", lam=0.1),
    ],
)
def test_memory_error_reports_size_and_alternative(request_):
    with pytest.raises(MemoryError, match=r"needs [\d.e+]+ GiB.* Use .*memory="):
        request_(*generate_problem(100_000))
