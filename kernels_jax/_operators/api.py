"""`gram` and `matvec`."""

from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays
from .._kernels.base import Kernel, KernelLike
from .execution import Backend, ExecutionConfig
from .gram import Gram
from .inputs import Inputs


def _check_point_sets(
    kernel: KernelLike, X: ArrayLike, Z: ArrayLike | None, *others: arrays.NumericArray
) -> tuple[Inputs, Array | None]:
    raw = None if Z is None or Z is X else arrays.as_numeric_array("Z", Z)
    inputs = Inputs(kernel, X, raw, *others, finite=False)
    return inputs, None if raw is None else inputs.read_points("Z", Z, raw, finite=False)


def _materialise(execution: ExecutionConfig, kernel: Kernel, X: Array, Z: Array | None) -> Array:
    return Gram(kernel, X, Z, execution).materialise()


def gram(
    kernel: KernelLike,
    X: ArrayLike,
    Z: ArrayLike | None = None,
    *,
    memory: int | None = None,
    mesh: Mesh | None = None,
    backend: Backend = "auto",
) -> Float[Array, "n m"]:
    """The matrix K[i, j] = k(X[i], Z[j]). Z defaults to X.

    Raises:
        MemoryError: If K is larger than `memory` bytes.

    Examples:
        >>> kj.gram(kj.Linear(), [1.0, 2.0]).tolist()
        [[1.0, 2.0], [2.0, 4.0]]
    """
    inputs, Z = _check_point_sets(kernel, X, Z)
    execution = ExecutionConfig.from_options(memory, mesh, backend, (inputs.X, Z))
    n, m = inputs.X.shape[0], (inputs.X if Z is None else Z).shape[0]
    execution.require_memory(
        f"A {n} × {m} kernel matrix",
        n * m * inputs.dtype.itemsize,
        "Use matvec or solve, which do not store it.",
    )
    return inputs.checks.enforce(execution.run(_materialise, inputs.kernel, inputs.X, Z), mesh)


def _multiply(
    execution: ExecutionConfig, kernel: Kernel, X: Array, Z: Array | None, v: Array
) -> Array:
    product = Gram(kernel, X, Z, execution).matmul(v.reshape(v.shape[0], -1))
    return product.reshape(X.shape[0], *v.shape[1:])


def matvec(
    kernel: KernelLike,
    X: ArrayLike,
    Z: ArrayLike | None,
    v: ArrayLike,
    *,
    memory: int | None = None,
    mesh: Mesh | None = None,
    backend: Backend = "auto",
) -> Float[Array, "n ..."]:
    """K @ v for K[i, j] = k(X[i], Z[j]), without storing K. v is (m,) or (m, t).

    Examples:
        >>> kj.matvec(kj.Linear(), [1.0, 2.0], [1.0, 2.0], [1.0, 1.0]).tolist()
        [3.0, 6.0]
    """
    v = arrays.as_numeric_array("v", v)
    inputs, Z = _check_point_sets(kernel, X, Z, v)
    m = (inputs.X if Z is None else Z).shape[0]
    v = arrays.cast_array(arrays.check_row_count("v", v, m, of="Z"), inputs.dtype)
    execution = ExecutionConfig.from_options(memory, mesh, backend, (inputs.X, Z, v))
    return inputs.checks.enforce(execution.run(_multiply, inputs.kernel, inputs.X, Z, v), mesh)
