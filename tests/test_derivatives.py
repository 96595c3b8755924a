"""Derivatives through fits, against finite differences and dense autodiff."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kernels_jax as kj

from .reference import assert_close, generate_problem, select_by_dtype
from .test_inputs import FITS, parametrize_fits, parametrize_fits_with_slow_marker

X, y = generate_problem(24)
NEW = np.vstack([X[:3], generate_problem(4, seed=1)[0]])
ARGUMENTS = {
    "X": X,
    "y": y,
    "weights": np.linspace(0.5, 2, 24),
    "ell": np.array([1.5, 2.0, 2.5]),
    "strength": np.array(1.0),
    "other": np.array(1.0),
}


def fit_ridge(p, kernel=kj.Matern32, **options):
    return kj.fit_ridge(kernel(p["ell"]), p["X"], p["y"], 1e-3 * p["strength"], **options)


def fit_ridge_with_gradients(p, **options):
    return fit_ridge(
        p, kj.Matern52, gradients=p["other"] * X, gradient_weights=0.1 * p["other"], **options
    )


def fit_coefficient(p, **options):
    kernel = lambda x, z: jnp.tanh((x / p["ell"]) @ z - p["other"] * x[0])
    return kj.fit_coefficient(kernel, p["X"], p["y"], 1e-5 * p["strength"], **options)


def fit_derivative_penalty(p, **options):
    tau, nu = 0.36 * p["strength"], 0.02 * p["other"]
    return kj.fit_derivative_penalty(kj.Matern52(p["ell"]), p["X"], p["y"], tau, nu, **options)


def fit_polynomial_penalty(p, **options):
    kernel = kj.Polynomial(2, lengthscale=p["ell"])
    tau, nu = 0.3 * p["strength"], 0.1 * p["other"]
    return kj.fit_derivative_penalty(kernel, p["X"], p["y"], tau, nu, **options)


@pytest.mark.parametrize("fit", [fit_derivative_penalty, fit_polynomial_penalty])
@pytest.mark.slow
def test_cases_have_selected_and_unselected_variables(fit):
    norms = fit(ARGUMENTS, weights=ARGUMENTS["weights"]).derivative_norms()
    assert norms.min() < 1e-8 and norms.max() > 1e-2


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (fit_ridge, {}),
        (fit_ridge, {"solver": "cg"}),
        pytest.param(fit_ridge_with_gradients, {}, marks=pytest.mark.slow),
        (fit_coefficient, {}),
        (fit_coefficient, {"solver": "cg"}),
        pytest.param(fit_derivative_penalty, {}, marks=pytest.mark.slow),
        (fit_polynomial_penalty, {}),
        pytest.param(fit_polynomial_penalty, {"memory": 2**16}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_every_argument_forward_and_reverse(fit, options):
    def loss(p, **extra):
        return jnp.sin(fit(p, weights=p["weights"], **options, **extra)(NEW)).sum()

    gradient = jax.jit(jax.grad(loss))(ARGUMENTS)
    forward = jax.jit(lambda t: jax.jvp(loss, (ARGUMENTS,), (t,))[1])
    exact = functools.partial(loss, tol=1e-14, throw=False)
    for name, value in ARGUMENTS.items():
        tangent = jax.tree.map(np.zeros_like, ARGUMENTS)
        tangent[name] = np.random.default_rng(0).normal(size=value.shape)
        ends = [exact({**ARGUMENTS, name: value + h * tangent[name]}) for h in (1e-4, -1e-4)]
        expected = pytest.approx(float(ends[0] - ends[1]) / 2e-4, rel=1e-5, abs=1e-8)
        assert np.vdot(gradient[name], tangent[name]) == expected, name
        assert float(forward(tangent)) == expected, name


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.slow
def test_hessian_and_zero_weights_match_dense_autodiff(squared):
    start = {"ell": 1.5, "lam": 1e-3, "w": np.arange(24.0) % 3}
    flat, unravel = ravel_pytree(start)

    def dense(p):
        K, w = jnp.exp(-((X[:, None] - X[None]) ** 2).sum(2) / (2 * p["ell"] ** 2)), p["w"]
        P, shift = (w[:, None] * K, w.sum()) if squared else (jnp.eye(24), 1)
        return K @ jnp.linalg.solve(
            P @ (w[:, None] * K) + p["lam"] * w.sum() * shift * jnp.eye(24), P @ (w * y)
        )

    def predict_with_library(p):
        fit = kj.fit_coefficient if squared else kj.fit_ridge
        return fit(kj.Gaussian(p["ell"]), X, y, p["lam"], weights=p["w"], memory=2**12)(X)

    def hessian(outer, predict):
        return jax.jit(outer(jax.grad(lambda v: jnp.sin(predict(unravel(v))).sum())))(flat)

    expected = hessian(jax.jacfwd, dense)
    for outer in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(
            hessian(outer, predict_with_library), expected, rtol=1e-5, atol=1e-7
        )


@pytest.mark.slow
def test_second_derivative_of_the_derivative_penalty():
    def loss(s):
        return jnp.sin(fit_polynomial_penalty({**ARGUMENTS, "strength": s})(NEW)).sum()

    slope = jax.jit(jax.grad(loss))
    expected = float(slope(1.001) - slope(0.999)) / 0.002
    assert float(jax.jit(jax.hessian(loss))(1.0)) == pytest.approx(expected, rel=1e-4)


@parametrize_fits_with_slow_marker
@pytest.mark.slow
def test_tiny_and_zero_cotangents(fit, dtype):
    points = X.astype(dtype)
    predict = lambda ell: fit(kj.Gaussian(ell), points, y.astype(dtype))(points)
    compute_vjp = jax.jit(lambda c: jax.vjp(predict, dtype(1.5))[1](c * y.astype(dtype))[0])
    assert float(compute_vjp(1e-20)) * 1e20 == pytest.approx(
        float(compute_vjp(1.0)), rel=select_by_dtype(dtype, 1e-2, 1e-7)
    )
    assert compute_vjp(0.0) == 0


@pytest.mark.slow
def test_failure_of_the_derivative_alone_is_reported():
    X, y = generate_problem(100)

    def loss(y, throw):
        # With y = 0 the fit needs no steps, but its derivative does.
        options = {"memory": 2**16, "max_steps": 2, "throw": throw}
        return FITS["ridge"](kj.Gaussian(), X, y, **options)(X).sum()

    assert np.isnan(jax.grad(loss)(0 * y, False)).all()
    with pytest.raises(Exception, match="derivative of this fit"):
        jax.jit(jax.grad(loss), static_argnums=1)(0 * y, True).block_until_ready()


def test_bad_input_is_reported_when_only_the_gradient_is_used():
    loss = lambda y, lam: kj.fit_ridge(kj.Gaussian(0.1), X, y, lam).coef.sum()
    with pytest.raises(Exception, match=r"lam must|derivative of this fit"):
        jax.jit(jax.grad(loss))(y, 0.0).block_until_ready()


def test_derivative_inside_scan_and_vmap():
    loss = lambda ell: kj.solve(kj.Gaussian(ell), X, kj.matvec(kj.Gaussian(ell), X, X, y), 0.1) @ y
    scanned = lambda ell: jax.lax.scan(lambda c, s: (c + loss(s * ell), None), 0.0, jnp.ones(2))[0]
    expected = np.array([(loss(e + 1e-5) - loss(e - 1e-5)) / 1e-5 for e in (1.0, 2.0)])
    assert_close(jax.jit(jax.vmap(jax.grad(scanned)))(jnp.array([1.0, 2.0])), expected, 1e-6)


@parametrize_fits
@pytest.mark.slow
def test_memory_of_a_gradient_is_not_quadratic(fit):
    points = jax.ShapeDtypeStruct((30_000, 3), np.float32)
    loss = lambda k, X: fit(k, X, X[:, 0], memory=2**26)(X, memory=2**26).sum()
    compiled = jax.jit(jax.grad(loss)).lower(kj.Gaussian(), points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28
