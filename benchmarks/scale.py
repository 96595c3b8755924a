"""Large n: the exact fit, centers beside scikit-learn, and how each route grows."""

import kernels_jax as kj

from .harness import compute_rmse, generate_dataset, print_row, time_in_subprocess


def _prepare_fit(X, y, T, lam, centers=None, fit=kj.fit_ridge):
    def call():
        regularisers = (lam, 0.01) if fit is kj.fit_derivative_penalty else (lam,)
        f = fit(kj.Gaussian(3.0), X, y, *regularisers, centers=centers)
        return f(T), f.info.steps

    return call


def _prepare_nystroem(X, y, T, lam, centers):
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge

    def call():
        features = Nystroem(gamma=0.5 / 9, n_components=len(centers), random_state=0).fit(centers)
        model = Ridge(len(X) * lam, fit_intercept=False, copy_X=False)
        return model.fit(features.transform(X), y).predict(features.transform(T)), 0

    return call


def _time_and_print(label, prepare, n, *args):
    X, y, T, target = generate_dataset(n, 8)
    run = time_in_subprocess(prepare, X, y, T, *args, repeats=0)
    print_row(label, run, f"RMSE {compute_rmse(run.result[0], target):.4f}, {run.result[1]} steps")
    return run


def benchmark_exact_large(options):
    _time_and_print("n = 200,000", _prepare_fit, 200_000, 1e-6)


def benchmark_centers(options):
    # The draw of centers moves the error by 2%, so both get the same.
    args = 10**6, 1e-6, generate_dataset(2000, 8)[0]
    run = _time_and_print("n = 1,000,000, ours", _prepare_fit, *args)
    peer = _time_and_print("n = 1,000,000, Nystroem + Ridge", _prepare_nystroem, *args)
    print_row("ratio", f"{peer.first / run.first:.1f}x")


def benchmark_growth(options):
    for label, n, args in [
        ("exact ridge", 8000, (1e-5,)),
        ("exact l2", 4000, (1e-7, None, kj.fit_coefficient)),
        ("exact derivative penalty", 500, (1e-2, None, kj.fit_derivative_penalty)),
        ("ridge, 1,000 centers", 200_000, (1e-5, 1000)),
        ("l2, 1,000 centers", 200_000, (1e-7, 1000, kj.fit_coefficient)),
        ("derivative penalty, 300 centers", 50_000, (1e-2, 300, kj.fit_derivative_penalty)),
    ]:
        for rows in (n, 10 * n):
            _time_and_print(f"{label}, {rows}", _prepare_fit, rows, *args)
