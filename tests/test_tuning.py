import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import KFold, LeaveOneOut, TimeSeriesSplit

import kernels_jax as kj

from .reference import assert_close, generate_problem, select_by_dtype

K = kj.Gaussian(1.5)


@pytest.mark.parametrize(
    ("fit", "name", "values", "options"),
    [
        (kj.fit_ridge, "lam", [1e-2, 1e-5, 1.0], {}),
        (kj.fit_ridge, "lam", [1e-2, 1e-5, 1.0], {"solver": "cg", "weights": np.arange(60) % 3}),
        (kj.fit_coefficient, "lam", [1e-2, 1e-8], {}),
        (kj.fit_coefficient, "lam", [1e-2, 1e-8], {"memory": 2**16}),
        (kj.fit_derivative_penalty, "tau", [0.01, 0.3, 0.1], {"nu": 0.1}),
    ],
)
@pytest.mark.slow
def test_path_matches_single_fits(fit, name, values, options, dtype):
    X, y = generate_problem(60, dtype=dtype)
    fits = kj.path(fit, K, X, y, **{name: values}, **options)
    for value, predicted in zip(values, fits(X), strict=True):
        single = fit(K, X, y, **{name: value}, **options)
        assert_close(predicted, single(X), select_by_dtype(dtype, 1e-2, 1e-5))


@pytest.mark.parametrize("fit", [kj.fit_ridge, kj.fit_coefficient, kj.fit_derivative_penalty])
@pytest.mark.slow
def test_default_path_spans_underfitting_to_small_error(fit, float32):
    X, y = generate_problem(60, dtype=float32)
    fits = jax.jit(lambda y: kj.path(fit, K, X, y))(100 * y)
    errors = np.mean((np.asarray(fits(X)) / 100 - y) ** 2, 1) / np.mean(y**2)
    assert errors[0] > 0.8 and errors[-1] < 0.05


@pytest.mark.parametrize("cv", [KFold(3), TimeSeriesSplit(3, gap=2)])
@pytest.mark.slow
def test_validation_loss_matches_scikit_learn(cv):
    (X, y), w = generate_problem(), np.linspace(0.5, 2, 40)
    total = np.zeros(2)
    for train, test in cv.split(X):
        reference = KernelRidge(alpha=1e-3 * w[train].sum(), kernel="rbf", gamma=0.5 / 1.5**2)
        errors = reference.fit(X[train], y[train], w[train]).predict(X[test]) - y[test]
        total += w[test] @ errors**2, w[test].sum()
    loss = lambda lam: kj.validation_loss(kj.fit_ridge, K, X, y, cv=cv, lam=lam, weights=w)
    for value in (loss(1e-3), jax.jit(loss)(1e-3), loss([1.0, 1e-3])[1]):
        assert float(value) == pytest.approx(total[0] / total[1])


def test_leave_one_out_is_exact_for_an_asymmetric_kernel():
    (X, y), kernel = generate_problem(12), lambda x, z: jnp.tanh(x @ z + x[0])
    loo, refits = (
        kj.validation_loss(
            kj.fit_coefficient, kernel, X, y, cv=cv, lam=1e-4, weights=np.arange(1, 13)
        )
        for cv in ("loo", LeaveOneOut())
    )
    assert_close(loo, refits, 1e-9)


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (kj.fit_ridge, {"cv": "loo", "lam": 1e-3}),
        (
            kj.fit_ridge,
            {"cv": 3, "lam": np.array([1e-2, 1e-3]), "gradients": generate_problem()[0]},
        ),
        (kj.fit_coefficient, {"cv": "loo", "lam": 1e-5}),
        (kj.fit_derivative_penalty, {"cv": 0.25, "tau": 0.02, "nu": 0.1}),
    ],
)
@pytest.mark.slow
def test_gradient_of_the_validation_loss(fit, options):
    loss = lambda ell: kj.validation_loss(
        fit, kj.Gaussian(ell), *generate_problem(), **options
    ).sum()
    assert_close(jax.jit(jax.grad(loss))(1.5), (loss(1.501) - loss(1.499)) / 0.002, 1e-4)


