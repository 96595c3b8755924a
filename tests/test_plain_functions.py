"""A plain function means what calling it means, and keeps that meaning when it is copied."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import kernels_jax as kj

from .reference import assert_close, compute_gaussian, generate_problem, select_by_dtype

REDUCTIONS = [
    lambda x, z, unit: jnp.sum((x - z) ** 2) / unit**2,
    lambda x, z, unit: jnp.sum(jnp.square((z - x) / unit)),
    lambda x, z, unit: (jnp.linalg.norm(x - z) / unit) ** 2,
    lambda x, z, unit: -jnp.sum(-(x - z) * (x - z) / unit**2),
    lambda x, z, unit: jnp.einsum("ij,ij", x - z, x - z) / unit**2,
    lambda x, z, unit: jnp.abs(jnp.einsum("ij,ji", d := x - z, d)) / unit**2,
    lambda x, z, unit: -jnp.sum((x - z) * (z - x)) / unit**2,
    lambda x, z, unit: jnp.sum(((x - z) / (unit * np.float32([[1], [3]]))) ** 2),
    lambda x, z, unit: jnp.abs(jnp.sum(x * z)) / unit**2,
    lambda x, z, unit: jnp.abs(jnp.einsum("ij,ji", x, z)) / unit**2,
]
PROFILES = [
    lambda t, c: jnp.exp(-c * t),
    lambda t, c: jnp.exp(-jnp.sqrt(t) / c),
    lambda t, c: (1 + t) ** -c,
    lambda t, c: 1.0 * (t <= 4),
    lambda t, c: jnp.floor(t) % 2,
    lambda t, c: jnp.where(t == 0, c, 0.5),
    lambda t, c: jax.nn.relu(1 - t / c) ** 2,
    lambda t, c: jnp.exp(-t * np.float32([1e4, 1, 1e-3])).mean(),
    lambda t, c: jnp.tanh(c * (t - 2)),
]


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(s, marks=pytest.mark.slow) for s in range(10, 45))]
)
def test_generated_expression_matches_pairwise_calls(seed, dtype):
    rng = np.random.default_rng(seed)
    reduce = REDUCTIONS[seed % len(REDUCTIONS)]
    first, second = PROFILES[seed % len(PROFILES)], rng.choice(PROFILES)
    combine, c = rng.choice([jnp.add, jnp.multiply, lambda a, b: a]), rng.uniform(0.5, 3)
    for exponent, spread in [(0, 1), (-30, 1), (30, 1), (10, 100)]:
        # On a binary grid every sum is exact, so that thresholds have one correct result.
        unit, clusters = 2.0**exponent, spread * rng.normal(size=(4, 2, 2)).repeat(6, 0)
        X = (np.round(4 * (clusters + rng.normal(size=(24, 2, 2)) / 2)) / 4 * unit).astype(dtype)

        def kernel(x, z, unit=unit):
            t = reduce(x, z, unit)
            return combine(first(t, c), second(t, c))

        expected = jax.jit(jax.vmap(jax.vmap(kernel, (None, 0)), (0, None)))(X, X)
        np.testing.assert_allclose(
            kj.gram(kernel, X), expected, 0, select_by_dtype(dtype, 1e-4, 1e-9)
        )


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (lambda x, z: jnp.tanh(x @ z - 1), "dot"),
        (lambda x, z: (1 + jnp.sum(0.5 * (z * x))) ** 3 + jnp.dot(z, x), "dot"),
        (lambda x, z: jnp.sum((x - z) ** 2) * jnp.exp(-jnp.linalg.norm(z - x)), "squared_distance"),
        (lambda x, z: x @ z / (x @ x + z @ z), None),
        (lambda x, z: x @ z * jnp.exp(-jnp.sum((x - z) ** 2)), None),
        (lambda x, z: jnp.sign(x @ z), None),
        (lambda x, z: jnp.sum((x - z) ** 2).astype(jnp.float16), None),
    ],
)
def test_recognised_reduction(kernel, kind):
    X = generate_problem(6)[0]
    bound = kj.SamplingOperator(kernel, X).kernel
    spec = bound.get_tile_spec(*bound.features(X, X))
    assert (spec and spec.reductions[0].kind) == kind
    assert_close(kj.gram(kernel, X), jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(X, X), 1e-9)


def test_new_python_number_does_not_recompile(caplog):
    X = generate_problem(6)[0]
    create = lambda c: lambda x, z: (1 + jnp.sum((x - z) ** 2) / c) ** -c * jnp.where(x[0], c, 0)
    kj.gram(create(0.3), X)
    with jax.log_compiles():
        matrices = {c: np.asarray(kj.gram(create(c), X)) for c in (0.7, 1.1, 4.2)}
    assert "Compiling" not in caplog.text
    for c, K in matrices.items():
        assert_close(K, c * (1 - 2 * np.log(compute_gaussian(X, X)) / c) ** -c, 1e-12)


def test_numbers_in_a_formula_have_no_gradient():
    X = generate_problem(4)[0]
    kernel = kj.SamplingOperator(lambda x, z: (1.5 + x @ z) ** 2, X).kernel
    gradients = jax.tree.leaves(jax.grad(lambda k: kj.gram(k, X).sum())(kernel))
    np.testing.assert_array_equal(gradients, [0])


SETTINGS = {}


def read_settings(x, z):
    return (SETTINGS["offset"] + x @ z) ** SETTINGS["degree"]


def test_copies_keep_closed_over_values():
    X, y = generate_problem(6)
    SETTINGS.update(offset=1.0, degree=2)
    f = kj.SamplingOperator(read_settings, X).adjoint(y)
    expected, pickled = (1 + X @ X.T) ** 2 @ y, pickle.dumps(f)
    SETTINGS.update(offset=3.0)
    assert_close(pickle.loads(pickled)(X), expected, 1e-12)
    SETTINGS.update(degree=3)
    assert_close(copy.deepcopy(f)(X), expected, 1e-12)
    with pytest.raises(ValueError, match="another computation"):
        pickle.loads(pickled)


def test_kernel_traced_in_float32_gives_float64_accuracy_later():
    X = generate_problem(6)[0]
    plain = lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / (2 * 0.7**2))
    kernel = kj.SamplingOperator(plain, np.float32(X)).kernel
    assert_close(kj.gram(kernel, X), compute_gaussian(X, X, 0.7), 1e-12)


def test_parameters_keep_float64_while_x64_is_off(float32):
    kernels = 0.1 * kj.Periodic(1.0, 365.2422), kj.Function(lambda p, x, z: p * x @ z, 0.1)
    with jax.enable_x64(True):
        periodic, function = (kj.gram(k, np.array([1.0, 1 + 365.2422e6]))[0] for k in kernels)
        assert (periodic[1], function[0]) == pytest.approx((0.1, 0.1), rel=1e-12)


@pytest.mark.parametrize(
    "kernel", [lambda x, z: jnp.tanh(x @ z - 1), kj.Polynomial(3, -1.0), -kj.Gaussian()]
)
def test_norm_for_an_indefinite_kernel_raises(kernel):
    X, y = generate_problem(8)
    with pytest.raises(ValueError, match="indefinite"):
        kj.SamplingOperator(kernel, X).adjoint(y).rkhs_norm()


def create_network():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    return nnx.Sequential(*layers)


def test_nnx_state_has_no_gradient_and_is_saved(tmp_path, float32):
    (X, y), network = generate_problem(8, dtype=float32), create_network()
    with pytest.raises(ValueError, match=r"network\.eval\(\)"):
        kj.gram(kj.Mapped(kj.Gaussian(), network), X)
    network.eval()
    kernel = kj.Mapped(kj.Gaussian(), network)
    batch_norm = eqx.filter_grad(lambda k: kj.gram(k, X).sum())(kernel).network.layers[1]
    assert not batch_norm.var[...].any() and batch_norm.scale[...].all()
    kj.save(tmp_path / "f.kj", kj.SamplingOperator(kernel, X).adjoint(y))
    assert_close(
        kj.load(tmp_path / "f.kj", kernel)(X), compute_gaussian(network(X), network(X)) @ y, 1e-5
    )


def test_linen_batch_statistics_have_no_gradient(float32):
    X, module = generate_problem(8, dtype=float32)[0], linen.BatchNorm(use_running_average=True)
    kernel = kj.Mapped(kj.Gaussian(), module.apply, module.init(jax.random.key(0), X[0]))
    gradients = jax.grad(lambda k: kj.gram(k, X).sum())(kernel).network
    assert not gradients["batch_stats"]["var"].any() and gradients["params"]["scale"].all()
