"""Conversion between objects of the schema and JSON that refers to arrays by index."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._checks import frames
from .._kernels.base import Kernel
from .._kernels.function import Mapped
from .schema import RECORDS_BY_NAME, find_record

type Json = dict[str, Any] | list[Any] | str | int | float | bool | None

_SPLITTER_MODULE = "sklearn.model_selection"


@dataclasses.dataclass
class Encoder:
    """Encodes values, and collects their arrays in `arrays`.

    With `as_numpy` all arrays load as NumPy, which keeps float64 whatever JAX's setting.
    """

    as_numpy: bool
    arrays: list[np.ndarray] = dataclasses.field(default_factory=list)

    def encode(self, value: Any, omit: tuple[object, ...] = ()) -> Json:
        """Encode `value`, with null for each object inside it that is in `omit`."""
        encode = lambda item: self.encode(item, omit)
        encode_values = lambda items: {key: encode(item) for key, item in items.items()}
        if any(value is item for item in omit):
            return None
        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"objects": encode(value.tolist())}
        if isinstance(value, np.generic):
            return {"scalar": encode(np.asarray(value))}
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            data, impl = jax.random.key_data(value), jax.random.key_impl(value)
            return {"key": encode(data), "impl": str(impl)}
        if isinstance(value, jax.Array | np.ndarray):
            self.arrays.append(np.asarray(value))
            is_numpy = self.as_numpy or isinstance(value, np.ndarray)
            return {"numpy" if is_numpy else "jax": len(self.arrays) - 1}
        if record := find_record(value):
            return {"class": record.name, "fields": encode_values(record.get_values(value))}
        if isinstance(value, Kernel):
            inner = encode(value.kernel) if type(value) is Mapped else None
            return {"own": type(value).__name__, "inner": inner}
        if isinstance(value, dict):
            return {"dict": encode_values(value)}
        if isinstance(value, list):
            return {"list": list(map(encode, value))}
        if isinstance(value, tuple | range):
            return list(map(encode, value))
        if value is None or isinstance(value, str | int | float):
            return value
        if type(value).__module__.startswith(_SPLITTER_MODULE):
            parameters = encode_values(_get_splitter_parameters(value))
            return {"splitter": type(value).__name__, "parameters": parameters}
        if hasattr(value, "__array__") and frames.get_column_labels(value) is None:
            return encode(np.asarray(value))
        raise TypeError(
            f"save cannot store {value!r:.60}, of type {type(value).__name__}. If it is a "
            "parameter of a fitted estimator, such as cv, replace it with set_params first: "
            "predictions do not depend on it."
        )


def _get_splitter_parameters(splitter: Any) -> dict[str, Any]:
    # Repeated splitters keep the arguments of the splitter that they repeat in `cvargs`.
    values = vars(splitter) | getattr(splitter, "cvargs", {})
    return {name: values[name] for name in inspect.signature(type(splitter)).parameters}


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Decodes what `Encoder` produced.

    Attributes:
        version: The format version of the file.
        arrays: The arrays of the file, by index.
        build_custom_kernel: Returns the next custom kernel. For a `Mapped` its argument decodes
            the inner kernel, and otherwise it is None.
    """

    version: int
    arrays: dict[int, np.ndarray]
    build_custom_kernel: Callable[[Callable[[], Kernel] | None], Kernel] | None = None

    def decode(self, encoded: Json) -> Any:
        """Raises KeyError if `encoded` does not follow the schema."""
        decode_values = lambda items: {key: self.decode(item) for key, item in items.items()}
        match encoded:
            case {"numpy": int(index)}:
                return self.arrays[index]
            case {"jax": int(index)}:
                if self.arrays[index].dtype == np.float64 and not jax.enable_x64.value:
                    raise ValueError(
                        "This file holds float64 arrays, which JAX would round to float32. Call "
                        "jax.config.update('jax_enable_x64', True) before load."
                    )
                return jnp.asarray(self.arrays[index])
            case {"key": data, "impl": impl}:
                return jax.random.wrap_key_data(self.decode(data), impl=impl)
            case {"scalar": array}:
                return self.decode(array)[()]
            case {"objects": items}:
                return np.array(self.decode(items), object)
            case {"class": name, "fields": fields}:
                return RECORDS_BY_NAME[name].build_instance(decode_values(fields), self.version)
            case {"own": _, "inner": inner} if self.build_custom_kernel:
                return self.build_custom_kernel((lambda: self.decode(inner)) if inner else None)
            case {"splitter": name, "parameters": parameters}:
                splitter_class = vars(pkgutil.resolve_name(_SPLITTER_MODULE))[name]
                if not hasattr(splitter_class, "get_n_splits"):
                    raise KeyError(name)
                return splitter_class(**decode_values(parameters))
            case {"dict": items}:
                return decode_values(items)
            case {"list": items}:
                return list(map(self.decode, items))
            case dict():
                raise KeyError(*encoded)
            case list():
                return tuple(map(self.decode, encoded))
        return encoded
