"""profile(A₁B₁ᵀ, …, AᵣBᵣᵀ) @ V on tensor cores: in one kernel if that fits, else tile by tile."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..devices import ACCELERATOR_PROFILE
from ..execution import ExecutionConfig
from ..tiles import sum_tiles
from .launch import choose_launch_config
from .operands import Factors, SplitFactors
from .profile import compile_profile

_SINGLE_DEVICE = ExecutionConfig(0, None, "xla", ACCELERATOR_PROFILE, is_platform_known=True)


def compute_product(
    profile: Callable[..., Array],
    pairs: Sequence[Factors],
    V: Float[Array, "m t"],
    entry_count: int,
    is_interpreted: bool,
) -> Float[Array, "n t"]:
    factors = [SplitFactors.from_factors(*pair) for pair in pairs]
    compiled = compile_profile(profile, len(pairs))
    depths = [factor.left.shape[1] for factor in factors]
    launch = choose_launch_config(len(pairs[0][0]), len(V), V.shape[1], depths)
    if launch is not None and compiled is not None:
        # Importing Pallas takes a second, which a program on a CPU need not spend.
        from .mosaic import run_kernel

        program, compute_scalars = compiled
        return run_kernel(program, compute_scalars(), factors, V, launch, is_interpreted)

    # Factors too deep for shared memory make the product, not the stored tile, the main cost.
    multiply = functools.partial(jnp.matmul, precision="default", preferred_element_type=np.float32)

    def multiply_tile(left: list[tuple[Array, Array]], right: list[Array], V: Array) -> Array:
        values = (s[:, None] * multiply(a, b.T) for (a, s), b in zip(left, right, strict=True))
        tile = jax.vmap(jax.vmap(profile))(*values)
        return (tile * V.T).sum(1, keepdims=True) if V.shape[1] == 1 else tile @ V

    left, right = [(f.left, f.row_scale) for f in factors], [f.right for f in factors]
    return sum_tiles(multiply_tile, left, right, V, entry_count, _SINGLE_DEVICE)
