import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as sk

import kernels_jax as kj

from .reference import (
    assert_close,
    compute_distances,
    compute_gaussian,
    generate_problem,
    select_by_dtype,
)

LENGTHSCALES = [0.7, 1.3, 2.0]


class Cauchy(kj.Radial):
    def profile(self, r2):
        return 1 / (1 + r2)


class CustomMatern(kj.Radial):
    def profile(self, r2):
        return (1 + jnp.sqrt(3 * r2)) * jnp.exp(-jnp.sqrt(3 * r2))


class CustomLaplace(kj.Radial):
    def profile(self, r2):
        return jnp.exp(-jnp.sqrt(r2))


def compute_periodic(X, Z):
    return np.prod(
        [sk.ExpSineSquared(LENGTHSCALES[a], 2.5)(X[:, [a]], Z[:, [a]]) for a in range(3)], 0
    )


CASES = {
    "gaussian": (lambda: kj.Gaussian(LENGTHSCALES), sk.RBF(LENGTHSCALES)),
    "matern12": (lambda: kj.Matern12(LENGTHSCALES), sk.Matern(LENGTHSCALES, nu=0.5)),
    "matern32": (lambda: kj.Matern32(2), sk.Matern(2, nu=1.5)),
    "matern52": (lambda: kj.Matern52(LENGTHSCALES), sk.Matern(LENGTHSCALES, nu=2.5)),
    "rational": (lambda: kj.RationalQuadratic(1.5, 0.7), sk.RationalQuadratic(1.5, 0.7)),
    "periodic": (lambda: kj.Periodic(LENGTHSCALES, 2.5), compute_periodic),
    "polynomial": (lambda: kj.Polynomial(3, 0.5), lambda X, Z: (X @ Z.T + 0.5) ** 3),
    "tanh": (lambda: kj.Tanh(0.3, -1), lambda X, Z: np.tanh(0.3 * X @ Z.T - 1)),
    "truncated": (
        lambda: kj.TruncatedL1(4),
        lambda X, Z: np.maximum(1 - cdist(X, Z, "cityblock") / 4, 0),
    ),
    "algebra": (
        lambda: 1 + np.float64(2) * kj.Gaussian() * kj.Linear() - kj.Gaussian(2) / 4,
        lambda X, Z: 1 + 2 * compute_gaussian(X, Z) * (X @ Z.T) - compute_gaussian(X, Z, 2) / 4,
    ),
    "custom_profile": (lambda: Cauchy(2.0), lambda X, Z: 1 / (1 + compute_distances(X, Z, 2) ** 2)),
    "custom_cusp": (lambda: CustomLaplace(), lambda X, Z: np.exp(-compute_distances(X, Z))),
    "plain": (
        lambda: kj.Linear() + (lambda x, z: x[0] * z[1]),
        lambda X, Z: X @ Z.T + np.outer(X[:, 0], Z[:, 1]),
    ),
    "function": (
        lambda: kj.Function(lambda p, x, z: p["a"] * x @ z, {"a": 2}),
        lambda X, Z: 2 * X @ Z.T,
    ),
    "batched": (lambda: kj.Batched(lambda X, Z: jnp.cos(X @ Z.T)), lambda X, Z: np.cos(X @ Z.T)),
    "mapped": (
        lambda: kj.Mapped(kj.Gaussian(), jnp.sin),
        lambda X, Z: compute_gaussian(np.sin(X), np.sin(Z)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name, dtype):
    build, expected = CASES[name]
    X = generate_problem(12, dtype=dtype)[0]
    K, K_expected = kj.gram(build(), X, X[:7]), expected(np.float64(X), np.float64(X[:7]))
    assert K.dtype == dtype
    assert_close(K, K_expected, select_by_dtype(dtype, 3e-6, 1e-13))
    pair = jax.jit(lambda k: k(X[8], X[2]))(build())
    assert pair == pytest.approx(K_expected[8, 2], abs=select_by_dtype(dtype, 1e-5, 1e-12))


@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [(kj.Matern32, 3), (kj.Matern52, 5 / 3), (CustomMatern, 3), (Cauchy, 2)],
)
def test_mixed_derivative_at_equal_points(kernel, curvature, dtype):
    X = generate_problem(5, dtype=dtype)[0]
    tol = select_by_dtype(dtype, 1e-5, 1e-12)
    hessian = jax.jit(jax.jacfwd(jax.grad(kernel(2.0)), 1))(X[0], X[0])
    assert_close(hessian, curvature / 4 * np.eye(3), tol)
    mixed = kj.derivative(kj.derivative(kernel(2.0), 1), 1, argnum=1)
    assert_close(np.diag(kj.gram(mixed, X)), np.full(5, curvature / 4), tol)


@pytest.mark.parametrize("name", ["matern32", "periodic", "algebra", "plain", "mapped"])
@pytest.mark.parametrize("argnum", [0, 1])
def test_derivative_matches_differences(name, argnum):
    build, expected = CASES[name]
    X, Z, h = generate_problem(6)[0], generate_problem(4, seed=1)[0], 1e-6 * np.eye(3)[1]
    shifted = [expected(X + s * h * (1 - argnum), Z + s * h * argnum) for s in (1, -1)]
    k = kj.derivative(build(), 1, argnum)
    assert_close(kj.gram(k, X, Z), (shifted[0] - shifted[1]) / 2e-6, 1e-7)
    assert k(X[1], Z[2]) == pytest.approx((shifted[0] - shifted[1])[1, 2] / 2e-6, abs=1e-7)


@pytest.mark.parametrize("d", [1, 4, 30])
def test_long_series_far_from_the_origin(d, float32):
    X = (1e4 + np.arange(300)[:, None] // 3 * 100 + generate_problem(300, d)[0] / d).astype(float32)
    assert_close(kj.gram(kj.Gaussian(0.7), X), compute_gaussian(X, X, 0.7), 1e-6)


def test_points_with_several_axes():
    X = generate_problem(6, 6)[0]
    K = kj.gram(kj.Gaussian(LENGTHSCALES), X.reshape(6, 2, 3))
    assert_close(K, compute_gaussian(X, X, np.tile(LENGTHSCALES, 2)), 1e-13)


def test_network_arrays_are_leaves():
    X, mlp = generate_problem(6)[0], eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    k, U = kj.Mapped(kj.Gaussian(), mlp), jax.vmap(mlp)(X)
    assert_close(jax.jit(kj.gram)(k, X), compute_gaussian(U, U), 1e-12)
    grads = jax.grad(lambda k: kj.gram(k, X).sum())(k)
    assert np.abs(grads.network.layers[0].weight).max() > 0


def test_plain_function_reads_current_globals():
    X, state = generate_problem(4)[0], {"number": 1.0, "array": np.ones(3)}
    k = lambda x, z: state["number"] * (state["array"] * x) @ z
    kj.gram(k, X)
    state["number"] = 2.0
    assert_close(kj.gram(k, X), 2 * X @ X.T, 1e-13)
    state["array"] = np.full(3, 3.0)
    assert_close(kj.gram(k, X), 6 * X @ X.T, 1e-13)


def compute_relu_product(x, z):
    return jax.nn.relu(x) @ jax.nn.relu(z)


def test_fit_with_a_plain_function_pickles():
    X, y = generate_problem(8)
    f = kj.fit_ridge(compute_relu_product, X, y, 0.1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(f))(X), f(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kj.Gaussian(0), "lengthscale must be"),
        (lambda: kj.Periodic(period=[1, -1]), "period must be"),
        (lambda: kj.Polynomial(1.5), "degree"),
        (lambda: kj.gram(kj.Gaussian([1, 2]), np.ones((2, 3))), "lengthscale has shape"),
        (lambda: kj.gram(lambda x, z: x * z, np.ones((2, 3))), "one number"),
        (lambda: kj.gram(kj.Gaussian, np.ones((2, 3))), "kernel must be"),
        (lambda: kj.gram(kj.derivative(kj.Linear(), 3), np.ones((2, 3))), "not a coordinate"),
    ],
)
def test_invalid_kernel_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("fn", "radial"),
    [
        (lambda p, x, z: jnp.exp(jnp.sum(-p[0] * (x - z) ** 2)), True),
        (lambda p, x, z: p[1] / (1 + jnp.square((z - x) / (p - 2)).sum()), True),
        (lambda p, x, z: jnp.exp(-jnp.linalg.norm(x - z) / p[0]), True),
        (lambda p, x, z: jax.nn.relu(9 - (d := x - z) @ d) ** 3 * p[0], True),
        (lambda p, x, z: jnp.exp(-jnp.sum((x - z) ** 2)) * x[0] * p[0], False),
        (lambda p, x, z: jnp.exp(-jnp.sum((x - z) ** 4) * p[0]), False),
        (lambda p, x, z: jnp.exp(-jnp.sum((x - z) ** 2 * (p - 1))), False),
        (lambda p, x, z: jnp.sum((x - z) ** 2) * jnp.sum(((x - z) / p) ** 2), False),
        (lambda p, x, z: jnp.tanh(((x - z) / p) @ (x - z)), False),
    ],
)
def test_plain_functions_that_are_radial_get_its_tiles(fn, radial):
    X, Z = np.random.default_rng(0).normal(size=(2, 9, 3))
    p, map_pairs = jnp.array([0.7, 1.2, 2.5]), lambda k: jax.vmap(jax.vmap(k, (None, 0)), (0, None))
    compute_gram = lambda p, Z: kj.gram(kj.Function(fn, p), X, Z)
    call_pairwise = lambda p, Z: map_pairs(lambda x, z: fn(p, x, z))(X, Z)
    assert kj.SamplingOperator(kj.Function(fn, p), X).kernel.symmetric == radial
    assert_close(compute_gram(p, X), call_pairwise(p, X), 1e-12)
    assert_close(jax.jacrev(compute_gram)(p, Z), jax.jacrev(call_pairwise)(p, Z), 1e-10)


@pytest.mark.parametrize("power", [1, 2])
def test_length_scale_inside_a_plain_function_stays_accurate(power, float32):
    rng = np.random.default_rng(0)
    X = np.float32(4 * rng.normal(size=(20, 4)).repeat(5, 0) + 0.05 * rng.normal(size=(100, 4)))
    K = kj.gram(lambda x, z: jnp.exp(-((jnp.sum((x - z) ** 2) / 0.02) ** power)), X)
    assert_close(K, np.exp(-((compute_distances(X, X) ** 2 / 0.02) ** power)), 1e-5)
