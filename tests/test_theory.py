"""The paper's statements, on a kernel whose spectrum is known, and the tools for testing them."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import kernels_jax as kj

from .reference import assert_close, generate_problem

FREQUENCIES = np.arange(1, 9)
SIGNED = (-1.0) ** FREQUENCIES / FREQUENCIES
SPECTRUM = SIGNED**2
TARGET = 1 / FREQUENCIES**1.5
GRID = (np.arange(64)[:, None] + 0.5) / 64


def evaluate_basis(X):
    """Orthonormal on [0, 1], and on the grid."""
    return np.sqrt(2) * np.cos(np.pi * X * FREQUENCIES)


def evaluate_indefinite_kernel(x, z):
    return jnp.sum(
        2 * SIGNED * jnp.cos(np.pi * FREQUENCIES * x[0]) * jnp.cos(np.pi * FREQUENCIES * z[0])
    )


def build_induced_kernel():
    return kj.Induced(evaluate_indefinite_kernel, GRID)


def test_spectrum_matches_known_eigenpairs():
    assert_close(
        kj.IntegralOperator(evaluate_indefinite_kernel, GRID).spectrum(8)[0], SIGNED, 1e-10
    )
    L = kj.IntegralOperator(build_induced_kernel(), GRID)
    values, functions = L.spectrum(3)
    assert_close(values, SPECTRUM[:3], 1e-10)
    assert_close(np.abs(functions(GRID + 0.003)), np.abs(evaluate_basis(GRID + 0.003)[:, :3]), 1e-8)
    assert_close(L(evaluate_basis(GRID)[:, 1])(GRID), evaluate_basis(GRID)[:, 1] / 4, 1e-10)


def test_induced_of_an_asymmetric_kernel():
    (X, y), U, k = (
        generate_problem(80),
        generate_problem(30, seed=1)[0],
        lambda x, z: jnp.tanh(x @ z - x[0]),
    )
    factor = np.tanh(X @ U.T - X[:, :1])
    K, kernel = factor @ factor.T / 30, kj.Induced(k, U)
    assert_close(kj.gram(kernel, X), K, 1e-12)
    assert_close(
        kj.solve(kernel, X, y, 0.1, memory=2**16), np.linalg.solve(K + 0.1 * np.eye(80), y), 1e-8
    )
    assert kj.check_kernel(k, X)[:2] == (False, False) and kj.check_kernel(kernel, X).positive


def test_operator_form_of_the_estimator():
    """(3.6), in an orthonormal basis of the Hilbert space."""
    X, y = kj.datasets.make_dependent(50, moments=3)
    S = evaluate_basis(X) * np.sqrt(SPECTRUM)
    T = S.T @ S / 50
    f = np.linalg.solve(1e-3 * np.eye(8) + T @ T, T @ S.T @ y / 50)
    assert_close(
        kj.fit_coefficient(build_induced_kernel(), X, y, 1e-3)(GRID),
        evaluate_basis(GRID) * np.sqrt(SPECTRUM) @ f,
        1e-9,
    )


@pytest.mark.parametrize("m", [50, 400])
def test_lemma_3_4(m):
    """The root mean square of ‖S*S/m − L‖, from the kernel's values alone."""
    squares = []
    for seed in range(20):
        X = kj.datasets.make_dependent(m, rate=0.3, seed=seed)[0]
        compute_mean_square = lambda A, B: np.mean(np.square(kj.gram(build_induced_kernel(), A, B)))
        squares.append(
            compute_mean_square(X, X) - 2 * compute_mean_square(X, GRID) + np.sum(SPECTRUM**2)
        )
    limit = 2 * SPECTRUM.sum() * np.sqrt((1 + 30 * np.exp(-0.3 * np.arange(1, m)).sum()) / m)
    assert limit / 30 < np.sqrt(np.mean(squares)) < limit


@pytest.mark.parametrize("lam", [1, 1e-2, 1e-4])
def test_proposition_4_1(lam):
    y, (X, noisy) = (
        evaluate_basis(GRID) @ TARGET,
        kj.datasets.make_dependent(50, lambda X: evaluate_basis(X) @ TARGET),
    )
    D = lambda lam: lam * np.sum(TARGET**2 / (lam + SPECTRUM))
    assert float(
        kj.theory.approximation_error(build_induced_kernel(), GRID, y, lam)
    ) == pytest.approx(D(lam))
    errors = kj.theory.error_split(
        kj.fit_coefficient(build_induced_kernel(), X, noisy, lam), GRID, y
    )
    assert float(errors.regularisation) == pytest.approx(
        np.linalg.norm(TARGET * lam / (lam + SPECTRUM**2))
    )
    a0 = max(np.sqrt(D(v) / v) for v in np.logspace(-12, 3))
    assert errors.regularisation <= 2 * a0 * lam**0.25
    assert errors.total <= errors.sample + errors.regularisation


@pytest.mark.parametrize(("beta", "p", "t"), [(1, 4, 0.5), (0.5, 3, 1.0), (0.5, 8, 4.0)])
def test_the_rate_is_that_of_the_minimised_bound(beta, p, t):
    mixing = np.arange(1.0, 1e6 + 1) ** -t
    compute_bound = lambda m: kj.theory.bound(m, kj.theory.schedule(m, beta, p, t), beta, p, mixing)
    # Terms of lower order make the bound fall faster at first.
    early, late = (
        np.log10(compute_bound(m) / compute_bound(10 * m)) - kj.theory.rate(beta, p, t)
        for m in (100, 10**5)
    )
    assert abs(late) < min(abs(early), 0.03)


def test_make_dependent_has_the_stated_mixing_drift_and_moments():
    draw_sequence = lambda **options: kj.datasets.make_dependent(
        200_000, lambda X: 0 * X[:, 0], noise=1, **options
    )
    compute_autocorrelation = lambda y, lag: np.corrcoef(y[lag:], y[:-lag])[0, 1]
    X, y = draw_sequence(rate=0.2)
    assert compute_autocorrelation(y, 5) == pytest.approx(np.exp(-1) / 2, abs=0.02)
    assert stats.kstest(X[::50, 0], "uniform").pvalue > 1e-3
    # One long draw rarely holds the long blocks, so count over many short ones.
    draws = (
        kj.datasets.make_dependent(21, d=6, mixing="polynomial", seed=s)[0] for s in range(3000)
    )
    same_block_fraction = np.mean(
        [np.abs((X[0] - X[20] + 0.5) % 1 - 0.5).max() < 0.12 for X in draws]
    )
    lengths = np.arange(1.0, 1e7)
    assert same_block_fraction == pytest.approx(
        (np.maximum(lengths - 20, 0) * lengths**-2.5).sum() / 2.612, abs=0.02
    )
    X = draw_sequence(mixing="independent", drift=1)[0]
    assert X[:5000].mean() == pytest.approx(2 / 3, abs=0.02) and X[-5000:].mean() == pytest.approx(
        0.5, abs=0.02
    )
    tail = np.sort(np.abs(draw_sequence(mixing="independent", moments=2)[1]))[-500:]
    assert 1 / np.mean(np.log(tail / tail[0])) == pytest.approx(2.1, abs=0.3)
