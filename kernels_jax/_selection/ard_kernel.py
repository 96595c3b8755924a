"""The kernel of a selection's model: automatic relevance determination plus additive terms."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .._checks.arrays import NumericArray
from .._kernels.base import Features, Kernel


class CosineBasis(NamedTuple):
    """Functions of one standardised coordinate x: a linear term, and cos(jθ)/j^decay_exponent.

    Here θ = (π/2)(1 + tanh(x/saturation_scale)/half_width), and j = 1, …, frequency_count. The
    fields are saved with a model, so changing a default does not change saved predictions.
    """

    frequency_count: int = 8
    saturation_scale: float = 2.5
    half_width: float = 0.8
    decay_exponent: float = 1.25
    linear_weight: float = 0.5

    def evaluate(self, X: Float[NumericArray, "n d"]) -> Float[NumericArray, "n d functions"]:
        xp: Any = np if isinstance(X, np.ndarray) else jnp
        frequencies = np.arange(1, self.frequency_count + 1, dtype=X.dtype)[None, None]
        angle = (np.pi / 2) * (1 + xp.tanh(X / self.saturation_scale) / self.half_width)
        cosines = xp.cos(angle[:, :, None] * frequencies) * frequencies**-self.decay_exponent
        return xp.concatenate([self.linear_weight * X[:, :, None], cosines], 2)


class ARDAdditiveKernel(Kernel):
    """σ² k(s∘x, s∘z) + Σₐ cₐ² φ(xₐ)·φ(zₐ).

    The additive part detects several univariate effects from fewer rows than k does.

    Attributes:
        kernel: k.
        signal_variance: σ².
        inverse_lengthscale: s.
        additive_scale: c, or None for no additive part.
        basis: φ.
    """

    kernel: Kernel
    signal_variance: Float[Array, ""]
    inverse_lengthscale: Float[Array, " d"]
    additive_scale: Float[Array, " d"] | None
    basis: CosineBasis = eqx.field(static=True, default=CosineBasis())

    def _compute_additive_features(self, X: Float[Array, "n d"]) -> Float[Array, "n p"] | None:
        if self.additive_scale is None:
            return None
        return (self.additive_scale[None, :, None] * self.basis.evaluate(X)).reshape(len(X), -1)

    def features(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> tuple[Features, Features]:
        scale = self.inverse_lengthscale[None]
        A, B = self.kernel.features(X * scale, Z * scale)
        return (A, self._compute_additive_features(X)), (B, self._compute_additive_features(Z))

    def tile(self, A: Features, B: Features) -> Float[Array, "n m"]:
        joint = self.signal_variance * self.kernel.tile(A[0], B[0])
        return joint if self.additive_scale is None else joint + A[1] @ B[1].T

    def __call__(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        scale = self.inverse_lengthscale
        joint = self.signal_variance * self.kernel(x * scale, z * scale)
        additive = self._compute_additive_features(jnp.stack([x, z]))
        return joint if additive is None else joint + jnp.vdot(*additive)

    def cost(self, d: int) -> float:
        additive_cost = 20 + 2 * (self.basis.frequency_count + 1) * d
        return self.kernel.cost(d) + (0 if self.additive_scale is None else additive_cost)

    @property
    def symmetric(self) -> bool:
        return True

    def definite(self) -> bool | Bool[Array, ""] | None:
        return self.kernel.definite()

    def smooth(self) -> bool | None:
        return self.kernel.smooth()
