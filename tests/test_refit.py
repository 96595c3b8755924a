"""The model of a selection against dense formulas, the library's solvers and scikit-learn."""

import jax
import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

import kernels_jax as kj
from kernels_jax._selection import families, laplace, refit
from kernels_jax._selection.covariances import CustomCovariance, DefaultCovariance

from .reference import assert_close

FAMILIES = ["gaussian", "binomial", "poisson", "multinomial"]
TIES, IS_INDICATOR = np.array([0, 1, 2, 2]), np.array([False, False, True, True])


def make_rows(family, row_count=40):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(row_count, 2)), np.eye(2)[rng.integers(2, size=row_count)]]
    latent = np.c_[np.sin(2 * X[:, 0]) + X[:, 2], X[:, 1], -X[:, 0]]
    Y = {
        "gaussian": latent[:, :2] + 0.3 * rng.normal(size=(row_count, 2)),
        "binomial": latent[:, :1] > rng.logistic(size=(row_count, 1)),
        "poisson": rng.poisson(np.exp(latent[:, :1])),
        "multinomial": np.eye(3)[(latent + rng.gumbel(size=latent.shape)).argmax(1)],
    }[family]
    return laplace.Rows(X, np.float64(Y), rng.uniform(0.5, 1.5, row_count))


def build_hessian(family, rows, latent):
    """Of the negative log-likelihood in the flattened latent values, by autodiff of kj.losses."""
    loss = families.create_loss(family, 3) or kj.losses.SquaredError()
    y = rows.Y.argmax(1) if family == "multinomial" else rows.Y
    factor = 0.5 if family == "gaussian" else 1
    total = lambda f: factor * (rows.weights @ loss.evaluate(f, y)).sum()
    value, hessian = jax.jit(lambda f: (total(f), jax.hessian(total)(f)))(latent)
    return float(value), np.reshape(hessian, (latent.size, latent.size))


@pytest.mark.parametrize("family", FAMILIES)
def test_mode_matches_scikit_learn_for_a_linear_kernel(family):
    X, Y, weights = rows = make_rows(family)
    options = {"fit_intercept": False, "tol": 1e-10}
    if family == "gaussian":
        expected = Ridge(1, **options).fit(X, Y, weights).predict(X)
    elif family == "poisson":
        expected = (
            PoissonRegressor(alpha=1 / weights.sum(), **options)
            .fit(X, Y[:, 0], weights)
            .predict(X)[:, None]
        )
    else:
        labels = Y.argmax(1) if family == "multinomial" else Y[:, 0]
        expected = (
            LogisticRegression(**options).fit(X, labels, weights).predict_proba(X)[:, -Y.shape[1] :]
        )
    mode = laplace.find_mode(family, X @ X.T, rows, 1)
    assert_close(families.compute_mean(family, X @ X.T @ mode.coef), expected, 1e-5)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_evidence_gradient_matches_differences(family):
    rows, covariance = make_rows(family), DefaultCovariance(TIES, IS_INDICATOR)
    logs, direction = covariance.get_initial_logs(), np.random.default_rng(1).normal(size=10)

    def find_exact_mode(K):
        return laplace.find_mode(
            family, K, rows, 1, K @ laplace.find_mode(family, K, rows, 1).coef
        ).coef

    def compute_evidence(logs):
        K = covariance.linearise(logs, rows.X)[0]
        coef = find_exact_mode(K)
        loss, W = build_hessian(family, rows, K @ coef)
        logdet = np.linalg.slogdet(np.eye(len(W)) + W @ np.kron(K, np.eye(coef.shape[1])))[1]
        return -loss - np.vdot(coef, K @ coef) / 2 - logdet / 2

    K, pull_back = covariance.linearise(logs, rows.X)
    coef = find_exact_mode(K)
    system = laplace.NewtonSystem(family, K, rows.weights, K @ coef)
    slope = pull_back(laplace.differentiate_evidence(system, coef)[0]) @ direction
    expected = (
        compute_evidence(logs + 1e-4 * direction) - compute_evidence(logs - 1e-4 * direction)
    ) / 2e-4
    assert slope == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_draws_have_the_posterior_covariance(family):
    rows = make_rows(family, 10)
    K = np.exp(-np.square(rows.X[:, None] - rows.X).sum(2) / 2)
    latent = K @ laplace.find_mode(family, K, rows, 1).coef
    draws = laplace.NewtonSystem(family, K, rows.weights, latent).draw_deviations(20_000)
    prior_precision = np.kron(np.linalg.inv(K), np.eye(latent.shape[1]))
    expected = np.linalg.inv(prior_precision + build_hessian(family, rows, latent)[1])
    actual = np.cov(np.tensordot(K, draws, 1).reshape(latent.size, -1))
    # Five standard errors of a variance from 20,000 draws.
    np.testing.assert_allclose(actual, expected, atol=0.05 * expected.max())


@pytest.mark.parametrize(
    "covariance",
    [
        DefaultCovariance(TIES, IS_INDICATOR),
        CustomCovariance(np.array([0, -1, 1, 1]), kj.Matern52()),
    ],
)
def test_covariance_matches_its_kernel(covariance):
    rng, X = np.random.default_rng(0), make_rows("gaussian").X
    logs, coef = rng.normal(-1, 0.5, len(covariance.get_initial_logs())), rng.normal(size=(40, 2))
    compute_gram = lambda logs: np.asarray(kj.gram(covariance.build_kernel(logs), X))
    (K, pull_back), direction = covariance.linearise(logs, X), rng.normal(size=len(logs))
    assert_close(K, compute_gram(logs), 1e-9)
    assert_close(covariance.expand(logs, X, coef)(X), K @ coef, 1e-9)
    change = compute_gram(logs + 1e-5 * direction) - compute_gram(logs - 1e-5 * direction)
    expected = np.vdot(coef @ coef.T, change) / 2e-5
    assert pull_back(coef @ coef.T) @ direction == pytest.approx(expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_dense_fit_matches_fit_ridge(family, monkeypatch):
    rows, covariance = make_rows(family, 60), DefaultCovariance(TIES, IS_INDICATOR)
    shape = rows.Y.shape[1:] if rows.Y.shape[1] > 1 else ()
    splits, results = [(np.arange(50), np.arange(50, 60))], []
    for max_rows in (1000, 0):
        monkeypatch.setattr(refit, "MAX_DENSE_ROWS", max_rows)
        model = refit.KernelRefit.from_rows(covariance, family, rows, shape, np.dtype(float))
        means = families.compute_mean(family, np.asarray(model.fit(rows.X + 0.1)))
        assert_close(model.predict(rows.X + 0.1), means.reshape(rows.Y.shape), 1e-8)
        results.append(np.vstack([model.predict(rows.X), model.predict_held_out(splits)]))
    assert_close(*results, 1e-3)


def test_deviances_match_scikit_learn():
    rng = np.random.default_rng(0)
    probabilities, counts = rng.dirichlet(np.ones(3), 40), make_rows("poisson").Y
    for family, mean in [("binomial", probabilities[:, :1]), ("multinomial", probabilities)]:
        Y = make_rows(family).Y
        expected = 2 * metrics.log_loss(Y, mean)
        assert families.compute_deviance(family, Y, mean).mean() == pytest.approx(expected)
    expected = metrics.mean_poisson_deviance(counts[:, 0], probabilities[:, 0])
    assert families.compute_deviance(
        "poisson", counts, probabilities[:, :1]
    ).mean() == pytest.approx(expected)
