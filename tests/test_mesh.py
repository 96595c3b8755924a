import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import kernels_jax as kj

from .reference import assert_close, generate_problem
from .test_inputs import FITS, parametrize_fits_with_slow_marker

K = kj.Gaussian(1.5)


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))


@parametrize_fits_with_slow_marker
@pytest.mark.slow
def test_fit_and_gradient_match_one_device(fit, mesh):
    X, y = generate_problem(101)

    def loss(k, y, mesh):
        return jnp.sum(fit(k, X, y, mesh=mesh, memory=2**16)(X[:9] + 0.1) ** 2)

    run = jax.jit(jax.value_and_grad(loss, (0, 1)), static_argnums=2)
    for actual, expected in zip(
        *(jax.tree.leaves(run(K, y, m)) for m in (mesh, None)), strict=True
    ):
        assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_sharded_input_on_a_two_axis_mesh(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind,) * 2, devices=jax.devices("cpu"))
    X, y = generate_problem()
    sharded = jax.device_put((X, y), NamedSharding(mesh, PartitionSpec("a")))
    fit = lambda X, y: FITS["ridge"](K, X, y, mesh=mesh, solver="cg")
    expected = FITS["ridge"](K, X, y)(X)
    assert_close(fit(*sharded)(X), expected, 1e-8)
    assert_close(jax.jit(fit)(*sharded)(sharded[0], mesh=mesh), expected, 1e-8)


@pytest.mark.slow
def test_failure_on_a_mesh_raises(mesh):
    X, y = generate_problem(101)
    fit = lambda y: FITS["ridge"](K, X, y, mesh=mesh, memory=2**16, max_steps=1).coef
    with pytest.raises(kj.ConvergenceError):
        fit(y)
    with pytest.raises(Exception, match="did not converge"):
        jax.jit(fit)(y).block_until_ready()
