"""Timing, memory and data for every benchmark."""

import contextlib
import multiprocessing
import resource
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

# No method's imports are timed, and JAX would make this one during its first call.
import scipy.linalg  # noqa: F401


class Run(NamedTuple):
    first: float
    later: float
    result: Any
    gib: float = np.nan

    def __str__(self):
        return f"first {self.first:8.3g} s  later {self.later:8.3g} s  {self.gib:5.2f} GiB"


def time_call(call, repeats=1):
    """The time of the first call, and the minimum of `repeats` later ones."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return Run(times[0], min(times[1:], default=np.nan), result)


def _time_with_memory(prepare, args, repeats):
    run = time_call(prepare(*args), repeats)
    status = Path("/proc/self/status")
    # On Linux ru_maxrss carries over from the parent, and VmHWM does not.
    if status.exists() and "VmHWM:" in status.read_text():
        peak = 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return run._replace(result=jax.device_get(run.result), gib=peak / 2**30)


@contextlib.contextmanager
def create_worker():
    """A pool of one new process. An exception, such as a timeout, terminates it."""
    with multiprocessing.get_context("spawn").Pool(1) as worker:
        yield worker
        # KeOps writes its cache at exit, and cannot be imported again if that is interrupted.
        worker.close()
        worker.join()


def time_in_worker(worker, prepare, *args, repeats=1, timeout=None):
    """Time the call that `prepare(*args)` returns. Imports and data transfers are not timed."""
    return worker.apply_async(_time_with_memory, (prepare, args, repeats)).get(timeout)


def time_in_subprocess(prepare, *args, **options):
    with create_worker() as worker:
        return time_in_worker(worker, prepare, *args, **options)


def print_row(label, *fields):
    print(f"{label:38}", *fields, sep="  ", flush=True)


def compute_rmse(predicted, y):
    return float(np.sqrt(np.mean((np.asarray(predicted) - y) ** 2)))


def load_dataset(options, name, train_size, test_size=None):
    """Shuffled float32 rows, standardised on the training part: X, y, X_test, y_test."""
    if options.data is None:
        raise SystemExit("This benchmark needs --data: see docs/benchmarks.md.")
    table = np.loadtxt(Path(options.data) / name / "data.csv.gz", delimiter=",")
    table = np.random.default_rng(0).permutation(table)
    test_size = len(table) // 5 if test_size is None else test_size
    train_size = int(train_size * len(table)) if train_size < 1 else train_size
    train, test = table[:-test_size][:train_size], table[-test_size:]
    mean, deviation = train.mean(0), np.where(train.std(0) > 0, train.std(0), 1)
    train, test = (np.float32((part - mean) / deviation) for part in (train, test))
    return train[:, :-1].copy(), train[:, -1].copy(), test[:, :-1].copy(), test[:, -1].copy()


def generate_dataset(n, d, dtype=np.float32, test_size=2000):
    """Normal inputs and a smooth target with noise 0.1, in the form of `load_dataset`."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + test_size, d))
    y = np.sin(2 * X[:, 0]) + X[:, 1 % d] * X[:, 2 % d] / 2 + 0.1 * rng.normal(size=len(X))
    parts = X[test_size:], y[test_size:], X[:test_size], y[:test_size]
    return tuple(part.astype(dtype) for part in parts)
