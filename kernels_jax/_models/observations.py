"""Ridge regression on observations of linear functionals: values, derivatives, any operator."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays, frames
from .._kernels.base import KernelLike
from .._operators.differential import Operator, build_differential
from .._operators.execution import Backend
from .._operators.functionals import Functional, Values
from .._operators.inputs import Inputs, fill_ignored_rows
from .._solvers.linear import SolverName
from .data import OperatorData, OperatorGroup
from .fit import Fit
from .objective import FitOptions, run_fit
from .ridge import Ridge


class Observations(NamedTuple):
    """Observations yᵢ ≈ (L f)(xᵢ) of one linear operator L, for `fit_observations`.

    Attributes:
        X: The points, of shape (n, *point).
        y: The observed values, of shape (n, *outputs, *operator_outputs), or one number for all.
        operator: `operator(u, x)` is (L u)(x), for a scalar JAX function u and one point x. It
            must be linear in u, and may differentiate u to any order, evaluate it at other points
            and return an array. None observes f itself.
        weights: The factor of each squared error: one number, one for each row, or an array of
            shape (n, *operator_outputs).
    """

    X: ArrayLike
    y: ArrayLike
    operator: Operator | None = None
    weights: ArrayLike = 1.0


def _build_functional(
    name: str, operator: Operator | None, X: Float[Array, "n *point"], inputs: Inputs
) -> tuple[Functional, tuple[int, ...]]:
    """The functional, and the shape of the operator's output."""
    if operator is None:
        return Values(X), ()
    if not callable(operator):
        raise TypeError(f"{name} must be a function operator(u, x), but is {operator!r:.60}.")
    functional, shape, is_linear = build_differential(name, operator, X, inputs.point_ndim == 0)
    for coefficient in functional.coefficients:
        if coefficient is not None:
            inputs.checks.require_finite(f"A coefficient of {name}", coefficient)
    inputs.checks.require(
        is_linear.all(),
        f"{name} must be linear in u{{}}. Move terms without u into y, and linearise any others.",
    )
    return functional, shape


def _align_permuted_columns(
    table: frames.TableLike, candidates: Sequence[frames.ColumnLabels | None]
) -> frames.TableLike:
    """`table` in the order of the first of `candidates` that is a permutation of its labels."""
    given = sorted(frames.get_column_labels(table) or ())
    labels = next((labels for labels in candidates if labels and sorted(labels) == given), None)
    return frames.align_frame("y or weights", table, labels)


def _read_group(
    name: str, group: Observations, inputs: Inputs, y_labels: Sequence[frames.ColumnLabels | None]
) -> tuple[Array, Functional, Array, Array, tuple[int, ...] | None]:
    """The points, functional, targets and weights, and f's output shape unless y is a number."""
    table = frames.align_frame(f"{name}.X", group.X, inputs.column_labels)
    X = arrays.as_point_array(f"{name}.X", table)
    weights = arrays.as_numeric_array(f"{name}.weights", group.weights)
    inputs.checks.require_positive(f"{name}.weights", weights, or_zero=True)
    row_weights = weights.reshape(len(X), -1).sum(1) if weights.shape[:1] == (len(X),) else None
    X = inputs.read_points(f"{name}.X", table, fill_ignored_rows(X, row_weights))
    functional, shape = _build_functional(f"{name}.operator", group.operator, X, inputs)
    # The columns of a gradient are those of X.
    candidates = [inputs.column_labels, *y_labels] if shape == X.shape[1:] else y_labels
    y, weights = (
        arrays.cast_array(
            arrays.as_numeric_array(f"{name}.{field}", _align_permuted_columns(value, candidates)),
            inputs.dtype,
        )
        for field, value in (("y", group.y), ("weights", group.weights))
    )
    n, output_end = len(X), y.ndim - len(shape)
    if y.ndim and (output_end < 1 or y.size == 0 or (len(y), *y.shape[output_end:]) != (n, *shape)):
        raise ValueError(
            f"{name}.y has shape {y.shape}, but X has {n} rows and the operator returns shape "
            f"{shape}. Pass shape {(n, *shape)}, with any axes of f's outputs after the first."
        )
    if weights.shape not in ((), (n,), (n, *shape)):
        raise ValueError(
            f"{name}.weights has shape {weights.shape}. Pass one number, or shape {(n, *shape)}."
        )
    size = math.prod(shape)
    targets = y.reshape(n, -1, size) if y.ndim else y.reshape(1, 1, 1)
    weights = jnp.broadcast_to(weights.reshape(n if weights.ndim else 1, -1), (n, size))
    targets = jnp.where((weights[:, None] == 0) & ~jnp.isfinite(targets), 0, targets)
    inputs.checks.require_finite(f"{name}.y", targets)
    return X, functional, targets, weights, y.shape[1:output_end] if y.ndim else None