@pytest.mark.parametrize("cv", [1, "all", [], [([0, 1], [99])], [([0.5], [1])]])
def test_invalid_cv_raises(cv):
    with pytest.raises(ValueError, match="cv"):
        kj.validation_loss(kj.fit_ridge, K, *generate_problem(), cv=cv, lam=1.0)


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (kj.fit_ridge, {}),
        (kj.fit_ridge, {"batch": 60}),
        (kj.fit_ridge, {"batch": 60, "cv": KFold(3)}),
        (kj.fit_ridge, {"optimizer": optax.lbfgs(), "steps": 15}),
        (kj.fit_coefficient, {}),
        (kj.fit_derivative_penalty, {"steps": 30}),
    ],
)
@pytest.mark.slow
def test_tune_increases_lengthscale_of_irrelevant_column(fit, options, float32):
    (X, y), (new, target) = (
        generate_problem(120, dtype=float32),
        generate_problem(200, dtype=float32, seed=1),
    )
    t = kj.tune(fit, kj.Gaussian(np.ones(3)), X, y, progress=False, **options)
    assert t.model.kernel.lengthscale[2] > 2 * t.model.kernel.lengthscale[0]
    assert np.mean((t.model(new) - target) ** 2) < 0.15 * target.var()


@pytest.mark.slow
def test_tune_does_not_change_frozen_parameters():
    kernel = kj.Periodic(1.0, 3.3) + 0.7 * K
    t = kj.tune(
        kj.fit_ridge, kernel, *generate_problem(), lam=0.013, frozen=["period", "lam"], steps=5
    )
    assert t.model.kernel.left.period == 3.3 and t.model.regularisers["lam"] == 0.013
    assert t.model.kernel.right.scale != 0.7
    t = kj.tune(kj.fit_ridge, kernel, *generate_problem(), frozen=lambda k: k.right, steps=5)
    assert t.model.kernel.right.scale == 0.7 and t.model.kernel.left.period != 3.3
    with pytest.raises(ValueError, match="frozen names"):
        kj.tune(kj.fit_ridge, kernel, *generate_problem(), frozen="perod")


def test_tune_fits_noiseless_data_in_float32(float32):
    x = np.linspace(0, 3, 100, dtype=float32)
    t = kj.tune(kj.fit_ridge, kj.Gaussian(), x, np.sin(x), optimizer=optax.adam(0.5))
    assert_close(t.model(x), np.sin(x), 1e-2)


def test_tune_raises_for_an_indefinite_kernel():
    with pytest.raises(ValueError, match="fit_coefficient"):
        kj.tune(kj.fit_ridge, lambda x, z: jnp.tanh(x @ z), *generate_problem())


@pytest.mark.parametrize("library", ["equinox", "flax"])
@pytest.mark.slow
def test_deep_kernel_trains_in_a_custom_loop(library, float32):
    (X, y), key = generate_problem(80, dtype=float32), jax.random.key(0)
    if library == "equinox":
        kernel = kj.Mapped(kj.Gaussian(), eqx.nn.MLP(3, 2, 16, 1, jnp.tanh, key=key))
    else:
        network = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(2)])
        kernel = kj.Mapped(kj.Gaussian(), network.apply, network.init(key, X[0]))
    optimizer, raw = optax.adam(0.03), kj.unconstrain(kernel)

    @jax.jit
    def step(raw, state):
        loss = lambda raw: kj.validation_loss(kj.fit_ridge, kj.constrain(raw), X, y, cv=2, lam=1e-3)
        value, grad = jax.value_and_grad(loss)(raw)
        updates, state = optimizer.update(grad, state)
        return optax.apply_updates(raw, updates), state, value

    state, losses = optimizer.init(raw), []
    for _ in range(80):
        raw, state, loss = step(raw, state)
        losses.append(loss)
    assert losses[-1] < 0.2 * losses[0]
