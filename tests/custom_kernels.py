"""Custom kernels that the files in tests/stored refer to by name. Do not rename or change them."""

import jax.numpy as jnp
import numpy as np

import kernels_jax as kj

LENGTHSCALES = np.array([1.0, 2.0, 3.0], np.float32)


class Cauchy(kj.Radial):
    def profile(self, r2):
        return 1 / (1 + r2)


def scale_columns(params, x):
    return params["scale"] * x


def evaluate_gaussian(x, z):
    return jnp.exp(-jnp.sum(((x - z) / LENGTHSCALES) ** 2))
