"""Fits to linear functionals, against dense float64 collocation, and the algebra of functions."""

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
    compute_operator_gram,
    generate_problem,
    select_by_dtype,
)

RNG = np.random.default_rng(0)
INTERIOR, TEST = RNG.uniform(0, 1, (2, 30, 2))
BOUNDARY = np.vstack([(t, s) for t in np.linspace(0, 1, 5) for s in (0, 1)] + [(0, 0.5), (1, 0.5)])


def evaluate(u, x):
    return u(x)


def apply_laplacian(u, x):
    return jnp.trace(jax.hessian(u)(x))


def apply_gradient(u, x):
    return jax.grad(u)(x)


def solve_densely(kernel, groups, lam, centers=None):
    """The values at TEST, for groups of (X, y, operator, weight)."""
    rows = [(X, operator) for X, _, operator, _ in groups]
    y = np.concatenate([np.ravel(y) for _, y, *_ in groups])
    w = np.concatenate([np.full(np.size(y), weight / len(X)) for X, y, _, weight in groups])
    span = rows if centers is None else [(centers, evaluate)]
    A = compute_operator_gram(kernel, rows, span)
    if centers is None:
        coef = np.linalg.solve(A + np.diag(lam / w), y)
    else:
        penalty = lam * compute_operator_gram(kernel, span, span)
        coef = np.linalg.solve(A.T @ (w[:, None] * A) + penalty, A.T @ (w * y))
    return compute_operator_gram(kernel, [(TEST, evaluate)], span) @ coef


def create_poisson_groups(dtype=np.float64):
    return [
        (dtype(BOUNDARY), dtype(BOUNDARY[:, 0] ** 2), evaluate, 1.0),
        (dtype(INTERIOR), dtype(np.sin(3 * INTERIOR[:, 1])), apply_laplacian, 0.1),
    ]


def fit(kernel, groups, lam, **options):
    groups = [kj.Observations(X, y, None if L is evaluate else L, w) for X, y, L, w in groups]
    return kj.fit_observations(kernel, groups, lam, **options)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (kj.Gaussian(0.5), {}),
        (kj.Gaussian(0.5), {"centers": INTERIOR[:12]}),
        pytest.param(kj.Gaussian(0.5), {"solver": "cg", "memory": 2**15}, marks=pytest.mark.slow),
        pytest.param(kj.Matern52(0.8), {}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_poisson_matches_dense_collocation(kernel, options):
    groups = create_poisson_groups()
    expected = solve_densely(kernel, groups, 1e-6, options.get("centers"))
    assert_close(fit(kernel, groups, 1e-6, **options)(TEST), expected, 1e-7)


@pytest.mark.slow
def test_poisson_in_float32():
    expected = solve_densely(kj.Matern52(0.8), create_poisson_groups(), 1e-4)
    with jax.enable_x64(False):
        f = fit(kj.Matern52(0.8), create_poisson_groups(np.float32), 1e-4)
        assert_close(f(TEST), expected, 1e-2)


@pytest.mark.slow
def test_vector_operators_and_several_outputs():
    shift = lambda u, x: u(x) - u(x + 0.3)
    values, slopes, steps = (
        RNG.normal(size=(12, 2)),
        RNG.normal(size=(30, 2, 2)),
        RNG.normal(size=(5, 2)),
    )
    create_groups = lambda t: [
        (BOUNDARY, values[:, t], evaluate, 1.0),
        (INTERIOR, slopes[:, t], apply_gradient, 0.5),
        (INTERIOR[:5], steps[:, t], shift, 2.0),
    ]
    f = fit(kj.Matern32(), create_groups(slice(None)), 1e-3)
    assert_close(f(TEST)[:, 1], solve_densely(kj.Matern32(), create_groups(1), 1e-3), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"centers": INTERIOR[:12]}])
def test_gradient_in_the_operator_the_kernel_and_the_points(options):
    def compute_loss(p):
        operator = lambda u, x: p[0] * apply_laplacian(u, x) + jnp.sin(p[1] * x[0]) * u(x)
        groups = [
            kj.Observations(BOUNDARY, 1.0),
            kj.Observations(p[2] * INTERIOR, TEST[:, 0], operator),
        ]
        return jnp.square(
            kj.fit_observations(kj.Gaussian(p[3]), groups, 1e-4, **options)(TEST)
        ).sum()

    p, compute_loss = np.array([0.7, 1.3, 0.9, 0.5]), jax.jit(compute_loss)
    expected = [(compute_loss(p + h) - compute_loss(p - h)) / 2e-5 for h in 1e-5 * np.eye(4)]
    np.testing.assert_allclose(jax.jit(jax.grad(compute_loss))(p), expected, rtol=1e-4)


