"""Gaussian processes against dense formulas in float64."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sklearn_kernels

import kernels_jax as kj

slow = pytest.mark.slow
rng = np.random.default_rng(0)
X, Z, CENTERS = (rng.normal(size=(count, 2)) for count in (90, 7, 12))
Y = np.stack([np.sin(2 * X[:, 0]), X[:, 0] * X[:, 1]], 1) + 0.2 * rng.normal(size=(90, 2))
NOISE = rng.uniform(0.02, 0.2, 90)
KERNEL = 1.5 * kj.Gaussian([0.7, 1.2])
# This budget limits the preconditioner's rank to 16, so that CG has to iterate.
ROUTES = {"direct": {}, "cg": {"solver": "cg", "memory": 2**14}, "centers": {"centers": CENTERS}}
every_route = pytest.mark.parametrize("route", ROUTES)


def mark_slow_except(*fast_routes):
    routes = [pytest.param(name, marks=() if name in fast_routes else slow) for name in ROUTES]
    return pytest.mark.parametrize("route", routes)


def fit(route, kernel=KERNEL, X=X, y=Y, noise=NOISE, **options):
    return kj.fit_gaussian_process(kernel, X, y, noise, **ROUTES[route] | options)


def compute_expected(route, kernel=KERNEL, X=X, y=Y, noise=NOISE, Z=Z):
    """The mean and covariance at Z and the likelihood. For centers, those of Titsias (2009)."""

    def k(A, B):
        differences = (A[:, None] - B[None]) / kernel.kernel.lengthscale.reshape(1, 1, -1)
        return kernel.scale * jnp.exp(-jnp.square(differences).sum(2) / 2)

    def q(A, B):
        if route != "centers":
            return k(A, B)
        return k(A, CENTERS) @ jnp.linalg.solve(k(CENTERS, CENTERS), k(CENTERS, B))

    noise, y = jnp.broadcast_to(noise, len(X)), y.reshape(len(X), -1)
    A = q(X, X) + jnp.diag(noise)
    weights = jnp.linalg.solve(A, q(X, Z)).T
    penalty = jnp.linalg.slogdet(2 * np.pi * A)[1] + (jnp.diag(k(X, X) - q(X, X)) / noise).sum()
    likelihood = -((y * jnp.linalg.solve(A, y)).sum() + y.shape[1] * penalty) / 2
    return weights @ y, k(Z, Z) - weights @ q(X, Z), likelihood


compute_expected = jax.jit(compute_expected, static_argnums=0)


def assert_matches(gp, route, expected):
    mean, covariance, likelihood = expected
    np.testing.assert_allclose(gp(Z).reshape(mean.shape), mean, atol=1e-7)
    np.testing.assert_allclose(gp.predict_variance(Z), np.diag(covariance), rtol=2e-6)
    # Three standard errors of the trace estimate, from 128 probes.
    atol = 0.01 * gp.y.size if route == "cg" else 1e-6
    np.testing.assert_allclose(gp.compute_log_marginal_likelihood(), likelihood, atol=atol)


def assert_close_in_norm(actual, expected, rtol):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) <= rtol * np.linalg.norm(b)


@every_route
@pytest.mark.slow
def test_posterior_matches_dense_formulas(route):
    gp, expected = fit(route), compute_expected(route)
    assert isinstance(gp, kj.Fit) and (gp.info.steps > 5) == (route == "cg")
    assert_matches(gp, route, expected)
    np.testing.assert_allclose(gp.predict_covariance(Z), expected[1], atol=1e-6)


@given(st.integers(0, 2**16), st.floats(0.2, 5), st.floats(1e-4, 10))
def test_posterior_matches_scikit_learn(seed, lengthscale, noise):
    X, y = np.split(np.random.default_rng(seed).normal(size=(30, 3)), [2], 1)
    gp = kj.fit_gaussian_process(kj.Matern32(lengthscale), X, y[:, 0], noise)
    kernel = sklearn_kernels.Matern(lengthscale, nu=1.5)
    peer = GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(X, y[:, 0])
    mean, deviation = peer.predict(Z, return_std=True)
    np.testing.assert_allclose(gp(Z), mean, rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(gp.predict_variance(Z), deviation**2, rtol=1e-6)
    expected = peer.log_marginal_likelihood_value_
    np.testing.assert_allclose(gp.compute_log_marginal_likelihood(), expected, rtol=1e-8)


@given(st.floats(1e-4, 0.5))
def test_matrix_free_variance_is_an_upper_bound_within_tol(tol):
    ratio = fit("cg").predict_variance(Z, tol=tol) / np.diag(compute_expected("cg")[1])
    assert (ratio >= 1 - 1e-9).all() and (ratio <= 1 / (1 - tol)).all()


@mark_slow_except("direct", "cg")
@pytest.mark.slow
def test_likelihood_gradient_matches_dense_autodiff(route):
    actual = lambda args: fit(route, *args).compute_log_marginal_likelihood(probe_count=4000)
    expected = lambda args: compute_expected(route, *args)[2]
    gradients = (jax.jit(jax.grad(fn))((KERNEL, X, Y, NOISE)) for fn in (actual, expected))
    assert_close_in_norm(*gradients, 0.1 if route == "cg" else 1e-6)


@mark_slow_except("direct")
@pytest.mark.slow
def test_variance_gradient_matches_dense_autodiff(route):
    def actual(args):
        gp = fit(route, args[0], args[1], Y, args[2])
        return gp.predict_variance(args[3]).sum() + gp.predict_covariance(args[3])[0].sum()

    def expected(args):
        covariance = compute_expected(route, args[0], args[1], Y, *args[2:])[1]
        return jnp.trace(covariance) + covariance[0].sum()

    gradients = (jax.jit(jax.grad(fn))((KERNEL, X, NOISE, Z)) for fn in (actual, expected))
    assert_close_in_norm(*gradients, 1e-3 if route == "cg" else 1e-6)


@slow
@every_route
def test_second_derivatives_match_dense_autodiff(route):
    def actual(p):
        gp = fit(route, p[0] * kj.Gaussian(p[1]), noise=p[2])
        likelihood = gp.compute_log_marginal_likelihood(probe_count=20_000)
        return likelihood, gp.predict_variance(p[3] * Z).sum()

    def expected(p):
        results = compute_expected(route, p[0] * kj.Gaussian(p[1]), noise=p[2], Z=p[3] * Z)
        return results[2], jnp.trace(results[1])

    hessians = (jax.jit(jax.hessian(fn))(np.array([1.5, 0.8, 0.1, 1])) for fn in (actual, expected))
    assert_close_in_norm(*hessians, 0.05 if route == "cg" else 1e-6)


@mark_slow_except("direct")
def test_weights_repeat_and_delete_rows(route):
    weights = np.resize([2, 0, 1], len(X))
    rows = np.repeat(np.arange(len(X)), weights)
    padded = (np.where(weights.reshape(-1, *[1] * (a.ndim - 1)), a, np.nan) for a in (X, Y, NOISE))
    gp = fit(route, KERNEL, *padded, weights=weights)
    assert_matches(gp, route, compute_expected(route, KERNEL, X[rows], Y[rows], NOISE[rows]))


@mark_slow_except("direct", "cg")
@pytest.mark.slow
def test_add_observations_matches_a_new_fit(route):
    first = fit(route, X=X[:80], y=Y[:80], noise=NOISE[:80])
    gp = first.add_observations(X[80:], Y[80:], noise_variance=NOISE[80:])
    assert_matches(gp, route, compute_expected(route))
    if route == "cg":
        old, new = (f.posterior.preconditioner.factor.blocks[0] for f in (first, gp))
        np.testing.assert_array_equal(new[:, :80], old)
        assert np.linalg.eigvalsh(kj.gram(KERNEL, X) - new.T @ new).min() > -1e-10


@slow
def test_add_observations_changes_route_and_accepts_one_point():
    gp = fit("direct", X=X[:20], y=Y[:20], noise=0.1)
    gp = gp.add_observations(X[20:89], Y[20:89], memory=2**14).add_observations(X[89], Y[89])
    assert gp.info.steps > 0 and gp.noise_variance.shape == ()
    assert_matches(gp, "cg", compute_expected("cg", noise=0.1))


@pytest.mark.slow
def test_add_observations_accepts_one_weight_zero_weights_and_no_rows():
    gp = fit("direct", noise=0.1)
    weighted = gp.add_observations(Z[0], Y[0], weights=2)
    expected = compute_expected("direct", X=np.r_[X, Z[[0, 0]]], y=np.r_[Y, Y[[0, 0]]], noise=0.1)
    assert_matches(weighted, "direct", expected)
    for padded in (
        gp.add_observations(Z[:1], np.full((1, 2), np.nan), weights=[0]),
        gp.add_observations(Z[:0], Y[:0]),
    ):
        np.testing.assert_allclose(padded(Z), gp(Z), atol=1e-9)
    with pytest.raises(ValueError, match="weights"):
        gp.add_observations(Z[0], Y[0], weights=-1)


def assert_samples_match_moments(gp, points, **options):
    values = gp.sample_functions(jax.random.key(0), 3000, **options)(points)
    covariance = gp.predict_covariance(points)
    deviations = np.sqrt(np.diag(covariance))
    scores = (values - gp(points)[None]) / deviations[None]
    # The standard errors are 0.02 to 0.03 for the samples, and about as much for the features.
    np.testing.assert_allclose(scores.mean(0), 0, atol=0.08)
    expected = covariance / np.outer(deviations, deviations)
    np.testing.assert_allclose(np.cov(scores.T), expected, atol=0.2)


@mark_slow_except("direct")
@pytest.mark.slow
def test_samples_have_the_posterior_moments(route):
    assert_samples_match_moments(fit(route, y=Y[:, 0]), Z)


@slow
@pytest.mark.parametrize(
    "kernel",
    [
        kj.Matern12(),
        kj.Matern32(3.0) + 2,
        kj.Matern52() * kj.Periodic(period=3.0) + kj.Linear(),
        kj.RationalQuadratic(alpha=0.7),
        kj.Mapped(kj.Polynomial(3), jnp.tanh),
    ],
)
def test_random_features_match_the_kernel(kernel):
    gp = kj.fit_gaussian_process(kernel, X, Y[:, 0], 1e-3)
    assert_samples_match_moments(gp, np.concatenate([Z, 4 * Z[:3]]))


@pytest.mark.slow
def test_custom_kernel_is_sampled_from_anchors():
    gp = kj.fit_gaussian_process(lambda x, z: 1 / (1 + jnp.sum((x - z) ** 2)), X, Y[:, 0], 0.1)
    with pytest.raises(ValueError, match="Pass anchors="):
        gp.sample_functions(jax.random.key(0), 2)
    assert_samples_match_moments(gp, Z, anchors=Z)


@pytest.mark.slow
def test_samples_are_consistent_differentiable_functions():
    samples = fit("direct").sample_functions(jax.random.key(1), 3, feature_count=64)
    assert samples(Z).shape == (3, len(Z), 2)
    np.testing.assert_allclose(samples(Z[4]), samples(Z)[:, 4], atol=1e-10)
    step = np.array([1e-6, 0])
    expected = (samples(Z[4] + step) - samples(Z[4] - step)) / 2e-6
    np.testing.assert_allclose(jax.jacrev(samples)(Z[4])[..., 0], expected, atol=1e-6)


@mark_slow_except("direct")
def test_files_omit_the_factor_and_restore_it(route, tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b"])
    gp = fit(route, X=frame)
    kj.save(tmp_path / "gp.kj", gp)
    assert (tmp_path / "gp.kj").stat().st_size < 8 * len(X) ** 2 / 3
    reordered = pd.DataFrame(Z[:, ::-1], columns=["b", "a"])
    for restored in kj.load(tmp_path / "gp.kj"), pickle.loads(pickle.dumps(gp)):
        np.testing.assert_array_equal(restored(reordered), gp(Z))
        np.testing.assert_allclose(
            restored.predict_variance(reordered), gp.predict_variance(Z), 2e-6
        )


@mark_slow_except()
def test_stack_from_vmap_matches_each_fit(route, tmp_path):
    noises = np.array([0.05, 0.3])
    kj.save(tmp_path / "stack.kj", jax.vmap(lambda noise: fit(route, noise=noise))(noises))
    stack = kj.load(tmp_path / "stack.kj")
    assert stack.sample_functions(jax.random.key(0), 3)(Z).shape == (2, 3, len(Z), 2)
    variances, likelihoods = stack.predict_variance(Z), stack.compute_log_marginal_likelihood()
    for index, noise in enumerate(noises):
        _, covariance, likelihood = compute_expected(route, noise=noise)
        np.testing.assert_allclose(variances[index], np.diag(covariance), rtol=2e-6)
        np.testing.assert_allclose(
            likelihoods[index], likelihood, atol=1.8 if route == "cg" else 1e-6
        )


@mark_slow_except()
def test_mesh_matches_one_device(route):
    def compute(kernel, **options):
        gp = fit(route, kernel, X[:80], Y[:80], 0.1, **options).add_observations(
            X[80:], Y[80:], **options
        )
        samples = gp.sample_functions(jax.random.key(0), 2, feature_count=32, **options)
        likelihood = gp.compute_log_marginal_likelihood(**options)
        return likelihood + gp.predict_variance(Z, **options).sum() + samples(Z, **options).sum()

    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    actual = jax.jit(jax.value_and_grad(lambda kernel: compute(kernel, mesh=mesh)))(KERNEL)
    assert_close_in_norm(actual, jax.jit(jax.value_and_grad(compute))(KERNEL), 1e-4)


@slow
@every_route
@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_float32_meets_its_bounds_at_any_scale(route, scale):
    expected = compute_expected(route, noise=0.01)
    gradient = jax.grad(lambda kernel: compute_expected(route, kernel, noise=0.01)[2])(KERNEL)
    expected, gradient = jax.device_get((expected, gradient.kernel.lengthscale))

    def compute(inner, signal, y, noise):
        gp = fit(route, signal * inner, np.float32(X), y, noise)
        return gp.compute_log_marginal_likelihood(probe_count=2000), gp.predict_variance(
            np.float32(Z)
        )

    with jax.enable_x64(False):
        arguments = KERNEL.kernel, 1.5 * scale**2, np.float32(scale * Y), 0.01 * scale**2
        (likelihood, variances), actual = jax.value_and_grad(compute, has_aux=True)(*arguments)
    assert variances.dtype == np.float32
    np.testing.assert_allclose(np.float64(variances) / scale**2, np.diag(expected[1]), rtol=0.02)
    assert abs(float(likelihood) + Y.size * np.log(scale) - expected[2]) < 0.005 * Y.size
    assert_close_in_norm(np.float64(actual.lengthscale), gradient, 0.1)


@slow
def test_float32_resolves_nearly_dependent_centers():
    X = np.random.default_rng(2).normal(size=(600, 2)).astype(np.float32)
    y = np.sin(X[:, 0])

    def compute(dtype):
        points = dtype(X)
        gp = kj.fit_gaussian_process(kj.Gaussian(1.5), points, dtype(y), 1e-3, centers=points[:100])
        return jax.device_get((gp.predict_variance(X), gp.compute_log_marginal_likelihood()))

    expected = compute(np.float64)
    with jax.enable_x64(False):
        actual = compute(np.float32)
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-3)
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-5)


def test_variance_is_nonnegative_and_isolates_nan(float32):
    points = np.linspace(0, 1, 12, dtype=float32)
    gp = kj.fit_gaussian_process(kj.Matern12(), points, points, 1e-12)
    variances = gp.predict_variance(np.r_[points, float32(np.nan)])
    assert (variances[:-1] >= 0).all() and (variances[:-1] < 1e-6).all() and np.isnan(variances[-1])


@pytest.mark.slow
def test_failures_raise_or_give_nan():
    with pytest.raises(kj.ConvergenceError, match="larger noise_variance"):
        fit("cg", max_steps=1)
    gp = fit("cg", max_steps=1, throw=False)
    assert not gp.info.converged and np.isnan(gp.predict_variance(Z)).all()
    variances = jax.jit(lambda noise: fit("direct", noise=noise).predict_variance(Z))
    with pytest.raises(Exception, match="noise_variance must be finite and greater than zero"):
        jax.block_until_ready(variances(-NOISE))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fit("direct", noise=0), ValueError, "noise_variance must be finite and greater"),
        (lambda: fit("direct", noise=NOISE[:2]), ValueError, r"noise_variance .* shape \(2,\)"),
        (lambda: fit("direct", kj.TruncatedL1()), ValueError, "fit_coefficient"),
        (lambda: fit("direct", solver="direct", memory=100), MemoryError, "solver='cg'"),
        (lambda: fit("direct").predict_covariance(X, memory=100), MemoryError, "predict_variance"),
        (lambda: fit("direct").predict_variance(Z, tol=0), ValueError, "tol must be"),
        (lambda: fit("direct").sample_functions(0, 2), TypeError, "key must be"),
        (lambda: fit("direct").add_observations(Z, Z), ValueError, "Pass noise_variance"),
        (lambda: fit("direct").add_observations(Z, Z[:, 0]), ValueError, "y must have shape"),
        (lambda: fit("direct").add_observations(Z, np.nan * Z), ValueError, "y holds NaN"),
        (lambda: kj.path(kj.fit_gaussian_process, KERNEL, X, Y), TypeError, "use fit_ridge"),
        (lambda: kj.tune(kj.fit_gaussian_process, KERNEL, X, Y, cv=3), ValueError, "Omit cv"),
    ],
)
def test_invalid_input_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("batch", [1000, pytest.param(45, marks=slow)])
@pytest.mark.slow
def test_tune_reaches_the_optimum_of_scikit_learn(batch):
    kernel = 1.0 * sklearn_kernels.RBF([1, 1]) + sklearn_kernels.WhiteKernel(0.1)
    best = GaussianProcessRegressor(kernel).fit(X, Y).log_marginal_likelihood_value_
    tuned = kj.tune(kj.fit_gaussian_process, KERNEL, X, Y, batch=batch, progress=False)
    likelihood = tuned.model.compute_log_marginal_likelihood()
    assert best - 0.5 < likelihood <= best + 1e-6
    np.testing.assert_allclose(tuned.history[-1], -likelihood / Y.size, atol=0.005)


def compute_tuned_likelihood(X_scale=1.0, y_scale=1.0, y_offset=0.0):
    """In the units of Y."""
    gp = kj.tune(
        kj.fit_gaussian_process, KERNEL, X_scale * X, y_scale * Y + y_offset, progress=False
    ).model
    return float(gp.compute_log_marginal_likelihood()) + Y.size * np.log(y_scale)


@pytest.mark.parametrize(
    ("X_scale", "y_scale"), [(1, 1e3), (1, 1e-4), (1e-2, 1), (np.array([[1e4, 1e-2]]), 1e5)]
)
def test_tune_does_not_depend_on_the_units_of_the_data(X_scale, y_scale):
    expected = compute_tuned_likelihood()
    assert compute_tuned_likelihood(X_scale, y_scale) == pytest.approx(expected, abs=0.5)


@slow
def test_tune_raises_if_the_mean_of_y_is_too_large_for_float32(float32):
    with pytest.raises(kj.ConvergenceError, match="Subtract the mean from y"):
        compute_tuned_likelihood(y_offset=1000)


@slow
@pytest.mark.parametrize("options", [{}, {"centers": 20}])
def test_tune_holds_the_noise_of_each_row_fixed(options):
    start = kj.fit_gaussian_process(KERNEL, X, Y, NOISE, **options)
    options = options | {"noise_variance": NOISE, "batch": 60, "steps": 20, "progress": False}
    gp = kj.tune(kj.fit_gaussian_process, KERNEL, X, Y, **options).model
    np.testing.assert_array_equal(gp.noise_variance, NOISE)
    assert gp.compute_log_marginal_likelihood() > start.compute_log_marginal_likelihood() + 5


@slow
def test_large_direct_fit_estimates_the_trace():
    X, y = np.split(np.random.default_rng(1).normal(size=(3001, 3)), [2], 1)

    def compute(parameters, solver):
        gp = kj.fit_gaussian_process(parameters[0], X, y, parameters[1], solver=solver)
        return gp.compute_log_marginal_likelihood()

    actual, expected = (jax.grad(compute)((KERNEL, 0.5), name) for name in ("auto", "direct"))
    assert actual[1] != expected[1]
    assert_close_in_norm(ravel_pytree(actual[0])[0], ravel_pytree(expected[0])[0], 0.1)
    assert_close_in_norm(actual[1], expected[1], 0.01)
