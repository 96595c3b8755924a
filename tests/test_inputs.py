"""The table of inputs and failures in docs/failures.md, for each fit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernels_jax as kj

from .reference import (
    assert_close,
    compute_gaussian,
    generate_problem,
    select_by_dtype,
    solve_ridge,
)

FITS = {
    "ridge": functools.partial(kj.fit_ridge, lam=1e-3),
    "coefficient": functools.partial(kj.fit_coefficient, lam=1e-5),
    "derivative": functools.partial(kj.fit_derivative_penalty, tau=0.02, nu=0.1),
}
parametrize_fits = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
# For tests that compile several programs, which are largest for the derivative penalty.
parametrize_fits_with_slow_marker = pytest.mark.parametrize(
    "fit",
    [*list(FITS.values())[:2], pytest.param(FITS["derivative"], marks=pytest.mark.slow)],
    ids=FITS,
)
parametrize_definite_fits = pytest.mark.parametrize("fit", [FITS["ridge"], FITS["derivative"]])
K = kj.Gaussian(1.5)
seeds = st.integers(0, 2**31)


@parametrize_fits
def test_containers(fit):
    X, y = generate_problem()
    X = np.c_[X[:, 0] > 0, np.round(3 * X[:, 1]), X[:, 2]]
    frame = pd.DataFrame(X).astype({0: bool, 1: "Int64"})
    frozen = np.asfortranarray(X)
    frozen.flags.writeable = False
    expected = fit(K, X, y)(X)
    for a, b in [(X.tolist(), y.tolist()), (frame, pd.Series(y)), (frozen, jnp.asarray(y))]:
        np.testing.assert_array_equal(fit(K, a, b)(a), expected)


@parametrize_fits
def test_precision_follows_the_inputs(fit):
    for given_type, computed in [(np.float16, np.float32), (np.float32, np.float32), (int, float)]:
        X, y = generate_problem(dtype=given_type)
        assert fit(K, X, y)(X).dtype == computed


@pytest.mark.parametrize("name", FITS)
def test_scale_of_y(name, dtype):
    X, y = generate_problem(dtype=dtype)
    expected = FITS[name](K, X, y)(X)
    for c in (1e-8, 1e8):
        options = {"tau": 0.02 * c, "nu": 0.1 / c} if name == "derivative" else {}
        assert_close(
            FITS[name](K, X, c * y, **options)(X) / c, expected, select_by_dtype(dtype, 1e-3, 1e-9)
        )
    assert not FITS[name](K, X, 0 * y)(X).any()


@parametrize_fits
@given(seed=seeds, offset=st.floats(-1e4, 1e4))
def test_row_order_and_translation(fit, seed, offset):
    X, y = generate_problem(seed=seed)
    order = np.argsort(X[:, 0])
    assert_close(fit(K, X[order] + offset, y[order])(X + offset), fit(K, X, y)(X), 1e-6)


@parametrize_fits
@given(seed=seeds)
def test_weights_count_rows(fit, seed):
    X, y = generate_problem(seed=seed)
    w = np.random.default_rng(seed).multinomial(40, np.full(40, 1 / 40))
    weighted, repeated = fit(K, X, y, weights=w), fit(K, X.repeat(w, 0), y.repeat(w))
    assert_close(weighted(X), repeated(X), 1e-5)
    assert_close(weighted.derivative_norms(), repeated.derivative_norms(), 1e-5)


@parametrize_fits
@pytest.mark.slow
def test_constant_column_and_one_row(fit):
    X, y = generate_problem()
    padded = np.c_[X[:, :2], np.full(40, 7.0)]
    assert_close(fit(K, padded, y)(padded), fit(K, X[:, :2], y)(X[:, :2]), 1e-6)
    assert fit(K, X[:1], [2.0])(X[0]) == pytest.approx(2, rel=3e-3)


@parametrize_fits
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.where(np.arange(40)[:, None] == 7, np.nan, np.ones(3))}, "X holds NaN.*row 7"),
        ({"y": np.where(np.arange(40) > 4, np.inf, 0)}, "y holds NaN.*row 5"),
        ({"y": np.ones(39)}, "y has shape"),
        ({"y": None}, "y is None"),
        ({"X": np.ones((0, 3))}, "X has shape"),
        ({"X": pd.DataFrame({"a": np.ones(40), "{city}": "Oslo"})}, "text.*'{city}'"),
        ({"weights": -np.ones(40)}, "weights must be"),
        ({"weights": np.zeros(40)}, "weights are all zero"),
        ({"weights": np.ones(3)}, "weights must have shape"),
        ({"tol": -1}, "tol must be"),
        ({"max_steps": 0.5}, "max_steps must be"),
        ({"solver": "lu"}, "solver must be"),
    ],
)
def test_bad_input_is_named(fit, change, message):
    X, y = generate_problem()
    with pytest.raises(ValueError, match=message):
        fit(K, **{"X": X, "y": y, **change})


@pytest.mark.parametrize(
    ("name", "argument"), [("ridge", "lam"), ("coefficient", "lam"), ("derivative", "nu")]
)
@pytest.mark.slow
def test_bad_values_under_jit(name, argument):
    X, y = generate_problem()
    with pytest.raises(ValueError, match=f"{argument} must be"):
        FITS[name](K, X, y, **{argument: 0})
    run = jax.jit(lambda y, value: FITS[name](K, X, y, **{argument: value})(X))
    for args, message in [((y, -1.0), f"{argument} must be"), ((y * np.nan, 0.1), "y holds NaN")]:
        with pytest.raises(Exception, match=message):
            run(*args).block_until_ready()


@parametrize_fits
def test_prediction_input(fit):
    X, y = generate_problem()
    f, with_nan = fit(K, X, y), X.copy()
    with_nan[3, 1] = np.nan
    np.testing.assert_allclose(f(with_nan), np.where(np.arange(40) == 3, np.nan, f(X)))
    with pytest.raises(ValueError, match="X has shape"):
        f(X[:, :2])


@parametrize_fits
def test_unix_times_in_float32(fit, float32):
    frame = pd.DataFrame({"level": np.arange(40) / 7, "time": 1.7e9 + 10.0 * np.arange(40)})
    with pytest.raises(ValueError, match="Column 'time'"):
        fit(kj.Gaussian(50.0), frame, np.ones(40))


@parametrize_definite_fits
@pytest.mark.parametrize(
    "kernel",
    [
        kj.Tanh(),
        kj.Polynomial(2, -1.0),
        kj.Gaussian() - kj.Gaussian(3.0),
        lambda x, z: jnp.tanh(x @ z - 1),
        lambda x, z: jnp.exp(-jnp.sum((x - 0.9 * z) ** 2)),
    ],
)
def test_indefinite_kernels_raise(fit, kernel):
    with pytest.raises(ValueError, match="fit_coefficient"):
        fit(kernel, *generate_problem())


def evaluate_naive_matern(x, z):
    """The warped inputs keep it from being recognised as a radial kernel."""
    r = jnp.sqrt(jnp.maximum(jnp.sum((jnp.sinh(x) - jnp.sinh(z)) ** 2), 1e-30))
    return (1 + r) * jnp.exp(-r)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(kj.Matern12(), "twice differentiable"), (evaluate_naive_matern, "Radial")],
)
def test_nonsmooth_kernels_raise(kernel, message, dtype):
    with pytest.raises(ValueError, match=message):
        FITS["derivative"](kernel, *generate_problem(dtype=dtype))


@parametrize_fits_with_slow_marker
@pytest.mark.slow
def test_not_converged(fit):
    X, y = generate_problem(100)
    fit = functools.partial(fit, K, X, max_steps=2, memory=2**16)
    with pytest.raises(kj.ConvergenceError, match=r"after 2 steps.*max_steps"):
        fit(y)
    with pytest.raises(Exception, match="did not converge"):
        jax.jit(lambda y: fit(y)(X))(y).block_until_ready()
    assert not fit(y, throw=False).info.converged
    assert fit(y, tol=0).info.steps == 2


@pytest.mark.parametrize("solver", ["direct", "cg"])
def test_float32_accepts_stagnation_and_raises_on_nonconvergence(solver, float32):
    X, y = generate_problem(600, dtype=float32)
    G, fit = compute_gaussian(X, X, 1.5), functools.partial(kj.fit_ridge, K, X, y, solver=solver)
    assert_close(fit(1e-6)(X), G @ solve_ridge(G, y, 1e-6), 2e-3)
    with pytest.raises(kj.ConvergenceError):
        fit(1e-6, tol=1e-7)
    with pytest.raises(kj.ConvergenceError, match="float64"):
        fit(1e-12, max_steps=200)