@pytest.mark.parametrize("operator", [lambda u, x: jax.grad(jax.grad(u))(x), apply_laplacian])
def test_vector_of_points_takes_either_form_of_operator(operator, tmp_path):
    X = np.linspace(0, 1, 12)
    groups = [kj.Observations([0.0, 1.0], [0.0, 1.0]), kj.Observations(X, 6 * X, operator)]
    f = kj.fit_observations(kj.Gaussian(), groups, 1e-10)
    assert_close(f(X), X**3, 1e-4)
    assert_close(f.gradient(X), 3 * X**2, 1e-3)
    kj.save(tmp_path / "fit.kj", f)
    np.testing.assert_array_equal(kj.load(tmp_path / "fit.kj")(X), f(X))


@pytest.mark.parametrize(
    ("kernel", "changes", "message"),
    [
        (kj.Matern32(), {}, "order 2 in x"),
        (kj.Tanh(), {}, "semi-definite"),
        (kj.Gaussian(), {"operator": lambda u, x: u(x) ** 2}, "linear in u"),
        (kj.Gaussian(), {"operator": lambda u, x: u(x) + 1}, "linear in u"),
        (kj.Gaussian(), {"operator": lambda u, x: 1e12 * u(x) + 1}, "linear in u"),
        (kj.Gaussian(), {"operator": lambda u, x: 1j * u(x)}, "returns a complex value"),
        (kj.Gaussian(), {"operator": lambda u, x: x[0]}, "does not depend on u"),
        (kj.Gaussian(), {"operator": lambda u, x: u(x[:1])}, "one point of shape"),
        (kj.Gaussian(), {"operator": lambda u, x: jax.lax.map(u, x[None]).sum()}, "inside a loop"),
        (kj.Gaussian(), {"operator": apply_gradient}, r"observations\[0\].y has shape"),
        (kj.Gaussian(), {"y": np.full(30, np.nan)}, r"observations\[0\].y holds NaN"),
        (kj.Gaussian(), {"weights": -1}, r"observations\[0\].weights must be"),
        (kj.Gaussian(), {"weights": 0}, "all observations are zero"),
    ],
)
def test_invalid_observations_are_named(kernel, changes, message):
    group = kj.Observations(INTERIOR, np.ones(30), apply_laplacian)._replace(**changes)
    with pytest.raises(ValueError, match=message):
        kj.fit_observations(kernel, group, 1e-3)


@pytest.mark.slow
def test_frames_are_matched_by_label():
    X, slopes, weights = INTERIOR[:6], TEST[:6], TEST[6:12]
    reverse = lambda array: pd.DataFrame(array[:, ::-1], columns=["b", "a"])
    frame = pd.DataFrame(X, columns=["a", "b"])
    values = kj.Observations(BOUNDARY, 1.0)
    f, expected = (
        kj.fit_observations(kj.Gaussian(), [values, *groups], 1e-2)
        for groups in (
            [
                kj.Observations(frame, 0.0),
                kj.Observations(reverse(X), reverse(slopes), apply_gradient, reverse(weights)),
            ],
            [kj.Observations(X, 0.0), kj.Observations(X, slopes, apply_gradient, weights)],
        )
    )
    assert_close(f(reverse(TEST)), expected(TEST), 1e-12)
    assert_close((expected + f)(reverse(TEST)), 2 * expected(TEST), 1e-12)
    groups = [kj.Observations(X, frame), kj.Observations(X, reverse(X))]
    outputs = kj.fit_observations(kj.Gaussian(), groups, 2e-2)(X)
    assert_close(outputs, kj.fit_ridge(kj.Gaussian(), X, X, 1e-2)(X), 1e-10)


@pytest.mark.slow
def test_observations_of_zero_weight_are_ignored():
    X, slopes, weights = INTERIOR[:6].copy(), TEST[:6].copy(), np.ones((6, 2))
    weights[0], weights[1, 0] = 0, 0

    def fit_gradients(**options):
        groups = [
            kj.Observations(X, slopes, apply_gradient, weights),
            kj.Observations(BOUNDARY + 100, 1.0, weights=0.0),
        ]
        return kj.fit_observations(kj.Gaussian(), groups, 1e-2, **options)

    expected = fit_gradients()
    assert_close(expected.derivative_norms(), expected.derivative_norms(X[1:]), 1e-12)
    assert set(np.asarray(fit_gradients(centers=5).centers[:, 0])) == set(X[1:, 0])
    X[0] = slopes[0] = slopes[1, 0] = np.nan
    assert_close(fit_gradients()(TEST), expected(TEST), 1e-12)


