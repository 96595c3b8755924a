import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels_jax as kj

from .reference import (
    assert_close,
    compute_gaussian,
    compute_jet_matrix,
    generate_problem,
    select_by_dtype,
    solve_ridge,
)


@pytest.mark.parametrize("memory", [None, 2**16])
@pytest.mark.parametrize("columns", [(), (2,)])
def test_matvec(memory, columns, dtype):
    X, Z = generate_problem(131, dtype=dtype)[0], generate_problem(77, dtype=dtype, seed=1)[0]
    for other in (X, Z):
        v = np.random.default_rng(0).normal(size=(len(other), *columns)).astype(dtype)
        product = kj.matvec(kj.Gaussian(), X, other, v, memory=memory)
        assert_close(product, compute_gaussian(X, other) @ v, select_by_dtype(dtype, 1e-5, 1e-13))


@pytest.mark.parametrize("solver", ["direct", "cg"])
def test_solve(solver):
    X, B = generate_problem(60)[0], generate_problem(60, 2, seed=1)[0]
    solution = kj.solve(kj.Gaussian(), X, B, shift=0.06, solver=solver)
    assert_close(solution, solve_ridge(compute_gaussian(X, X), B, 1e-3), 1e-8)


@pytest.mark.parametrize("kernel", [kj.Matern52(1.5), lambda x, z: jnp.exp(x @ z / 3)])
def test_adjoints(kernel):
    rng = np.random.default_rng(0)
    X, Z, v, V, U = (rng.normal(size=s) for s in [(7, 3), (5, 3), 7, (7, 3), (5, 3)])
    f = kj.GradientOperator(kernel, Z).adjoint(U)
    # ⟨f, g⟩ from the dense matrix of both sets of representers.
    G = compute_jet_matrix(kernel, np.vstack([X, Z])).reshape(4, 12, 4, 12)[:, :7, 1:, 7:]
    jets = np.einsum("aibj,jb->ia", G, U)
    for operator, w, expected in [
        (kj.SamplingOperator(kernel, X), v, jets[:, 0]),
        (kj.DerivativeOperator(kernel, X, 1), v, jets[:, 2]),
        (kj.GradientOperator(kernel, X), V, jets[:, 1:]),
    ]:
        assert_close(operator(f), expected, 1e-12)
        assert operator.adjoint(w).inner(f) == pytest.approx((expected * w).sum(), rel=1e-11)


def test_dense_request_past_the_budget_is_refused():
    with pytest.raises(MemoryError, match=r"needs 74\.5 GiB.*matvec"):
        kj.gram(kj.Gaussian(), np.zeros((100_000, 1)))


def test_memory_of_a_product_and_its_gradient_is_not_quadratic():
    X = jax.ShapeDtypeStruct((50_000, 8), np.float32)
    loss = lambda k, X: kj.matvec(k, X, X, X[:, 0], memory=2**26).sum()
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(kj.Gaussian(), X).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28


def test_rounding_does_not_build_up_over_many_tiles(float32):
    Z, v = np.ones((4_000_000, 1), float32), np.full(4_000_000, 0.1, float32)
    total = kj.matvec(kj.Linear(), Z[:1], Z, v, memory=2**16)
    np.testing.assert_allclose(total, v.sum(dtype=np.float64), rtol=3e-6)


@pytest.mark.parametrize("parameter", [0, 1], ids=["lengthscale", "stretch"])
def test_spectrum_gradient_with_a_repeated_eigenvalue(parameter):
    angles = np.arange(24) * np.pi / 12
    circle, points = np.c_[np.cos(angles), np.sin(angles)], np.array([[0.3, 0.9], [-1.2, 0.1]])

    def compute_loss(parameters):
        lengthscale = parameters[0] * jnp.stack([1.0, parameters[1]])
        _, functions = kj.IntegralOperator(kj.Matern32(lengthscale), circle).spectrum(3)
        return jnp.square(functions(points)).sum()

    start, step = np.array([1.5, 1.0]), 1e-4 * np.eye(2)[parameter]
    expected = float(compute_loss(start + step) - compute_loss(start - step)) / 2e-4
    assert float(jax.grad(compute_loss)(start)[parameter]) == pytest.approx(expected, 1e-5)
