"""The fields of a kernel as nested scikit-learn parameters, such as `kernel__left__lengthscale`."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np

from .._checks.frames import check_unlabelled
from .._kernels.base import Kernel
from .._kernels.function import as_kernel
from .._kernels.tracing import Closure

SEPARATOR = "__"


def _get_children(node: object) -> dict[str, Any]:
    if isinstance(node, dict):
        return {key: value for key, value in node.items() if isinstance(key, str)}
    if not isinstance(node, Kernel):
        return {}
    values = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return {name: value for name, value in values.items() if not isinstance(value, Closure)}


def get_nested_parameters(prefix: str, node: object) -> dict[str, Any]:
    """The fields of a kernel and of the kernels and dictionaries inside it, by full name."""
    parameters: dict[str, Any] = {}
    for key, child in _get_children(node).items():
        name = prefix + SEPARATOR + key
        parameters |= {name: child} | get_nested_parameters(name, child)
    return parameters


def replace_nested_parameter(node: Any, keys: Sequence[str], value: Any) -> Any:
    """A copy of `node` with `value` at the path `keys`, converted as the constructor would."""
    if not keys:
        if isinstance(node, Kernel):
            return as_kernel(value)
        return np.asarray(value, float) if eqx.is_inexact_array(node) else value
    check_unlabelled(keys[-1], value)
    child = replace_nested_parameter(_get_children(node)[keys[0]], keys[1:], value)
    if isinstance(node, dict):
        return node | {keys[0]: child}
    (field,) = (field for field in dataclasses.fields(node) if field.name == keys[0])
    convert = field.metadata.get("converter")
    # Some constructors do not take their fields, so dataclasses.replace does not apply.
    node = copy.copy(node)
    vars(node)[field.name] = convert(child) if convert else child
    return node
