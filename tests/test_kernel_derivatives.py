"""Derivatives of kernels at, near and far from x = z, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import kernels_jax as kj
from kernels_jax._checks.runtime import Checks
from kernels_jax._kernels.properties import prepare_kernel, require_differentiable

from .reference import assert_close, generate_problem, select_by_dtype


def evaluate_matern32(r):
    return (1 + 3**0.5 * r) * jnp.exp(-(3**0.5) * r)


def evaluate_matern52(r):
    return (1 + 5**0.5 * r + 5 * r**2 / 3) * jnp.exp(-(5**0.5) * r)


def create_radial(profile, *arguments):
    return type("Custom", (kj.Radial,), {"profile": lambda self, r2: profile(r2)})(*arguments)


def differentiate(kernel, *argnums):
    for argnum in argnums:
        kernel = kj.derivative(kernel, 0, argnum)
    return kernel


def compute_guarded_root(r2):
    return jnp.where(r2 > 0, jnp.sqrt(jnp.where(r2 > 0, r2, 1)), 0)


MATERN52 = {
    "built_in": kj.Matern52,
    "profile": lambda scale: create_radial(lambda r2: evaluate_matern52(jnp.sqrt(r2)), scale),
    "guarded": lambda scale: create_radial(
        lambda r2: evaluate_matern52(compute_guarded_root(r2)), scale
    ),
    "plain": lambda scale: lambda x, z: evaluate_matern52(jnp.linalg.norm(x - z) / scale),
}
DISTANCES = np.r_[0, np.geomspace(1e-12, 5, 40)]


@pytest.mark.parametrize("name", MATERN52)
def test_fourth_derivative_of_matern52(name, dtype):
    scale = 1e-3 if name == "plain" else 2.0
    X, s = (scale * DISTANCES[:, None] * [1, 0, 0]).astype(dtype), 5**0.5 * DISTANCES
    actual = kj.gram(differentiate(MATERN52[name](scale), 0, 0, 1, 1), X[:1], X)[0]
    expected = 25 / 3 * (3 - 5 * s + s**2) * np.exp(-s)
    assert_close(actual * scale**4, expected, select_by_dtype(dtype, 3e-4, 1e-8))


def test_bilaplacian_of_matern52_and_its_lengthscale_derivative():
    def compute_bilaplacian(scale, x):
        laplacian = lambda f: lambda x: jnp.trace(jax.hessian(f)(x))
        return laplacian(laplacian(lambda x: kj.Matern52(scale)(x, jnp.zeros(2))))(x)

    # In d dimensions it is d(d + 2)·25/3 / scale⁴ at x = z.
    value, slope = jax.jit(jax.value_and_grad(compute_bilaplacian))(1.0, jnp.zeros(2))
    assert_close(np.array([value, slope]), np.array([200 / 3, -800 / 3]), 1e-12)


@pytest.mark.parametrize(
    ("profile", "compute_expected", "tolerances"),
    [
        (lambda r2: evaluate_matern32(r2**0.5), None, (1e-5, 1e-12)),
        (lambda r2: evaluate_matern32(jnp.sqrt(r2 + 1e-30)), None, (5e-3, 1e-6)),
        (lambda r2: 1e3 + evaluate_matern32(jnp.sqrt(r2)), None, (1e-5, 1e-12)),
        (lambda r2: 1 - evaluate_matern32(jnp.sqrt(r2 * 4)) / 4, "negated", (1e-5, 1e-12)),
        (lambda r2: jnp.cos(jnp.sqrt(r2)), np.cos, (1e-5, 1e-12)),
        (lambda r2: r2**1.5 / 6, np.negative, (1e-5, 1e-12)),
        (
            lambda r2: jnp.maximum(1 - jnp.sqrt(r2), 0) ** 4 * (4 * jnp.sqrt(r2) + 1),
            lambda r: 20 * np.maximum(1 - r, 0) ** 2 * (1 - 4 * r),
            (1e-5, 1e-12),
        ),
    ],
    ids=["power", "jitter", "offset", "scaled", "cosine", "cubic", "wendland"],
)
def test_mixed_derivative_of_profile_with_root(profile, compute_expected, tolerances, dtype):
    compute_matern = lambda r: 3 * (1 - 3**0.5 * r) * np.exp(-(3**0.5) * r)
    cases = {None: compute_matern, "negated": lambda r: -compute_matern(2 * r)}
    actual = kj.gram(differentiate(create_radial(profile), 0, 1), dtype([0]), dtype(DISTANCES))
    expected = cases.get(compute_expected, compute_expected)(DISTANCES)
    assert_close(actual[0], expected, select_by_dtype(dtype, *tolerances))


def test_fourth_derivative_without_a_series_is_accurate_or_nan(dtype):
    def compute_row(profile):
        kernel = differentiate(create_radial(profile), 0, 0, 1, 1)
        return np.asarray(kj.gram(kernel, dtype([0]), dtype(DISTANCES)))[0]

    actual, s = compute_row(lambda r2: evaluate_matern52(jnp.sqrt(r2 + 1e-12))), 5**0.5 * DISTANCES
    expected, is_finite = 25 / 3 * (3 - 5 * s + s**2) * np.exp(-s), np.isfinite(actual)
    assert is_finite[DISTANCES > 0.2].all()
    assert_close(actual[is_finite], expected[is_finite], 1e-2)
    assert compute_row(lambda r2: (1 + r2) ** -0.5)[0] == pytest.approx(9)


def test_derivative_that_diverges_is_nan_only_at_equal_points():
    K = kj.gram(differentiate(kj.Matern32(), 0, 0, 1, 1), [0.0, 1.0])
    assert np.isnan(np.diag(K)).all()
    assert K[0, 1] == pytest.approx(9 * (3**0.5 - 3) * np.exp(-(3**0.5)))


def test_subclass_of_built_in_kernel_uses_its_own_profile():
    class Modified(kj.Matern32):
        def profile(self, r2):
            return super().profile(r2) ** 2

    assert kj.gram(differentiate(Modified(), 0, 1), [0.0])[0, 0] == pytest.approx(6)


@pytest.mark.parametrize("kernel", [kj.Matern12(), kj.Matern32(), kj.Matern52()], ids=repr)
def test_gradient_is_zero_far_from_the_data(kernel, float32):
    f = kj.SamplingOperator(kernel, generate_problem(8)[0]).adjoint(np.ones(8))
    Z = np.float32([[1e10, 0, 0], [0, -1e25, 0]])
    np.testing.assert_array_equal(f(Z), 0)
    np.testing.assert_array_equal(f.gradient(Z), 0)


@pytest.mark.parametrize("offset_weight", [0, 1])
def test_derivative_in_a_weight_that_is_zero(offset_weight):
    def sum_gram(weight):
        def kernel(x, z):
            r = jnp.linalg.norm(x - z)
            return weight * jnp.exp(-200 * r) + offset_weight * evaluate_matern52(r)

        return kj.gram(kernel, [0.0], DISTANCES).sum()

    assert float(jax.grad(sum_gram)(0.0)) == pytest.approx(np.exp(-200 * DISTANCES).sum())


@pytest.mark.slow
def test_second_derivative_in_a_parameter_inside_the_profile():
    X, v = generate_problem(12)
    plain = lambda s: v @ kj.matvec(MATERN52["plain"](s), X, X, v)
    built_in = lambda s: v @ kj.matvec(kj.Matern52(s), X, X, v)
    expected = (built_in(1.501) - 2 * built_in(1.5) + built_in(1.499)) / 1e-6
    assert jax.grad(jax.grad(plain))(1.5) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("kernel", "highest_order"),
    [
        (kj.Matern12(), 0),
        (kj.Matern32() + kj.Gaussian(), 1),
        (2 * kj.Matern52() * kj.Linear(), 2),
        (lambda x, z: jnp.exp(-jnp.linalg.norm(x - z)), 0),
        pytest.param(
            create_radial(lambda r2: evaluate_matern32(jnp.sqrt(r2))), 1, marks=pytest.mark.slow
        ),
        (lambda x, z: jnp.exp(-jnp.sum((x - z) ** 4) - jnp.sum((x - z) ** 2)), np.inf),
    ],
)
def test_required_order_is_checked(kernel, highest_order, float32):
    X = generate_problem(8, dtype=float32)[0]
    kernel = prepare_kernel(kernel, (3,), X.dtype, Checks())
    assert kernel.get_differentiability_order() in (None, highest_order)
    require_differentiable("caller", kernel, X, Checks(), min(highest_order, 2))
    if (order := highest_order + 1) <= 3:
        with pytest.raises(ValueError, match=f"order {order} in x and in z"):
            require_differentiable("caller", kernel, X, Checks(), order)


@pytest.mark.slow
def test_custom_matern52_is_accepted_at_order_two(dtype):
    X = generate_problem(8, dtype=dtype)[0]
    require_differentiable("caller", MATERN52["profile"](1.0).with_dtype(dtype), X, Checks(), 2)


def test_override_of_smooth_counts_inside_a_sum():
    class Declared(kj.Gaussian):
        def smooth(self):
            return False

    with pytest.raises(ValueError, match="differentiable"):
        kj.GradientOperator(Declared() + 1, generate_problem(4)[0])


def create_custom_jvp(slope):
    decay = jax.custom_jvp(lambda t: jnp.exp(-t))
    decay.defjvps(lambda dt, value, t: -slope * value * dt)
    return decay


def create_custom_vjp(slope):
    decay = jax.custom_vjp(lambda t: jnp.exp(-t))
    decay.defvjp(lambda t: (jnp.exp(-t),) * 2, lambda value, ct: (-slope * value * ct,))
    return decay


@pytest.mark.parametrize("create_decay", [create_custom_jvp, create_custom_vjp])
def test_custom_rules_are_part_of_the_cache_key(create_decay):
    X, Z = generate_problem(2)[0], generate_problem(1, seed=1)[0]
    for decay in map(create_decay, (1.0, 2.0)):
        kernel = lambda x, z, decay=decay: decay(jnp.sum((x - z) ** 2))
        actual = jax.grad(lambda X, kernel=kernel: kj.gram(kernel, X, Z).sum())(X)
        assert_close(actual, jax.vmap(jax.grad(kernel), (0, None))(X, Z[0]), 1e-12)


@pytest.mark.slow
def test_nan_derivative_of_the_kernel_raises():
    X, y = generate_problem(10)

    def compute_loss(scale, **options):
        kernel = lambda x, z: evaluate_matern32(jnp.linalg.norm(x / scale - z / scale))
        return kj.fit_ridge(kernel, X, y, 1e-2, **options).coef.sum()

    assert np.isfinite(jax.jit(compute_loss)(1.0))
    with pytest.raises(ValueError, match="Radial"):
        jax.grad(compute_loss)(1.0)
    with pytest.raises(Exception, match="Radial"):
        jax.jit(jax.grad(compute_loss))(1.0).block_until_ready()
    assert np.isnan(jax.grad(compute_loss)(1.0, throw=False))


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_spectrum_derivatives_match_finite_differences(order):
    X, Z = generate_problem(40)[0], generate_problem(3, seed=1)[0]

    @jax.jit
    def summarise_spectrum(scale, X):
        kernel = lambda x, z: jnp.exp(-(jnp.abs(x / scale - z / scale).sum() ** 2))
        operator = kj.IntegralOperator(kj.Gaussian(scale) if order == 2 else kernel, X)
        values, functions = operator.spectrum(2)
        return values, functions(Z) ** 2

    check_grads(summarise_spectrum, (3.0, X), order, ["rev"], atol=1e-3, rtol=1e-3, eps=1e-5)


@pytest.mark.parametrize(
    "name", ["built_in", pytest.param("profile", marks=pytest.mark.slow), "cube_root"]
)
def test_debug_modes(name, float32):
    create_with_cube_root = lambda scale: create_radial(
        lambda r2: evaluate_matern52(jnp.cbrt(r2) ** 1.5), scale
    )
    X = generate_problem(6, dtype=float32)[0]
    with jax.debug_nans(True), jax.numpy_dtype_promotion("strict"):
        kernel = MATERN52.get(name, create_with_cube_root)(1.0)
        hessian = jax.hessian(kernel)(X[0], X[0])
        K = kj.gram(differentiate(kernel + kj.Periodic() * kj.Linear(), 0), X)
    assert_close(hessian, -5 / 3 * np.eye(3), 5e-3)
    assert np.isfinite(K).all()
