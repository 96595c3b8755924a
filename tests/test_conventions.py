"""Fits under JAX's debugging modes, export, sharding and scan, and the reported stop reason."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import kernels_jax as kj

from .reference import assert_close, compute_gaussian, generate_problem, solve_ridge
from .test_inputs import FITS

X, y = generate_problem()
KERNEL, ROWS = kj.Gaussian(1.5), PartitionSpec("rows")


def create_mesh(axis_type):
    return jax.make_mesh((2,), ("rows",), axis_types=(axis_type,), devices=jax.devices("cpu")[:2])


def compute_loss(lengthscale, X=X, y=y, **options):
    return FITS["ridge"](kj.Gaussian(lengthscale), X, y, **options)(X).sum()


def compute_dense_loss(lengthscale, y=y):
    K = compute_gaussian(X, X, lengthscale)
    return (K @ solve_ridge(K, y, 1e-3)).sum()


def compute_dense_slope(y=y):
    return (compute_dense_loss(1.5001, y) - compute_dense_loss(1.4999, y)) / 2e-4


@pytest.mark.parametrize(
    "fit",
    [
        functools.partial(FITS["ridge"], solver="cg"),
        functools.partial(FITS["ridge"], centers=10),
        *(
            pytest.param(fit, marks=pytest.mark.slow)
            for fit in [
                functools.partial(FITS["ridge"], gradients=X),
                functools.partial(FITS["coefficient"], solver="cg"),
                functools.partial(FITS["coefficient"], q=1),
                FITS["derivative"],
            ]
        ),
    ],
)
@pytest.mark.slow
def test_debug_nans_and_strict_promotion(fit, float32):
    with jax.debug_nans(True), jax.numpy_dtype_promotion("strict"):
        info = fit(KERNEL, X, y + 1000).info
        assert info.converged and np.isnan(np.asarray(info.history)[-1])


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_exported_fit_gives_nan_on_failure(platform, float32):
    fit = jax.jit(lambda y: compute_loss(1.5, y=y))
    exported = jax.export.export(fit, platforms=[platform])(np.float32(y))
    text = exported.mlir_module()
    assert "callback" not in text
    if platform == "tpu":
        assert "f64" not in text
    else:
        assert float(exported.call(np.float32(y))) == pytest.approx(compute_dense_loss(1.5), 1e-3)
        assert np.isnan(exported.call(np.float32(y * np.nan)))


def test_program_for_a_tpu_has_no_callback(float32):
    traced = jax.jit(lambda y: compute_loss(1.5, y=y)).trace(np.float32(y))
    assert "callback" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_input_without_mesh(axis_type):
    sharded = jax.device_put((X, y), NamedSharding(create_mesh(axis_type), ROWS))
    assert float(compute_loss(1.5, *sharded)) == pytest.approx(compute_dense_loss(1.5), 1e-8)


def test_eager_gradient_with_mesh():
    slope = jax.grad(compute_loss)(1.5, mesh=create_mesh(AxisType.Explicit))
    assert float(slope) == pytest.approx(compute_dense_slope(), 1e-5)


def test_gradient_inside_callers_shard_map():
    run_tasks = jax.shard_map(
        lambda lengthscale, Y: compute_loss(lengthscale, y=Y[0], solver="cg")[None],
        mesh=create_mesh(AxisType.Auto),
        in_specs=(PartitionSpec(), ROWS),
        out_specs=ROWS,
    )
    total = lambda lengthscale: run_tasks(lengthscale, jnp.stack([y, y**2])).sum()
    value, slope = jax.jit(jax.value_and_grad(total))(1.5)
    assert float(value) == pytest.approx(compute_dense_loss(1.5, y + y**2), 1e-8)
    assert float(slope) == pytest.approx(compute_dense_slope(y + y**2), 1e-5)


def test_scan_from_unweighted_fit_refits_with_weights():
    fit, weights = functools.partial(FITS["ridge"], KERNEL, X, y), np.arange(40.0) % 3
    last, _ = jax.lax.scan(lambda f, w: (fit(weights=w, init=f), None), fit(), weights[None])
    assert_close(last(X), fit(weights=weights)(X), 1e-9)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({}, "TOLERANCE"), ({"max_steps": 1}, "MAX_STEPS"), ({"tol": 1e-30}, "STAGNATION")],
)
def test_stop_reason(options, reason):
    fit = functools.partial(FITS["ridge"], KERNEL, *generate_problem(100), memory=2**16, **options)
    info = fit(throw=False).info
    assert kj.StopReason(int(info.stop_reason)).name == reason and reason in repr(info)
    if options:
        with pytest.raises(kj.ConvergenceError, match=reason):
            fit()


@pytest.mark.parametrize("cv", ["loo", 3])
def test_jitted_validation_loss_on_sharded_input(cv):
    def compute_validation_loss(X, y):
        return kj.validation_loss(kj.fit_ridge, kj.Gaussian(1.5), X, y, lam=1e-2, cv=cv)

    sharded = jax.device_put((X, y), NamedSharding(create_mesh(AxisType.Explicit), ROWS))
    expected = float(compute_validation_loss(X, y))
    assert float(jax.jit(compute_validation_loss)(*sharded)) == pytest.approx(expected, 1e-8)


def test_tune_under_debug_nans_and_strict_promotion(float32):
    with jax.debug_nans(True), jax.numpy_dtype_promotion("strict"):
        assert np.isfinite(kj.tune(kj.fit_ridge, kj.Gaussian(), X, y, steps=2).history).all()
