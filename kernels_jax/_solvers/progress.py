"""Solver loops that report progress and stop on Ctrl-C.

Inside `run_monitored`, each loop calls back to the host a few times a second. Elsewhere, and so in
every program that a caller compiles or exports, `iterate` is a plain `while_loop`.
"""

import contextlib
import dataclasses
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

PROGRESS_DELAY_SECONDS = 10.0
"""How long a fit runs before it shows progress."""

_POLL_PERIOD_SECONDS = 0.1
_MAX_INTERVAL_GROWTH, _MAX_INTERVAL = 16, 2**20
"""The steps between polls adapt to `_POLL_PERIOD_SECONDS`, within these limits."""

_MAX_PENDING_SIGNALS = 4096


class Polling(NamedTuple):
    """How loops poll the host.

    Attributes:
        first_interval: The steps before a loop's first poll.
        axis_names: The mesh axes over which devices must agree to stop.
        is_nested: Whether the loop is inside another, which reports the progress.
    """

    first_interval: int
    axis_names: tuple[str, ...]
    is_nested: bool = False


# JAX includes this value in the key of its compilation cache.
_polling = jax.make_user_context(None)


@dataclasses.dataclass
class _Monitor:
    """The host's state. Only the main thread receives signals, so one instance is enough."""

    bar: tqdm | None = None
    start_time: float = 0.0
    signal_reader: socket.socket | None = None
    is_interrupted: bool = False

    def check_interrupt(self) -> bool:
        if self.signal_reader is not None:
            with contextlib.suppress(BlockingIOError):
                pending = self.signal_reader.recv(_MAX_PENDING_SIGNALS, socket.MSG_PEEK)
                self.is_interrupted |= signal.SIGINT in pending
        return self.is_interrupted

    def poll(
        self, last_poll_time: Array, interval: Array, step_count: Array, error: Array
    ) -> np.ndarray:
        """The time and the steps until the next poll, which are zero after an interrupt."""
        now = time.monotonic() - self.start_time
        if self.bar is not None and int(step_count):
            if float(error) >= 0:
                self.bar.set_postfix_str(f"error={float(error):.1e}", refresh=False)
            self.bar.update(int(step_count))
        elapsed = max(now - float(last_poll_time), _POLL_PERIOD_SECONDS / _MAX_INTERVAL_GROWTH)
        steps = min(max(1, int(int(interval) * _POLL_PERIOD_SECONDS / elapsed)), _MAX_INTERVAL)
        return np.array([now, 0 if self.check_interrupt() else steps], np.float32)


_monitor = _Monitor()


def can_monitor() -> bool:
    """Whether this thread gets Ctrl-C as KeyboardInterrupt, and JAX can run callbacks."""
    return (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        and "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    )


@contextlib.contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Record Ctrl-C for the callbacks, and raise KeyboardInterrupt on exit.

    Python runs a handler only in the main thread, which may be blocked in XLA. It writes the signal
    number to the wakeup descriptor immediately, so callbacks on other threads read that.
    """
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        _monitor.signal_reader, _monitor.is_interrupted = reader, False
        previous_descriptor = signal.set_wakeup_fd(writer.fileno())
        # Raised inside a callback, KeyboardInterrupt would become a JAX runtime error.
        signal.signal(signal.SIGINT, lambda *_: setattr(_monitor, "is_interrupted", True))
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous_descriptor)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _monitor.signal_reader = None
            if previous_descriptor != -1:
                # An event loop learns of signals through its own descriptor.
                with contextlib.suppress(OSError):
                    os.write(previous_descriptor, reader.recv(_MAX_PENDING_SIGNALS))
            if _monitor.is_interrupted:
                raise KeyboardInterrupt


def run_monitored[T](description: str, polling: Polling, solve: Callable[[], T]) -> T:
    """Call `solve` and wait for its result. Requires `can_monitor()`."""
    bar = tqdm(desc=description, unit=" steps", delay=PROGRESS_DELAY_SECONDS, leave=False)
    _monitor.bar, _monitor.start_time = bar, time.monotonic()
    with bar, _defer_interrupt(), _polling(polling):
        return jax.block_until_ready(solve())


def is_interrupted() -> bool:
    """Whether the current `run_monitored` is about to raise, so later stages can be skipped."""
    return _polling.value is not None and _monitor.is_interrupted


def disable_polling() -> contextlib.AbstractContextManager:
    """For loops that run after `run_monitored` has returned."""
    return _polling(None)


def iterate[S](
    is_running: Callable[[S], Array],
    step: Callable[[S], S],
    state: S,
    get_error: Callable[[S], Array] | None = None,
    *,
    has_costly_steps: bool = False,
) -> S:
    """`jax.lax.while_loop`. With `has_costly_steps`, the first poll follows the first step."""
    polling: Polling | None = _polling.value
    if polling is None:
        return jax.lax.while_loop(is_running, step, state)

    def poll(state: S, last_poll_time: Array, interval: Array) -> tuple[Array, Array]:
        error = jnp.float32(-1) if get_error is None else jax.lax.stop_gradient(get_error(state))
        step_count = 0 * interval if polling.is_nested else interval
        if polling.axis_names:
            step_count = jnp.where(jax.lax.axis_index(polling.axis_names) == 0, step_count, 0)
        reply_type = jax.ShapeDtypeStruct((2,), np.float32)
        arguments = last_poll_time, interval, step_count, eqxi.unvmap_max(jnp.float32(error))
        reply = jax.pure_callback(_monitor.poll, reply_type, *arguments)
        interval = reply[1].astype(np.int32)
        # A device that continued alone would wait forever in the next collective.
        return reply[0], jax.lax.pmin(interval, polling.axis_names)

    def step_and_poll(carry: tuple[S, Array, Array, Array]) -> tuple[S, Array, Array, Array]:
        with _polling(polling._replace(is_nested=True)):
            state = step(carry[0])
        # Under vmap the carry is batched, and a batched predicate would poll at every step.
        # A lane that has finished keeps stale values, so they are read from one that has not.
        is_active = is_running(carry[0])
        last_poll_time, interval, count = (
            eqxi.unvmap_max(jnp.where(is_active, x, 0)) for x in carry[1:]
        )
        is_due = count + 1 >= interval
        last_poll_time, interval = jax.lax.cond(
            is_due, poll, lambda _, *x: x, state, last_poll_time, interval
        )
        return state, last_poll_time, interval, jnp.where(is_due, 0, count + 1)

    first_interval = jnp.int32(1 if has_costly_steps else polling.first_interval)
    start = state, jnp.float32(0), first_interval, jnp.int32(0)
    return jax.lax.while_loop(lambda c: is_running(c[0]) & (c[2] > 0), step_and_poll, start)[0]
