"""Outside jit, a long fit shows progress and stops on Ctrl-C."""

import functools
import signal

import jax
import numpy as np
import pytest

import kernels_jax as kj
from kernels_jax._solvers import progress

from .reference import generate_problem
from .test_inputs import FITS

KERNEL = kj.Gaussian(1.5)
MAX_STEPS = 10**9
LONG_FITS = [
    pytest.param(functools.partial(FITS["coefficient"], q=1), id="lasso"),
    pytest.param(FITS["derivative"], id="derivative", marks=pytest.mark.slow),
]


@pytest.fixture(autouse=True)
def _install_interrupt_handler():
    """A process that a script starts in the background ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupt_at_first_poll(monkeypatch):
    """Raise SIGINT in this process once the solver runs. Returns the step count of each poll."""
    step_counts = []

    def record_and_interrupt(bar, step_count):
        if not step_counts:
            signal.raise_signal(signal.SIGINT)
        step_counts.append(step_count)

    monkeypatch.setattr(progress.tqdm, "update", record_and_interrupt)
    return step_counts


@pytest.mark.parametrize("device_count", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fit", LONG_FITS)
@pytest.mark.slow
def test_interrupt_stops_the_solve(fit, device_count, monkeypatch):
    X, y = generate_problem(100)
    mesh = device_count and jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    interrupt_at_first_poll(monkeypatch)
    # Uninterrupted, this many steps would take hours.
    with pytest.raises(KeyboardInterrupt):
        fit(KERNEL, X, y, tol=0, max_steps=MAX_STEPS, solver="cg", mesh=mesh)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert FITS["ridge"](KERNEL, X, y).info.converged


@pytest.mark.slow
def test_interrupt_stops_cg_within_a_few_polls(monkeypatch):
    X, y = generate_problem(1500)
    step_counts = interrupt_at_first_poll(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        kj.fit_ridge(kj.Matern12(), X, y, 1e-9, memory=2**18, tol=0)
    assert len(step_counts) <= 3


@pytest.mark.slow
def test_progress_is_delayed_and_changes_no_result(monkeypatch, capsys):
    X, y = generate_problem(100)
    fit = functools.partial(FITS["ridge"], KERNEL, X, y, solver="cg")
    expected = fit()
    np.testing.assert_array_equal(fit(max_steps=MAX_STEPS).coef, expected.coef)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", 0)
    fit(max_steps=MAX_STEPS)
    assert "fit_ridge" in capsys.readouterr().err


@pytest.mark.slow
def test_monitored_path_and_eager_gradient():
    X, y = generate_problem(100)

    def compute_loss(lengthscale, **options):
        kernel, lams = kj.Gaussian(lengthscale), [1e-2, 1e-3]
        return kj.path(kj.fit_ridge, kernel, X, y, lam=lams, solver="cg", **options)(X).sum()

    actual = jax.grad(compute_loss)(1.5, max_steps=MAX_STEPS)
    assert actual == pytest.approx(float(compute_loss(1.501) - compute_loss(1.499)) / 2e-3, 1e-4)


def test_compiled_fit_has_no_callback():
    X, y = generate_problem(100)
    fit = lambda y: FITS["ridge"](KERNEL, X, y, solver="cg", max_steps=MAX_STEPS, throw=False).coef
    assert "callback" not in jax.jit(fit).lower(y).as_text()
