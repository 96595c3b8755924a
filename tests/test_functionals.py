"""The Gram operator over values, gradients and differential operators, against nested autodiff."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels_jax as kj
from kernels_jax._operators.differential import build_differential
from kernels_jax._operators.execution import ExecutionConfig
from kernels_jax._operators.functionals import Stacked, Values
from kernels_jax._operators.gram import Gram

from .reference import assert_close, compute_operator_gram

OPERATORS = {
    "advection": lambda u, x: jax.grad(u)(x) @ jnp.cos(x) + x[0] * u(x),
    "difference": lambda u, x: jax.vmap(u)(jnp.stack([x, 2 * x])) - u(x + 0.5),
    "diffusion": lambda u, x: jnp.trace(jax.jacfwd(lambda x: x**2 * jax.grad(u)(x))(x)),
}


def build(operator, X):
    functional, _, is_linear = build_differential("operator", operator, jnp.asarray(X), False)
    assert is_linear.all()
    return functional


@pytest.mark.parametrize("name", OPERATORS)
def test_coefficients_reproduce_the_operator(name):
    X = np.random.default_rng(0).normal(size=(4, 2))
    u = lambda x: jnp.sin(x[0] * jnp.exp(x[1]))
    expected = jax.vmap(lambda x: OPERATORS[name](u, x))(X).ravel()
    functional = build(OPERATORS[name], X)
    derivatives = [u, jax.grad(u), jax.hessian(u)][: functional.order + 1]
    jets = tuple(jax.vmap(derivative)(functional.points) for derivative in derivatives)
    assert_close(functional.contract(jets), expected, 1e-13)


@pytest.mark.parametrize(
    "names", [("difference", "advection"), pytest.param(("diffusion",), marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_every_view_of_a_stacked_gram(names):
    rng, kernel = np.random.default_rng(0), kj.Gaussian([1.0, 2.0, 1.5])
    groups = [(rng.normal(size=(5, 3)), lambda u, x: u(x))]
    groups += [(rng.normal(size=(4, 3)), OPERATORS[name]) for name in names]
    expected = compute_operator_gram(kernel, groups, groups)
    rows = Stacked((Values(groups[0][0]), *itertools.starmap(build, [g[::-1] for g in groups[1:]])))
    V, indices = rng.normal(size=(len(expected), 2)), np.array([7, 0, 5])

    @jax.jit
    def compute_views(rows):
        G = Gram(kernel, rows, None, ExecutionConfig.from_options())
        return G.matmul(V), G.get_rows(indices), G.get_diagonal()

    views = expected @ V, expected[indices], np.diag(expected)
    for actual, view in zip(compute_views(rows), views, strict=True):
        assert_close(actual, view, 1e-12)
