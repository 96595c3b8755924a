"""Reading pickles of release 0.1, which name private modules that no longer exist.

Each class is looked up in the schema by name, and its state is read as version 1 of the format.
"""

import pickle
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from .._kernels.base import Kernel
from .._kernels.function import Batched, Function, Mapped, as_kernel
from .._kernels.tracing import Closure
from .._operators.expansion import KernelFunction
from . import custom_kernels
from .archive import FilePath
from .schema import RECORDS_BY_NAME, Record, find_record

_WRAPPER_NAMES = ("Function", "_Plain", "Batched", "Mapped")


class _PickledCall:
    """The state of `_Call` in release 0.1: a function, and the non-array parts of its params."""

    fn: Callable[..., Any] | None
    structure: Any
    static: tuple[Any, ...]


class _PickledClosure(NamedTuple):
    """The arguments of `_unpickle` in release 0.1."""

    call: _PickledCall
    arguments: PyTree
    constants: tuple[Any, ...]


def _rebuild_wrapper(name: str, state: dict[str, Any]) -> Function | Mapped:
    """A kernel around custom code, from its state in release 0.1. It is not traced yet."""
    call, _, constants = state["fn"]
    params = eqx.combine(state["params"], jax.tree.unflatten(call.structure, call.static))
    kernel: Any
    if name == "Mapped":
        arguments = (params,) if call.fn is None else (call.fn, params)
        kernel = Mapped(state["kernel"], *arguments)
    elif name == "Function":
        kernel = Function(call.fn, params)
    else:
        kernel = Batched(params) if name == "Batched" else as_kernel(params)
    closure: Closure = kernel.fn
    vars(closure)["constants"] = constants
    return kernel


def _trace_custom_kernels(f: KernelFunction) -> None:
    """Trace the custom code in the kernel of `f` in place, and keep the pickled arrays."""
    if custom_kernels.find_custom_kernels(f.kernel):
        template = custom_kernels.get_first_in_stack(f, f.kernel)
        arrays = custom_kernels.get_stored_arrays(f.kernel)
        with jax.enable_x64(f.coef.dtype == np.float64):
            vars(f)["kernel"] = custom_kernels.bind_with_arrays(f, template, arrays)


class _Release01Unpickler(pickle.Unpickler):
    """Creates instances of today's classes, and afterwards converts their state in place."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.instances: list[tuple[str, Any]] = []

    def _build_factory(self, name: str, cls: Any, record: Record | None) -> type:
        def create_instance(_: type, *values: Any) -> Any:
            if record is not None and issubclass(cls, tuple):
                names = [field.name for field in record.fields if field.since == 1]
                return record.build_instance(dict(zip(names, values, strict=True)), version=1)
            self.instances.append((name, instance := object.__new__(cls)))
            return instance

        return type(name, (), {"__new__": create_instance})

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "kernels_jax":
            return super().find_class(module, name)
        if record := RECORDS_BY_NAME.get(name):
            cls = record.load_class()
            # A pickled pytree structure may refer to a kernel class without calling it.
            is_unchanged = all(f.since == 1 and f.attribute is None for f in record.fields)
            if is_unchanged and issubclass(cls, Kernel):
                return cls
            return self._build_factory(name, cls, record)
        if name in _WRAPPER_NAMES:
            wrappers = (Function, type(as_kernel(max)), Batched, Mapped)
            return self._build_factory(name, wrappers[_WRAPPER_NAMES.index(name)], None)
        helpers = {"_Call": _PickledCall, "_unpickle": _PickledClosure, "_one_by_one": Batched}
        if name in helpers:
            return helpers[name]
        raise ValueError(
            f"The pickle holds a {module}.{name}, which migrate_pickle does not convert. It "
            "converts the estimators, fits, selections and kernels of release 0.1."
        )

    def load(self) -> Any:
        result = super().load()
        # In reverse order of creation, so that an instance is converted after its parts.
        for name, instance in reversed(self.instances):
            state = dict(vars(instance))
            if record := find_record(instance):
                converted = record.build_instance(state, version=1)
                obsolete = [field.name for field in record.fields]
            else:
                converted, obsolete = _rebuild_wrapper(name, state), list(state)
            for key in obsolete:
                vars(instance).pop(key, None)
            vars(instance).update(vars(converted))
        for _, instance in self.instances:
            if isinstance(instance, KernelFunction):
                _trace_custom_kernels(instance)
            elif hasattr(instance, "feature_names_in_") and hasattr(instance, "model_"):
                # Release 0.1 kept the column labels only on the estimator.
                vars(instance.model_)["names"] = tuple(instance.feature_names_in_)
        return result


def migrate_pickle(path: FilePath) -> Any:
    """Read a pickle that release 0.1 wrote, which `pickle.load` can no longer open.

    It may hold estimators, fits, selections or kernels, also inside a pipeline or another
    container. Store the result with `save`. Like `pickle.load`, this runs code from the file, so
    use it only on files that you trust.
    """
    # Without x64, JAX would round float64 arrays as it unpickles them.
    with open(path, "rb") as file, jax.enable_x64(True):
        return _Release01Unpickler(file).load()
