"""Fits inside JAX: jit, vmap, scan, and what recompiles."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels_jax as kj

from .reference import assert_close, compute_gaussian, generate_problem, solve_ridge
from .test_inputs import FITS, parametrize_fits_with_slow_marker


@contextlib.contextmanager
def record_compilations():
    seen = []

    def listener(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


def test_new_values_do_not_recompile():
    X, y = generate_problem(33)

    def run(value):
        scale = np.full(3, float(value))
        kj.fit_ridge(kj.Gaussian(value), X, y, lam=value)(X)
        kj.fit_ridge(lambda x, z: jax.nn.relu(scale * x) @ jax.nn.relu(scale * z), X, y, 0.1)(X)

    with record_compilations() as first:
        run(2.5)
        run(2)
    with record_compilations() as later:
        run(3.5)
        run(5)
    assert first and not later


@parametrize_fits_with_slow_marker
@pytest.mark.slow
def test_tasks_of_unequal_size(fit):
    X, y = generate_problem()
    masks = (np.arange(40) < np.array([[40], [25]])).astype(float)
    stack = jax.jit(jax.vmap(lambda w: fit(kj.Gaussian(1.5), X, y, weights=w)))(masks)
    assert_close(stack(X)[1], fit(kj.Gaussian(1.5), X[:25], y[:25])(X), 1e-5)
    assert_close(stack[0](X), fit(kj.Gaussian(1.5), X, y)(X), 1e-5)


def test_vmap_over_closed_over_tracer():
    X, y = generate_problem()
    fit = lambda ell: kj.fit_ridge(
        lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / (2 * ell**2)), X, y, 1e-3
    )
    K = compute_gaussian(X, X, 2.0)
    assert_close(jax.vmap(fit)(jnp.array([1.0, 2.0]))[1](X), K @ solve_ridge(K, y, 1e-3), 1e-10)


@pytest.mark.parametrize("name", FITS)
@pytest.mark.slow
def test_fit_is_a_scan_carry(name):
    X, y = generate_problem()
    fit = lambda ell, init=None: FITS[name](kj.Gaussian(ell), X, y, init=init)
    last, _ = jax.lax.scan(lambda f, ell: (fit(ell, f), None), fit(1.0), jnp.array([1.2, 1.5]))
    assert_close(last(X), fit(1.5)(X), 1e-5)