def fit_observations(
    kernel: KernelLike,
    observations: Observations | Sequence[Observations],
    lam: ArrayLike,
    *,
    centers: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    throw: bool = True,
    solver: SolverName = "auto",
    memory: int | None = None,
    mesh: Mesh | None = None,
    backend: Backend = "auto",
    key: Array | None = None,
) -> Fit:
    """Minimise Σ_groups (1/n) Σᵢ wᵢ ‖(L f)(xᵢ) − yᵢ‖² + λ‖f‖²_H, for n rows in each group.

    The fit is differentiable in the data, the kernel and whatever the operators close over. The
    other arguments are those of `fit_ridge`.

    Args:
        kernel: A positive semi-definite kernel. An operator of order p needs its derivatives of
            order p in each argument.
        observations: One or more groups, each with its own points and operator L.
        lam: λ, greater than zero.
        centers: Keep f within the span of k(·, z) for these points z, or for this many random
            points of all groups.

    Examples:
        >>> X = jnp.linspace(0, 1, 20)
        >>> growth = kj.Observations(X, 0.0, operator=lambda u, x: jax.grad(u)(x) - u(x))
        >>> f = kj.fit_observations(kj.Gaussian(), [growth, kj.Observations([0.0], 1.0)], 1e-5)
        >>> round(float(f(1.0)), 1)
        2.7
    """
    groups = [observations] if isinstance(observations, Observations) else observations
    if not isinstance(groups, Sequence) or {type(group) for group in groups} != {Observations}:
        raise TypeError(
            "observations must be one or more kj.Observations(X, y, operator, weights), but is "
            f"{observations!r:.60}."
        )
    names = [f"observations[{index}]" for index in range(len(groups))]
    read = lambda field: [
        arrays.as_numeric_array(f"{name}.{field}", getattr(group, field))
        for name, group in zip(names, groups, strict=True)
    ]
    arrays.as_point_array(f"{names[0]}.X", groups[0].X)
    # A Python number takes the precision of the arrays.
    typed = [x for x in (*read("X"), *read("y")) if x.ndim]
    inputs = Inputs(kernel, groups[0].X, *typed, finite=False)
    all_labels = (frames.get_column_labels(group.X) for group in groups)
    inputs.column_labels = next(filter(None, all_labels), None)
    y_labels = [frames.get_column_labels(group.y) for group in groups]
    all_points, functionals, all_targets, weights, shapes = zip(
        *(_read_group(*group, inputs, y_labels) for group in zip(names, groups, strict=True)),
        strict=True,
    )
    output_shapes = {shape for shape in shapes if shape is not None} or {()}
    if len(output_shapes) > 1:
        raise ValueError(
            f"The groups' y imply different output shapes of f: {sorted(output_shapes)}. Give each "
            "y the shape (n, *outputs, *operator_outputs)."
        )
    (outputs,) = output_shapes
    inputs.checks.require(
        jnp.stack([(w > 0).any() for w in weights]).any(),
        "The weights of all observations are zero{}. Give at least one row some weight.",
    )
    checked = tuple(
        OperatorGroup(L, jnp.broadcast_to(y, (len(w), math.prod(outputs), w.shape[1])), w)
        for L, y, w in zip(functionals, all_targets, weights, strict=True)
    )
    point_mask = jnp.concatenate([group.get_point_mask() for group in checked])
    data = OperatorData(checked, outputs, weights=point_mask)
    inputs.replace_points(jnp.concatenate(all_points))
    options = FitOptions(centers, tol, max_steps, throw, solver, None, memory, mesh, backend, key)
    return run_fit(Ridge("fit_observations"), inputs, data, {"lam": lam}, options)
