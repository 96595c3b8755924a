"""The fused GPU kernel against float64: on a card that it supports, and else in interpret mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import kernels_jax as kj
from kernels_jax._operators.devices import FUSED_ARCHITECTURES, get_architecture
from kernels_jax._operators.fused import product
from kernels_jax._operators.fused.launch import LaunchConfig, choose_launch_config
from kernels_jax._operators.fused.profile import compile_profile

from .reference import assert_close, compute_gaussian

HAS_CARD = get_architecture(jax.devices()[0]) in FUSED_ARCHITECTURES
BACKEND = "pallas" if HAS_CARD else "interpret"
# The interpreter takes about a second for each block.
SIZE_FACTOR = 17 if HAS_CARD else 1


class Cauchy(kj.Radial):
    def profile(self, r2):
        return 1 / (1 + r2)


class PowerExponential(kj.Radial):
    def profile(self, r2):
        return (
            jnp.expm1(-((1 + r2) ** 0.7)) + jax.nn.sigmoid(-r2) + (r2 - 3) ** jnp.float32(3) / 1e4
        )


class Wave(kj.Radial):
    def profile(self, r2):
        return jnp.cos(r2)


KERNELS = {
    "gaussian": lambda: kj.Gaussian([1.0, 1.5, 2.0]),
    "matern32": lambda: kj.Matern32(1.5),
    "matern52": lambda: kj.Matern52(1.5),
    "rational": lambda: kj.RationalQuadratic(1.5, 300.0),
    "periodic": lambda: kj.Periodic(2.0, 2.5),
    "tanh": lambda: kj.Tanh(0.3, -0.1),
    "profile": lambda: Cauchy(2.0),
    "powers": lambda: PowerExponential(2.0),
    "plain": lambda: kj.Function(lambda p, x, z: p * jnp.exp(-jnp.sum((x - z) ** 2) / p), 3.0),
    "algebra": lambda: 0.5 + 2 * kj.Gaussian(2.0) * kj.Polynomial(3) - kj.Matern52(3.0),
    "mapped": lambda: kj.Mapped(kj.Gaussian(), lambda p, x: jnp.tanh(p * x), 0.7),
}


def draw(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def to_float64(tree):
    return jax.tree.map(lambda x: jnp.asarray(x, np.float64), tree)


def compute_dense(kernel, X, Z):
    """Pair by pair, which shares no code with the tiles."""
    return jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(X, Z)


def assert_trees_close(actual, expected, tolerance):
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_close(np.asarray(a), np.asarray(b), tolerance)


def count_fused_products(function, *arguments):
    return str(jax.make_jaxpr(function)(*arguments)).count("fused_kernel_product")


@pytest.mark.parametrize("name", KERNELS)
def test_values(name):
    kernel, (X, Z, v) = (
        KERNELS[name](),
        draw((40 * SIZE_FACTOR, 3), (90 * SIZE_FACTOR, 3), 90 * SIZE_FACTOR),
    )
    Z[:5] = X[:5]
    multiply = functools.partial(kj.matvec, kernel, backend=BACKEND)
    assert count_fused_products(multiply, X, Z, v) == 1
    assert_close(multiply(X, Z, v), compute_dense(kernel, *to_float64((X, Z))) @ v, 2e-6)


@given(
    n=st.integers(1, 200 * SIZE_FACTOR),
    m=st.integers(1, 300 * SIZE_FACTOR),
    d=st.integers(1, 70),
    column_count=st.sampled_from([1, 2, 17, 70]),
    exponent=st.integers(-25, 25),
)
@example(n=30, m=50, d=200, column_count=1, exponent=0)
@example(n=30, m=50, d=1000, column_count=3, exponent=0)
@pytest.mark.slow
def test_any_shape_and_scale(n, m, d, column_count, exponent):
    X, Z, V = draw((n, d), (m, d), (m, column_count), seed=n)
    V = np.abs(V) * np.float32(10.0**exponent)
    actual = kj.matvec(kj.Gaussian(d**0.5), X, Z, V, backend=BACKEND)
    assert_close(actual, compute_gaussian(X, Z, d**0.5) @ V, 2e-6)


@pytest.mark.parametrize("column_count", [1, 3])
def test_each_row_keeps_its_own_relative_accuracy(column_count):
    X, Z, V = draw((9, 3), (50, 3), (50, column_count))
    X[1] *= 1e9
    X[2] *= 1e-9
    X[3, 0] = np.nan
    actual = kj.matvec(kj.Polynomial(2, 0.0), X, Z, np.abs(V), backend=BACKEND)
    np.testing.assert_allclose(actual, (np.float64(X) @ Z.T) ** 2 @ np.abs(V), rtol=3e-6)


@pytest.mark.parametrize(
    ("name", "column_count"),
    [
        ("gaussian", 1),
        ("profile", 2),
        *(pytest.param(name, 1, marks=pytest.mark.slow) for name in list(KERNELS)[1:]),
    ],
)
@pytest.mark.slow
def test_reverse_and_forward_derivatives(name, column_count):
    X, Z, V, W = draw((20, 3), (30, 3), (30, column_count), (20, column_count))
    Z[:5] = X[:5]
    arguments = jax.tree.map(np.float32, (KERNELS[name](), X, Z, V))
    fused = lambda k, X, Z, V: (W * kj.matvec(k, X, Z, V, backend=BACKEND)).sum()
    dense = lambda k, X, Z, V: (W * (compute_dense(k, X, Z) @ V)).sum()
    expected = jax.jit(jax.grad(dense, range(4)))(*to_float64(arguments))
    actual = jax.jit(jax.grad(fused, range(4)))(*arguments)
    flatten = lambda tree: np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])
    assert_close(flatten(actual[0]), flatten(expected[0]), 1e-4)
    assert_trees_close(actual[1:], expected[1:], 2e-5)
    if name == "gaussian":
        slope = jax.jvp(fused, arguments, jax.tree.map(np.float32, expected))[1]
        assert slope == pytest.approx(np.square(flatten(expected)).sum(), rel=1e-5)


@pytest.mark.parametrize("kernel", [kj.Gaussian, pytest.param(kj.Matern52, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_values_and_gradients_of_a_function_with_gradient_terms(kernel):
    X, Z, alpha, beta = draw((20, 4), (30, 4), 30, (30, 4))
    Z[:5] = X[:5]
    f = kj.KernelFunction(kernel(2.0), jnp.asarray(Z), jnp.asarray(alpha), jnp.asarray(beta), 1)

    def evaluate(x):
        values, slopes = jax.vmap(jax.value_and_grad(f.kernel, 1), (None, 0))(x, to_float64(Z))
        return values @ alpha + (slopes * beta).sum()

    expected = jax.vmap(jax.value_and_grad(evaluate))(to_float64(X))
    assert count_fused_products(functools.partial(f.gradient, backend=BACKEND), X) >= 3
    assert_trees_close((f(X, backend=BACKEND), f.gradient(X, backend=BACKEND)), expected, 1e-5)


def test_vmap_over_vectors_and_over_kernels():
    X, V = draw((30, 3), (2, 30))
    multiply = lambda scale, v: kj.matvec(kj.Gaussian(scale), X, X, v, backend=BACKEND)
    scales = np.float32([1, 2])
    assert_close(jax.vmap(multiply, (None, 0))(scales[0], V), V @ compute_gaussian(X, X), 2e-6)
    expected = np.stack(
        [compute_gaussian(X, X, scale) @ v for scale, v in zip(scales, V, strict=True)]
    )
    assert_close(jax.vmap(multiply)(scales, V), expected, 2e-6)


@pytest.mark.parametrize("column_count", [1, 16])
def test_reuse_of_pipeline_buffers_has_no_data_race(column_count, monkeypatch):
    """Five tiles share two stages. The interpreter raises if it detects a race."""
    launch = LaunchConfig(2, 32, column_count, split_count=1, stage_count=2)
    monkeypatch.setattr(product, "choose_launch_config", lambda *_: launch)
    X, Z, V = draw((7, 3), (131, 3), (131, column_count))
    assert_close(
        kj.matvec(kj.Gaussian(), X, Z, V, backend=BACKEND), compute_gaussian(X, Z) @ V, 2e-6
    )


@pytest.mark.parametrize(
    "profile",
    [
        lambda s: s.astype(bool) * s,
        lambda s: jnp.maximum(s > 0, s < -1) * s,
        lambda s: jax.lax.exp(s, accuracy=jax.lax.AccuracyMode.HIGHEST),
    ],
)
def test_profile_that_only_the_interpreter_supports_is_not_compiled(profile):
    assert compile_profile(profile, 1) is None


def test_output_whose_offsets_overflow_32_bits_has_no_launch_config():
    assert choose_launch_config(10_000_000, 1000, 128, [16]) is not None
    assert choose_launch_config(10_000_000, 1000, 512, [16]) is None


def test_mesh():
    X, v = draw((31, 3), 31)
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("rows",))
    loss = lambda v: jnp.square(kj.matvec(kj.Gaussian(), X, X, v, backend=BACKEND, mesh=mesh)).sum()
    assert_close(
        jax.jit(jax.grad(loss))(v), 2 * compute_gaussian(X, X) @ compute_gaussian(X, X) @ v, 3e-6
    )


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [(Wave(), np.float32), (kj.Matern12(), np.float32), (kj.Gaussian(), np.float64)],
)
def test_unsupported_products_use_xla(kernel, dtype):
    X, v = (x.astype(dtype) for x in draw((30, 3), 30))
    multiply = lambda backend, v: kj.matvec(kernel, X, X, v, backend=backend)
    assert count_fused_products(functools.partial(multiply, BACKEND), v) == 0
    np.testing.assert_array_equal(multiply(BACKEND, v), multiply("xla", v))


def test_data_that_would_cancel_stays_accurate():
    X, v = draw((60, 3), 60)
    X += np.float32(1000 * (np.arange(60)[:, None] // 20))
    assert_close(
        kj.matvec(kj.Gaussian(), X, X, v, backend=BACKEND), compute_gaussian(X, X) @ v, 2e-6
    )


def test_subclass_with_its_own_tile_is_not_described_by_its_parent():
    class Doubled(kj.Gaussian):
        def tile(self, A, B):
            return 2 * super().tile(A, B)

    X, v = draw((30, 3), 30)
    assert_close(
        kj.matvec(Doubled(), X, X, v, backend=BACKEND), 2 * compute_gaussian(X, X) @ v, 2e-6
    )


FITS = {
    "ridge": lambda k, X, y, **options: kj.fit_ridge(k, X, y, 1e-3, solver="cg", **options),
    "coefficient": lambda k, X, y, **options: kj.fit_coefficient(
        k, X, y, 1e-4, solver="cg", **options
    ),
    "centers": lambda k, X, y, **options: kj.fit_ridge(k, X, y, 1e-3, centers=X[:12], **options),
    "gradients": lambda k, X, y, **options: FITS["ridge"](
        k, X, y, gradients=X, tol=1e-5, **options
    ),
    "derivative": functools.partial(kj.fit_derivative_penalty, tau=0.3, nu=0.3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS if HAS_CARD else ["ridge", "coefficient", "centers"])
def test_fit_and_its_gradient(name):
    X, T = draw((40 * SIZE_FACTOR, 3), (9, 3))

    def compute_loss(scale, X, backend):
        f = FITS[name](kj.Gaussian(scale), X, jnp.sin(X[:, 0]), backend=backend)
        return jnp.square(f(T, backend=backend)).sum()

    run = jax.jit(jax.value_and_grad(compute_loss), static_argnums=2)
    assert_trees_close(run(np.float32(1.5), X, BACKEND), run(1.5, to_float64(X), "xla"), 1e-2)


def test_invalid_backend():
    with pytest.raises(ValueError, match=r"backend must be .* but is 'triton'"):
        kj.matvec(kj.Gaussian(), [1.0], [1.0], [1.0], backend="triton")
