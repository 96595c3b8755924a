"""KeOps, FlashSinkhorn, PyTorch and GPyTorch on a GPU. Each call waits for the device."""

import numpy as np

from .ridge import predict_with_gpytorch

TILE_ENTRIES = 2**28


def evaluate_matern52(r2):
    s = (5 * r2).sqrt()
    return (1 + s + s * s / 3) * (-s).exp()


PROFILES = {
    "Gaussian": lambda r2: (-0.5 * r2).exp(),
    "Matern52": evaluate_matern52,
    "Cauchy": lambda r2: 1 / (1 + r2),
}


def _to_device(*arrays):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return [torch.tensor(array, device=device) for array in arrays]


def _prepare_product(multiply, X, V, needs_gradient):
    """The first rows of K V, or of the gradient of Σ V·(K V) in X."""
    import torch

    X, V = _to_device(X, V)

    def call():
        if not needs_gradient:
            return multiply(X, X, V)[:32].cpu().numpy()
        points = X.detach().requires_grad_()
        return torch.autograd.grad(multiply(points, points, V), points, V)[0][:32].cpu().numpy()

    return call


def prepare_keops(profile, X, V, needs_gradient):
    from pykeops.torch import LazyTensor

    def multiply(X, Z, V):
        return PROFILES[profile](LazyTensor(X[:, None]).sqdist(LazyTensor(Z[None]))) @ V

    return _prepare_product(multiply, X, V, needs_gradient)


def prepare_flash_sinkhorn(profile, X, V, needs_gradient):
    """Its transport plan is the Gaussian kernel matrix for these potentials."""
    from flash_sinkhorn.kernels.apply_flash import apply_plan_vec_flashstyle

    def multiply(X, _, V):
        potential = -0.5 * (X * X).sum(1)
        arguments = X, X, potential, potential, 0 * potential, 0 * potential, V[:, 0]
        product = apply_plan_vec_flashstyle(*arguments, eps=1.0, axis=1, cost_scale=0.5)
        return product[:, None]

    return _prepare_product(multiply, X, V, needs_gradient)


def prepare_chunked_torch(profile, X, V, needs_gradient):
    import torch
    from torch.utils.checkpoint import checkpoint

    def multiply_block(block, Z, V):
        left, right = (-0.5 * (P * P).sum(1) for P in (block, Z))
        exponent = torch.addmm(right, block, Z.T).add_(left[:, None])
        if profile == "Gaussian":
            return exponent.exp_() @ V
        return PROFILES[profile](exponent.mul_(-2).clamp_(min=0)) @ V

    def multiply(X, Z, V):
        blocks = X.split(max(1, TILE_ENTRIES // len(Z)))
        return torch.cat([checkpoint(multiply_block, b, Z, V, use_reentrant=False) for b in blocks])

    return _prepare_product(multiply, X, V, needs_gradient)


def prepare_cholesky(X, y, T, lengthscale, lam):
    import torch

    X, y, T = _to_device(X / np.float32(lengthscale), y, T / np.float32(lengthscale))

    def compute_gram(A):
        left, right = (-0.5 * (P * P).sum(1) for P in (A, X))
        return torch.addmm(right, A, X.T).add_(left[:, None]).exp_()

    def call():
        K = compute_gram(X)
        K.diagonal().add_(len(X) * lam)
        factor = torch.linalg.cholesky_ex(K)[0]
        del K
        half = torch.linalg.solve_triangular(factor, y[:, None], upper=False)
        alpha = torch.linalg.solve_triangular(factor.T, half, upper=True)
        return (compute_gram(T) @ alpha)[:, 0].cpu().numpy()

    return call


def prepare_gpytorch_keops(X, y, T, lengthscale, lam, tol):
    import gpytorch

    X, y, T, lam = _to_device(X, y, T, np.float32(lam))
    kernel = gpytorch.kernels.keops.RBFKernel().to(X.device)
    kernel = kernel.initialize(lengthscale=lengthscale).requires_grad_(False)
    return lambda: predict_with_gpytorch(kernel, X, y, T, lam, tol).cpu().numpy()
