"""A float32 fit that reports convergence agrees with float64, and ordinary ones converge."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels_jax as kj

from . import reference

MAX_VALUE_ERROR, MAX_GRADIENT_ERROR = 0.01, 0.1
LENGTHSCALES, OFFSETS = (0.4, 1.0, 2.0, 5.0), (0, 300, 1000)


def generate_data(row_count):
    rng = np.random.default_rng(0)
    X, X_test = (rng.uniform(-2, 2, (n, 3)).astype("f4") for n in (row_count, 200))
    y, y_test = (np.sin(2 * P[:, 0]) + P[:, 1] * P[:, 2] / 2 for P in (X, X_test))
    y += 0.1 * rng.normal(size=row_count)
    return X, y, rng.integers(0, 4, row_count).astype("f4"), X_test, y_test


def compute_rms(x):
    return np.sqrt(np.mean(np.square(np.float64(x))))


def fit_derivative_penalty(kernel, X, y, lam, **options):
    return kj.fit_derivative_penalty(kernel, X, y, 0.02, lam / 0.02, **options)


# For each route: the fit, its options, the row count, ordinary values of λ, and smaller ones that
# float32 may refuse.
ROUTES = {
    "ridge-direct": (kj.fit_ridge, {"solver": "direct"}, 600, [1e-3, 1e-5, 1e-6], [1e-7, 1e-8]),
    "ridge-cg": (kj.fit_ridge, {"solver": "cg"}, 600, [1e-3, 1e-5, 1e-6], [1e-7, 1e-8]),
    "ridge-centers": (kj.fit_ridge, {"centers": 100}, 600, [1e-3, 1e-4], [1e-5, 1e-6, 1e-8]),
    "l2-direct": (kj.fit_coefficient, {}, 600, [1e-4, 1e-7, 1e-10], [1e-12]),
    "l2-cg": (kj.fit_coefficient, {"solver": "cg"}, 600, [1e-4, 1e-7, 1e-10], [1e-12]),
    "l2-centers": (kj.fit_coefficient, {"centers": 100}, 600, [1e-4, 1e-7, 1e-10], [1e-12]),
    "l1": (kj.fit_coefficient, {"q": 1}, 200, [1e-2, 1e-4], []),
    "l1.5": (kj.fit_coefficient, {"q": 1.5}, 200, [1e-3, 1e-5], []),
    "derivative": (fit_derivative_penalty, {}, 200, [1e-3, 1e-5], []),
    "derivative-centers": (fit_derivative_penalty, {"centers": 50}, 200, [1e-3, 1e-5], []),
}

# The exact gradient of this case is 0.004, at a nearly stationary point. Rounding the predictions
# changes it by up to 0.0008, depending on the processor.
KNOWN_GRADIENT_MISSES = {"l2-centers": {(5.0, 1e-12, 0)}}


def run_sweep(route):
    """For each case: whether it is ordinary, whether it converged, and its two errors."""
    fit, options, row_count, ordinary_lams, small_lams = ROUTES[route]
    X, y, weights, X_test, y_test = generate_data(row_count)
    if "centers" in options:
        options = {"centers": X[: options["centers"]]}

    def compute_loss(logs, y, y_test, weights):
        kernel, lam = kj.Gaussian(jnp.exp(logs[0])), jnp.exp(logs[1])
        f = fit(kernel, X.astype(y.dtype), y, lam, weights=weights, throw=False, **options)
        predictions = f(X_test.astype(y.dtype))
        return jnp.mean((predictions - y_test) ** 2), (predictions, f.info.converged)

    run, results = jax.jit(jax.grad(compute_loss, has_aux=True)), {}
    for index, case in enumerate(
        itertools.product(LENGTHSCALES, ordinary_lams + small_lams, OFFSETS)
    ):
        case_weights = weights if index % 2 else np.ones_like(weights)
        arguments = [
            np.float32(a) for a in (np.log(case[:2]), y + case[2], y_test + case[2], case_weights)
        ]
        with jax.enable_x64(True):
            expected_gradient, (expected, is_valid) = jax.device_get(
                run(*map(np.float64, arguments))
            )
        with jax.enable_x64(False):
            gradient, (predictions, converged) = jax.device_get(run(*arguments))
        assert is_valid, case
        value_error = compute_rms(predictions - expected) / y.std()
        gradient_error = compute_rms(gradient - expected_gradient) / compute_rms(expected_gradient)
        results[case] = case[1] in ordinary_lams, converged, value_error, gradient_error
    return results


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_sweep_against_float64(route):
    results = run_sweep(route)
    for case, (is_ordinary, converged, value_error, gradient_error) in results.items():
        assert converged or not is_ordinary, case
        assert value_error <= MAX_VALUE_ERROR or not converged, case
        assert np.isfinite(gradient_error) or not is_ordinary, case
    # A NaN gradient is a reported failure.
    inaccurate = [case for case, result in results.items() if result[3] > MAX_GRADIENT_ERROR]
    assert set(inaccurate) <= KNOWN_GRADIENT_MISSES.get(route, set())


@pytest.mark.parametrize("solver", ["direct", "cg"])
@pytest.mark.slow
def test_large_target_mean_matches_dense_float64(solver, float32):
    X, y, _, X_test, _ = generate_data(600)
    y = np.float32(y + 1000)
    alpha = reference.solve_ridge(reference.compute_gaussian(X, X, 2.0), y, 1e-6)
    f = kj.fit_ridge(kj.Gaussian(2.0), X, y, 1e-6, solver=solver)
    error = np.asarray(f(X_test)) - reference.compute_gaussian(X_test, X, 2.0) @ alpha
    assert compute_rms(error) < MAX_VALUE_ERROR * y.std()


def test_unrepresentable_accuracy_is_refused(float32):
    X, y, *_ = generate_data(600)
    with pytest.raises(kj.ConvergenceError, match=r"INACCURATE.*subtract"):
        kj.fit_ridge(kj.Gaussian(2.0), X, np.float32(y + 1e5), 1e-6, solver="direct")


def test_constant_targets_are_accepted(float32):
    X, y, *_ = generate_data(600)
    assert kj.fit_ridge(kj.Gaussian(2.0), X, 0 * y + 273, 1e-6, solver="direct").info.converged


@pytest.mark.slow
def test_centers_lose_no_accuracy_to_rounding(float32):
    X, y = reference.generate_problem(20_000, 8, float32)
    Z, X_test, y_test = X[:1000], *reference.generate_problem(5000, 8, float32, seed=1)
    A, penalty = reference.compute_gaussian(X, Z, 3.0), reference.compute_gaussian(Z, Z, 3.0)
    alpha = np.linalg.solve(A.T @ A + 1e-6 * len(X) * penalty, A.T @ y)
    expected = compute_rms(reference.compute_gaussian(X_test, Z, 3.0) @ alpha - y_test)
    f = kj.fit_ridge(kj.Gaussian(3.0), X, y, 1e-6, centers=Z)
    assert compute_rms(f(X_test) - y_test) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_float64_stage_lowers_for_a_profile_with_a_root(float32):
    class Matern(kj.Radial):
        def profile(self, r2):
            return (1 + jnp.sqrt(3 * r2)) * jnp.exp(-jnp.sqrt(3 * r2))

    X, y, *_ = generate_data(30)
    predict = lambda kernel: kj.fit_ridge(kernel, X, np.float32(y + 1000), 1e-6, gradients=X)(X)
    error = jax.jit(predict)(Matern(2.0)) - jax.jit(predict)(kj.Matern32(2.0))
    assert compute_rms(error) < MAX_VALUE_ERROR * y.std()


def build_ill_conditioned_loss(route="ridge-centers", row_count=200, **extra):
    """A test loss as a function of log(lengthscale), whose float32 gradient needs float64."""
    fit, options, *_ = ROUTES[route]
    X, y, weights, X_test, y_test = generate_data(row_count)
    options = {"centers": X[:50]} if "centers" in options else options

    def compute_loss(log_lengthscale):
        kernel, dtype = kj.Gaussian(jnp.exp(log_lengthscale)), log_lengthscale.dtype
        X_train, y_train = X.astype(dtype), np.float32(y + 300).astype(dtype)
        f = fit(kernel, X_train, y_train, 1e-4, weights=weights, **options, **extra)
        return jnp.mean((f(X_test.astype(dtype)) - np.float32(y_test + 300).astype(dtype)) ** 2)

    return compute_loss


def differentiate_in_scan(fn):
    total = lambda x: jax.lax.scan(lambda c, _: (c + fn(x), None), 0 * x, length=1)[0]
    return jax.grad(total)


def differentiate_in_shard_map(fn):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], "tasks"), jax.P("tasks")
    mapped = jax.shard_map(lambda x: fn(x[0])[None], mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.grad(lambda x: mapped(jnp.stack([x, x])).mean())


def differentiate_and_export(fn):
    return lambda x: jax.export.export(jax.jit(jax.grad(fn)))(jax.typeof(x)).call(x)


TRANSFORMS = {
    "grad": jax.grad,
    "jacfwd": jax.jacfwd,
    "grad-of-vmap": lambda fn: jax.grad(lambda x: jax.vmap(fn)(jnp.stack([x, x])).mean()),
    "vmap-of-grad": lambda fn: lambda x: jax.vmap(jax.grad(fn))(jnp.stack([x, x]))[0],
    "hessian": jax.hessian,
    "scan": differentiate_in_scan,
    "shard_map": differentiate_in_shard_map,
    "export": differentiate_and_export,
}


@pytest.mark.parametrize(
    "name",
    [name if name == "grad" else pytest.param(name, marks=pytest.mark.slow) for name in TRANSFORMS],
)
@pytest.mark.slow
def test_float64_tangent_under_transformations(name, float32):
    compute_loss, point = build_ill_conditioned_loss(), np.log(3.0)
    with jax.enable_x64(True):
        differentiate = jax.hessian if name == "hessian" else jax.grad
        expected = float(jax.jit(differentiate(compute_loss))(point))
    actual = jax.jit(TRANSFORMS[name](compute_loss))(float32(point))
    assert float(actual) == pytest.approx(expected, rel=MAX_GRADIENT_ERROR)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["ridge-centers", "l1"])
def test_float64_tangent_on_a_mesh_with_x64_enabled(route):
    mesh, point = jax.sharding.Mesh(jax.devices()[:2], "rows"), np.log(3.0)
    expected = float(jax.jit(jax.grad(build_ill_conditioned_loss(route)))(point))
    compute_loss = build_ill_conditioned_loss(route, mesh=mesh)
    actual = jax.jit(jax.grad(compute_loss))(np.float32(point))
    assert float(actual) == pytest.approx(expected, rel=MAX_GRADIENT_ERROR)


@pytest.mark.slow
def test_gradient_below_rounding_error_is_refused(float32):
    X, y, *_ = generate_data(600)
    fit = lambda ell: kj.fit_ridge(kj.Gaussian(ell), X, np.float32(y), 1e-8, centers=X[:100])
    assert fit(2.0).info.converged
    with pytest.raises(Exception, match="derivative of this fit"):
        jax.jit(jax.grad(lambda ell: fit(ell)(X).sum()))(2.0).block_until_ready()
