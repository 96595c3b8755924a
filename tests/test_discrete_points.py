"""Kernels that take integer or boolean points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kernels_jax as kj
from kernels_jax.sklearn import KernelRidgeRegressor

from .reference import assert_close, compute_gaussian

RNG = np.random.default_rng(0)
BITS, IDS = RNG.random((30, 16)) < 0.4, RNG.integers(0, 7, 30)
TABLE, Y = RNG.normal(size=(7, 2)), RNG.normal(size=30)


def compute_tanimoto(x, z):
    return (x & z).sum() / (x | z).sum()


class Tanimoto(kj.Kernel):
    point_dtype = bool

    def __call__(self, x, z):
        return compute_tanimoto(x, z)


def create_embedding(table):
    return kj.Mapped(kj.Gaussian(), lambda table, i: table[i[0]], table, point_dtype=int)


BATCHED = kj.Batched(lambda X, Z: (X[:, None] & Z[None]).sum(2), point_dtype=bool)
JACCARD = 1 - cdist(BITS, BITS, "jaccard")
CASES = {
    "function": (kj.Function(compute_tanimoto, point_dtype=bool), BITS, JACCARD),
    "sum": (
        Tanimoto() + kj.Gaussian(3.0),
        BITS,
        JACCARD + compute_gaussian(1.0 * BITS, 1.0 * BITS, 3),
    ),
    "batched": (BATCHED, BITS, 1.0 * BITS @ BITS.T),
    "embedding": (create_embedding(TABLE), IDS, compute_gaussian(TABLE[IDS], TABLE[IDS])),
}


@pytest.mark.parametrize("name", CASES)
def test_fit_matches_dense_solution_and_is_saved(name, tmp_path):
    kernel, X, K = CASES[name]
    assert_close(kj.matvec(kernel, X, X, Y), K @ Y, 1e-12)
    kj.save(tmp_path / "fit.kj", kj.fit_ridge(kernel, X, Y, 0.1))
    expected = K @ np.linalg.solve(K + 3 * np.eye(30), Y)
    assert_close(kj.load(tmp_path / "fit.kj", kernel)(X), expected, 1e-10)


def test_estimator_does_not_standardise_the_points():
    estimator = KernelRidgeRegressor(Tanimoto(), 0.1, fit_intercept=False).fit(BITS, Y)
    expected = JACCARD @ np.linalg.solve(JACCARD + 3 * np.eye(30), Y)
    assert_close(estimator.predict(BITS), expected, 1e-8)


def test_centers():
    C = JACCARD[:, :5]
    expected = C @ np.linalg.solve(C.T @ C + 3 * C[:5], C.T @ Y)
    assert_close(kj.fit_ridge(Tanimoto(), BITS, Y, 0.1, centers=BITS[:5])(BITS), expected, 1e-6)


def test_gradient_in_the_embedding():
    def compute_dense(table):
        K = jnp.exp(-jnp.square(table[IDS][:, None] - table[IDS][None]).sum(2) / 2)
        return Y @ jnp.linalg.solve(K + 3 * jnp.eye(30), Y)

    compute = lambda table: Y @ kj.fit_ridge(create_embedding(table), IDS, Y, 0.1).coef
    assert_close(jax.jit(jax.grad(compute))(TABLE), jax.jit(jax.grad(compute_dense))(TABLE), 1e-8)


@pytest.mark.slow
def test_tune_learns_the_embedding():
    y = np.sin(IDS) + 0.05 * Y
    tuned = kj.tune(kj.fit_ridge, create_embedding(TABLE), IDS, y, steps=5)
    assert not np.allclose(tuned.model.kernel.network, TABLE)
    assert np.abs(tuned.model(IDS) - np.sin(IDS)).max() < 0.2


def test_points_are_floats_by_default():
    K = kj.gram(lambda x, z: (x - z).sum(), np.uint8([1, 3]))
    np.testing.assert_array_equal(K, [[0, -2], [2, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kj.gram(create_embedding(TABLE), [0.5]), "holds 0.5"),
        (lambda: kj.gram(create_embedding(TABLE), [2**24 + 1]), "holds 16777217"),
        (lambda: kj.SamplingOperator(Tanimoto(), BITS).adjoint(Y)(2 * BITS), "from 0 to 1"),
        (lambda: kj.gram(lambda x, z: (x == z).all(), [0, 2**30, 2**30 + 1]), "equal in float32"),
        (lambda: kj.Function(compute_tanimoto, point_dtype=float), "point_dtype must be"),
        (lambda: kj.GradientOperator(create_embedding(TABLE), IDS), "differentiable"),
        (lambda: kj.GradientOperator(Tanimoto(), BITS), "differentiable"),
    ],
)
def test_invalid_use_raises(call, message, float32):
    with pytest.raises(ValueError, match=message):
        call()


def test_inexact_point_gives_nan_under_jit():
    K = jax.jit(kj.gram)(create_embedding(TABLE), np.array([1.0, 1.5]))
    np.testing.assert_array_equal(K, [[1, np.nan], [np.nan, np.nan]])
