"""Keeping a float64 function in float64 while JAX's x64 mode is off.

Rounding the coefficients of an ill-conditioned fit to float32 can change every digit of its values.
"""

import functools
from collections.abc import Callable
from typing import Any, Concatenate

import jax
import numpy as np
from jax import Array

from .._module import is_traced

_FLOAT64_KEY = "_has_float64"


def _has_float64(tree: object) -> bool:
    return any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(tree))


def check_not_rounded(function: Any) -> None:
    """Raise if a transformation rounded the NumPy arrays of a float64 fit, as x64 is off."""
    is_rounded = getattr(function, "is_float64", False) and function.coef.dtype != np.float64
    if is_rounded and is_traced(function.coef) and not jax.enable_x64.value:
        raise ValueError(
            "This fit is float64, but its arrays were rounded to float32 as an argument of a JAX "
            "transformation while jax_enable_x64 is off. Close over the model, or first call "
            "model = jax.device_put(model) inside `with jax.enable_x64(True):`."
        )


def evaluate_in_own_precision[T, **P](
    method: Callable[Concatenate[T, P], Array],
) -> Callable[Concatenate[T, P], Array]:
    """With x64 off, run a method of a float64 function in float64 and round only its result."""

    @functools.wraps(method)
    def wrapped(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Array:
        if jax.enable_x64.value or self.coef.dtype != np.float64:
            check_not_rounded(self)
            return method(self, *args, **kwargs)
        with jax.enable_x64(True):
            return method(self, *args, **kwargs).astype(np.float32)

    return wrapped


def get_pickle_state(function: Any) -> dict[str, Any]:
    """A `__getstate__` that records the precision of `function.coef`."""
    return vars(function) | {_FLOAT64_KEY: _has_float64(function.coef)}


def set_pickle_state(function: Any, state: dict[str, Any]) -> None:
    """A `__setstate__` that raises if JAX rounded the arrays in `state` as it restored them."""
    vars(function).update(state)
    if vars(function).pop(_FLOAT64_KEY, False) and not _has_float64(function.coef):
        raise ValueError(
            "This fit holds float64 arrays, which JAX rounded to float32 as it restored them. Call "
            "jax.config.update('jax_enable_x64', True) before unpickling or copying it."
        )
