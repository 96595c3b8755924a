"""Naming the extra that a missing import belongs to."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This part of kernels_jax needs {error.name}. Install the {extra!r} extra: "
            f"pip install '.[{extra}]' in a clone."
        ) from error