@pytest.mark.slow
def test_gradients_with_centers(dtype):
    slopes, y, Z = np.cos(INTERIOR), np.sin(INTERIOR).sum(1), INTERIOR[:8]
    with jax.enable_x64(True):
        groups = [(INTERIOR, y, evaluate, 1.0), (INTERIOR, slopes, apply_gradient, 0.5)]
        expected = solve_densely(kj.Gaussian(0.5), groups, 1e-4, Z)
    options = {"gradients": slopes, "gradient_weights": 0.5, "centers": Z}
    f = kj.fit_ridge(kj.Gaussian(0.5), INTERIOR, y, 1e-4, **options)
    assert_close(f(TEST), expected, select_by_dtype(dtype, 1e-3, 1e-8))


@pytest.mark.parametrize("unit", [1e-4, 1e4])
@pytest.mark.slow
def test_gradients_with_centers_do_not_depend_on_the_units_of_x(unit):
    def predict(unit):
        X = unit * INTERIOR
        options = {"gradients": np.cos(INTERIOR) / unit, "gradient_weights": unit**2}
        y, kernel = np.sin(INTERIOR).sum(1), kj.Gaussian(0.5 * unit)
        return kj.fit_ridge(kernel, X, y, 1e-4, centers=X[:20], **options)(unit * TEST)

    expected = np.asarray(predict(1.0))
    with jax.enable_x64(False):
        assert_close(predict(unit), expected, 1e-3)


@given(seed=st.integers(0, 2**31), factor=st.floats(-3, 3))
def test_norm_of_a_difference_of_mean_embeddings_is_the_mmd(seed, factor):
    X, Z = generate_problem(20, seed=seed)[0], generate_problem(30, seed=seed + 1)[0]
    f, g = (kj.SamplingOperator(kj.Gaussian(), P).adjoint(np.ones(len(P))) / len(P) for P in (X, Z))
    terms = (
        compute_gaussian(X, X).mean(),
        compute_gaussian(X, Z).mean(),
        compute_gaussian(Z, Z).mean(),
    )
    expected = np.sqrt(np.dot(terms, [1, -2 * factor, factor**2]))
    assert float((f - np.float64(factor) * g).rkhs_norm()) == pytest.approx(expected, rel=1e-10)


def test_sum_of_functions_with_different_terms():
    (X, y), kernel = generate_problem(10), kj.Matern52()
    f, g = kj.fit_ridge(kernel, X, y, 0.1), kj.GradientOperator(kernel, X[:4]).adjoint(X[4:8])
    assert_close(jax.jit(lambda f, g: sum([f, -g, 2 * f]))(f, g)(X), 3 * f(X) - g(X), 1e-12)
    other = kj.fit_ridge(kj.Matern52(2.0), X, y, 0.1)
    for combine in (f.__add__, f.inner):
        with pytest.raises(ValueError, match="same kernel"):
            combine(other)


@pytest.mark.slow
def test_stacks_of_functions_have_items_and_inner_products():
    X, y = generate_problem(10)
    fits = kj.path(kj.fit_ridge, kj.Gaussian(), X, y, lam=[0.1, 0.01])
    assert_close((fits + 2 * fits)[1](X), 3 * fits[1](X), 1e-12)
    assert_close(fits.inner(fits), fits.rkhs_norm() ** 2, 1e-12)
    assert_close(fits[0].inner(fits), fits.inner(fits[0]), 1e-12)
    with pytest.raises(ValueError, match="stacks must have one shape"):
        fits.inner(fits[:1])


def test_arithmetic_keeps_float64_while_x64_is_off():
    X = np.linspace(0, 1, 12, dtype=np.float32)
    f = kj.fit_ridge(kj.Gaussian(), np.float64(X), np.float64(np.sin(20 * X)), 1e-8)
    g = kj.fit_ridge(kj.Gaussian(), X, X, 0.1)
    expected_values, expected_product = f(X) / 3 - g(X), g.coef @ f(X)
    with jax.enable_x64(False):
        assert_close((f / 3 - g)(X), expected_values, 1e-6)
        assert_close(np.array([f.inner(g), g.inner(f)]), np.full(2, expected_product), 1e-6)
