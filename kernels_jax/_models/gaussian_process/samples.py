"""Posterior sample functions by pathwise conditioning: a prior sample plus a kernel expansion."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from ..._checks import precision
from ..._kernels.base import Kernel
from ..._module import Module
from ..._operators.execution import Backend, ExecutionConfig
from ..._operators.expansion import KernelFunction, map_over_stack
from ..._operators.gram import Gram
from ..._operators.tiles import map_rows
from ..config import SolverConfig
from .model import Model, Posterior
from .random_features import FeatureMap, draw_features
from .sparse import whiten_points


class SampleOptions(Module):
    """The arguments of `GaussianProcess.sample_functions`."""

    key: Array
    anchors: Float[Array, "k *point"] | None
    count: int = eqx.field(static=True)
    feature_count: int = eqx.field(static=True)


class PriorSamples(Module):
    """Linear combinations of features, one for each column of `coef`."""

    features: FeatureMap
    coef: Float[Array, "feature_count s"]

    def evaluate(self, execution: ExecutionConfig, X: Array) -> Float[Array, "n s"]:
        block_rows = max(1, execution.profile.max_tile_entries // len(self.coef))
        return map_rows(lambda block: self.features(block) @ self.coef, X, block_rows, execution)


class SampleFunctions(Module):
    """Functions drawn from a posterior. Call it to evaluate all of them.

    It is a pytree, and differentiable in the points. Every call evaluates the same functions.

    Attributes:
        prior: The samples of the prior.
        update: The kernel expansion that conditions them, with outputs of shape (count, *outputs).
    """

    prior: PriorSamples
    update: KernelFunction

    @property
    def coef(self) -> Float[Array, "m count *outputs"]:
        return self.update.coef

    @precision.evaluate_in_own_precision
    def __call__(
        self,
        Z: ArrayLike,
        *,
        memory: int | None = None,
        mesh: Mesh | None = None,
        backend: Backend = "auto",
    ) -> Array:
        """The values at Z, of shape (count, len(Z), *outputs), or (count, *outputs) at a point."""
        f = self.update
        Z, leading, _ = f._read_points(Z)
        execution = ExecutionConfig.from_options(memory, mesh, backend, (Z, f.coef))
        core = map_over_stack(_evaluate_samples, len(f._stack_shape))
        values = execution.run(core, self, Z.astype(f.coef.dtype))
        return values.reshape(*f._stack_shape, f._output_shape[0], *leading, *f._output_shape[1:])


def _evaluate_samples(execution: ExecutionConfig, samples: SampleFunctions, Z: Array) -> Array:
    f = samples.update
    if len(Z) == 0:
        return jnp.zeros(0, Z.dtype)
    update = Gram(f.kernel, Z, f.centers, execution).matmul(f.coef.reshape(len(f.coef), -1))
    values = samples.prior.evaluate(execution, Z) + update
    return values.reshape(len(Z), *f._output_shape).swapaxes(0, 1)


def _evaluate_nystrom_features(kernel: Kernel, points: Array, basis: Array, X: Array) -> Array:
    return kernel.tile(*kernel.features(X, points)) @ basis


def draw_samples(
    model: Model, config: SolverConfig, posterior: Posterior, coef: Array, options: SampleOptions
) -> tuple[tuple[PriorSamples, Float[Array, "m count *outputs"]], Bool[Array, ""]]:
    """The prior samples and the coefficients of their update, and whether the solve converged."""
    feature_key, coef_key, noise_key = jax.random.split(options.key, 3)
    if options.anchors is None:
        size, scale = options.feature_count, options.feature_count**-0.5
        features = draw_features(model.kernel, feature_key, model.X[:1], size)
    else:
        points = jnp.concatenate([model.centers, options.anchors])
        basis = whiten_points(model, points)
        size, scale = len(points), 1.0
        features = Partial(_evaluate_nystrom_features, model.kernel, points, basis)
    shape = options.count, *coef.shape[1:]
    prior = PriorSamples(
        features, scale * jax.random.normal(coef_key, (size, math.prod(shape)), coef.dtype)
    )
    evaluate = lambda X: prior.evaluate(model.execution, X)
    deviations, converged = posterior.condition_samples(model, config, evaluate, noise_key)
    return (prior, coef[:, None] + deviations.reshape(len(coef), *shape)), converged
