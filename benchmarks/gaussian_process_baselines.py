"""Gaussian processes in GPyTorch, in GPJax and in dense float64, with a Matérn 3/2 kernel.

`parameters` holds the logarithms of the signal variance, of the noise variance and of one length
scale for each column. Gradients are with respect to it.
"""

import contextlib

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist


def compute_dense_reference(X, y, T, parameters):
    """The log marginal likelihood, its gradient, and the variances at T."""
    signal, noise, *lengthscale = np.exp(np.float64(parameters))
    U, V, y = X / lengthscale, T / lengthscale, np.float64(y)
    evaluate = lambda s: signal * (1 + s) * np.exp(-s)
    s = 3**0.5 * cdist(U, U)
    A = evaluate(s)
    A.flat[:: len(A) + 1] += noise
    factor = scipy.linalg.cholesky(A.T, lower=True, overwrite_a=True)
    alpha = scipy.linalg.cho_solve((factor, True), y)
    value = -y @ alpha / 2 - np.log(factor.diagonal()).sum() - len(y) / 2 * np.log(2 * np.pi)
    half = scipy.linalg.solve_triangular(factor, evaluate(3**0.5 * cdist(V, U)).T, lower=True)
    inverse = scipy.linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    inverse += np.tril(inverse, -1).T
    cotangent = (np.outer(alpha, alpha) - inverse) / 2
    slopes = 3 * signal * np.exp(-s) * cotangent
    gradient = [
        np.vdot(cotangent, evaluate(s)),
        noise * np.trace(cotangent),
        *2 * (slopes.sum(1) @ U**2 - (U * (slopes @ U)).sum(0)),
    ]
    return value, np.array(gradient), signal - np.square(half).sum(0)


def build_gpytorch_model(X, y, parameters, uses_keops=False):
    import gpytorch
    import torch

    class Model(gpytorch.models.ExactGP):
        def __init__(self, X, y):
            super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
            kernels = gpytorch.kernels.keops if uses_keops else gpytorch.kernels
            matern = kernels.MaternKernel(nu=1.5, ard_num_dims=X.shape[1])
            self.kernel = gpytorch.kernels.ScaleKernel(matern)

        def forward(self, X):
            return gpytorch.distributions.MultivariateNormal(X.new_zeros(len(X)), self.kernel(X))

    model, values = Model(torch.tensor(X), torch.tensor(y)), torch.tensor(parameters).float().exp()
    model.kernel.outputscale, model.likelihood.noise = values[:2]
    model.kernel.base_kernel.lengthscale = values[2:]
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def _get_raw_parameters(model):
    kernel = model.kernel
    return kernel.raw_outputscale, model.likelihood.raw_noise, kernel.base_kernel.raw_lengthscale


def _compute_gpytorch_likelihood(model):
    """For each row."""
    import gpytorch

    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return objective(model(*model.train_inputs), model.train_targets)


@contextlib.contextmanager
def configure_gpytorch(rank, tol):
    """CG with a preconditioner of this rank, or Cholesky if `rank` is None."""
    from gpytorch import settings

    with (
        settings.max_cholesky_size(10**9 if rank is None else 800),
        settings.max_preconditioner_size(rank or 0),
        settings.cg_tolerance(tol),
        settings.eval_cg_tolerance(tol),
        settings.max_lanczos_quadrature_iterations(20 if tol == 1 else 100),
    ):
        yield


def prepare_gpytorch_likelihood(X, y, T, parameters, rank, tol, uses_keops=False):
    import torch

    model = build_gpytorch_model(X, y, parameters, uses_keops)
    raw = _get_raw_parameters(model)
    # GPyTorch's parameters are the softplus of its raw ones.
    slopes = torch.cat([p.detach().sigmoid().ravel() for p in raw]).cpu().numpy()

    def call():
        torch.manual_seed(0)
        with configure_gpytorch(rank, tol):
            value = len(X) * _compute_gpytorch_likelihood(model)
            gradient = torch.cat([g.ravel() for g in torch.autograd.grad(value, raw)])
        return value.item(), gradient.cpu().numpy() * np.exp(parameters) / slopes

    return call


def prepare_gpytorch_variances(X, y, T, parameters, rank, tol, love_rank=None, uses_keops=False):
    import torch
    from gpytorch import settings

    model = build_gpytorch_model(X, y, parameters, uses_keops)
    T = torch.tensor(T, device=model.train_targets.device)

    def call():
        model.train()  # Clears the caches.
        with (
            torch.no_grad(),
            configure_gpytorch(rank, tol),
            settings.fast_pred_var(love_rank is not None),
            settings.max_root_decomposition_size(love_rank or 100),
        ):
            return model.eval()(T).variance.cpu().numpy()

    return call


def prepare_gpytorch_tuning(X, y, T, parameters, schedule):
    """Adam on each (row count, steps) of `schedule`, and then predictions by Cholesky.

    Pretraining on a subset is the procedure of Wang et al. (NeurIPS 2019).
    """
    import torch

    model = build_gpytorch_model(X, y, parameters)
    inputs, targets = model.train_inputs[0], model.train_targets

    def call():
        torch.manual_seed(0)
        for row_count, step_count in schedule:
            model.set_train_data(inputs[:row_count], targets[:row_count], strict=False)
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
            for _ in range(step_count):
                optimizer.zero_grad()
                with configure_gpytorch(None if row_count <= 2000 else 100, 1):
                    (-_compute_gpytorch_likelihood(model)).backward()
                optimizer.step()
        with torch.no_grad(), configure_gpytorch(None, 1):
            posterior = model.likelihood(model.eval()(torch.tensor(T, device=inputs.device)))
            return posterior.mean.cpu().numpy(), posterior.variance.cpu().numpy()

    return call


def _condition_with_gpjax(X, y, parameters):
    import gpjax
    import jax.numpy as jnp

    values = jnp.exp(parameters)
    kernel = gpjax.kernels.Matern32(lengthscale=values[2:], variance=values[0], n_dims=X.shape[1])
    prior = gpjax.gps.Prior(kernel=kernel, mean_function=gpjax.mean_functions.Zero())
    model = prior * gpjax.likelihoods.Gaussian(obs_stddev=jnp.sqrt(values[1]))
    return model.condition(gpjax.Dataset(X=X, y=y[:, None]))


def prepare_gpjax_likelihood(X, y, T, parameters):
    import gpjax  # noqa: F401
    import jax

    compute = lambda p, X, y: _condition_with_gpjax(X, y, p).log_marginal_likelihood
    differentiate = jax.jit(jax.value_and_grad(compute))
    return lambda: differentiate(np.float32(parameters), X, y)


def prepare_gpjax_variances(X, y, T, parameters):
    import gpjax  # noqa: F401
    import jax

    @jax.jit
    def predict(parameters, X, y, T):
        return _condition_with_gpjax(X, y, parameters)(T, covariance="diagonal").variance

    return lambda: predict(np.float32(parameters), X, y, T)
