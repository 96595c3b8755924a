"""Variable selection beside its baselines, on seeds that the method was not developed on."""

import functools
import time

import numpy as np

import kernels_jax as kj

from . import baselines, selection_problems
from .harness import compute_rmse, load_dataset, print_row, time_in_subprocess
from .selection_stages import STAGES

FIRST_SEED = 1000


RANKED_METHODS = ["ours", *baselines.RANKERS]
WEAK_METHODS = ["ours", *baselines.SELECTORS]


def _select_columns(method, X, y, family="auto"):
    if method == "ours":
        return kj.select_variables(X, y, family=family, progress=False).indices
    is_class = family == "multinomial" or len(np.unique(y)) == 2
    return baselines.select_columns(method, X, y, is_class)


def _measure_errors(method, name, draw_count):
    """The mean recall, false discovery proportion and CPU seconds, and the missed columns."""
    rows, family = [], selection_problems.FAMILIES.get(name, "auto")
    for seed in range(FIRST_SEED, FIRST_SEED + draw_count):
        X, y, relevant = selection_problems.make_any_problem(name, seed)
        start = time.process_time()
        is_true = np.isin(_select_columns(method, X, y, family), relevant)
        recall = is_true.sum() / len(relevant) if len(relevant) else np.nan
        false_proportion = np.sum(~is_true) / max(len(is_true), 1)
        missed_count = len(relevant) - is_true.sum()
        rows.append([recall, false_proportion, time.process_time() - start, missed_count])
    return np.mean(rows, 0)


def _format_errors(errors):
    return "recall {:.2f}  FDR {:.3f}  {:.1f} s  missed {:.2f}".format(*errors)


def benchmark_weak(options):
    for method in options.methods or WEAK_METHODS:
        rows = []
        for name in options.sets or selection_problems.WEAK_PROBLEMS:
            rows.append(_measure_errors(method, name, options.draws))
            print_row(f"{method}, {name}", _format_errors(rows[-1]))
        worst = f"largest FDR {np.max(rows, 0)[1]:.2f}"
        print_row(f"{method}, mean", _format_errors(np.nanmean(rows, 0)), worst)


def benchmark_ablation(options):
    """Each stage, on the kind of problem that it is for."""
    measure_complete = functools.cache(lambda name: _measure_errors("ours", name, options.draws))
    for stage in options.sets or STAGES:
        name, patch = STAGES[stage]
        with patch:
            ablated = _measure_errors("ours", name, options.draws)
        print_row(f"{stage}, {name}", _format_errors(measure_complete(name)))
        print_row("  without it", _format_errors(ablated))


def _compare_methods(names, make_problem, options):
    """Exact sets, and the mean of the false-negative and false-positive rates."""
    for method in options.methods or RANKED_METHODS:
        total = 0
        for name in names:
            errors = []
            for seed in range(FIRST_SEED, FIRST_SEED + options.draws):
                X, y, relevant = make_problem(name, seed=seed)
                selected, truth = (
                    set(_select_columns(method, X, y).tolist()),
                    set(relevant.tolist()),
                )
                missed = len(truth - selected) / max(len(truth), 1)
                errors.append(
                    (missed + len(selected - truth) / max(X.shape[1] - len(truth), 1)) / 2
                )
            total += errors.count(0)
            print_row(f"{method}, {name}", f"{errors.count(0)} exact, error {np.mean(errors):.3f}")
        print_row(f"{method}, all", f"{total} of {options.draws * len(names)}")


def benchmark_six(options):
    _compare_methods(kj.datasets.PROBLEMS, kj.datasets.make_problem, options)


def benchmark_others(options):
    _compare_methods(selection_problems.PROBLEMS, selection_problems.make_problem, options)


def _prepare_selection(X, y, T=None):
    def call():
        selection = kj.select_variables(X, y, progress=False)
        return selection.indices, None if T is None else selection.model(T)

    return call


def benchmark_pumadyn(options):
    for n in (1000, 7192):
        X, y, T, target = load_dataset(options, "pumadyn32nm", n, 1000)
        run = time_in_subprocess(_prepare_selection, X, y, T, repeats=0)
        print_row(
            f"{n} rows", run, run.result[0], f"RMSE {compute_rmse(run.result[1], target):.3f}"
        )


def benchmark_selection_speed(options):
    for name in ("sparse, R² 0.2", "mains and pairs", "25 of 50", "negative binomial"):
        X, y, _ = selection_problems.make_weak_problem(name, FIRST_SEED)
        print_row(f"{name}, {X.shape}", time_in_subprocess(_prepare_selection, X, y, repeats=2))


def benchmark_selection_large(options):
    for n, d in [(20_000, 500)]:
        X, y, relevant = kj.datasets.make_problem("friedman", n=n, d=d, seed=FIRST_SEED)
        run = time_in_subprocess(_prepare_selection, X, y, repeats=0)
        print_row(f"n = {n}, d = {d}", run, f"exact: {np.array_equal(run.result[0], relevant)}")
