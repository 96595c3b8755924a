"""`save` and `load`. A file is a zip archive of manifest.json and one .npy file for each array."""

import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .._kernels.base import KernelLike
from .._kernels.function import as_kernel
from .._models.gaussian_process.result import GaussianProcess, restore_posterior
from .._operators.expansion import KernelFunction
from .._selection.result import Selection
from .._tuning.scaling import StandardisedModel
from .._tuning.tune import Tuned
from . import custom_kernels
from .codec import Decoder, Encoder
from .schema import VERSION, find_record

type FilePath = str | os.PathLike[str]

_FORMAT_NAME = "kernels_jax"


def find_function(result: object) -> KernelFunction | None:
    """The fitted function inside a result, or None if it has none."""
    if isinstance(result, Selection | Tuned):
        return find_function(result.model)
    if isinstance(result, StandardisedModel):
        return result.fit
    if hasattr(result, "model_"):
        return find_function(result.model_)
    return result if isinstance(result, KernelFunction) else None


def _build_manifest(result: Any, encoder: Encoder) -> dict[str, Any]:
    f = find_function(result)
    if f is None or find_record(result) is None:
        raise TypeError(
            "result must be a fit, a selection, a result of tune or a fitted estimator of "
            f"kernels_jax, but is {result!r:.60}. Call save(path, result); pickle a pipeline or "
            "a subclass."
        )
    manifest: dict[str, Any] = {"format": _FORMAT_NAME, "version": VERSION, "own_kernel": None}
    omit: tuple[object, ...] = ()
    if custom_kernels.find_custom_kernels(f.kernel):
        manifest["own_kernel"] = custom_kernels.encode_kernel(f, encoder)
        omit += (f.kernel,)
    parameter = result.kernel if hasattr(result, "model_") else None
    if parameter is not None and custom_kernels.find_custom_kernels(as_kernel(parameter)):
        manifest["own_parameter"] = custom_kernels.encode_kernel_parameter(parameter, encoder)
        omit += (parameter,)
    return manifest | {"content": encoder.encode(result, omit)}


def _write_archive(path: Path, manifest: dict[str, Any], arrays: list[np.ndarray]) -> None:
    """Replace `path` atomically. An existing file keeps its permissions."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    # Private from its creation, if the file that it replaces may be.
    opener = lambda name, flags: os.open(name, flags, 0o600 if path.exists() else 0o666)
    try:
        with open(temporary_path, "xb", opener=opener) as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo("manifest.json"), json.dumps(manifest))
                for index, array in enumerate(arrays):
                    with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def save(path: FilePath, result: object) -> None:
    """Write a fit, a stack of fits, a selection, its model, a result of `tune` or an estimator.

    The file holds no pickle and no code. It replaces an existing file only once it is complete,
    and keeps that file's permissions.

    Examples:
        >>> import tempfile
        >>> f = kj.fit_ridge(kj.Gaussian(), [0.0, 1.0], [1.0, 2.0], lam=0.1)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     kj.save(f"{directory}/fit.kj", f)
        ...     bool(kj.load(f"{directory}/fit.kj")(0.5) == f(0.5))
        True
    """
    encoder = Encoder(as_numpy=hasattr(result, "model_"))
    manifest = _build_manifest(result, encoder)
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path is in {path.parent}, which does not exist. Create it first.")
    _write_archive(path, manifest, encoder.arrays)


def _build_corruption_error(path: FilePath, cause: Exception) -> ValueError:
    return ValueError(
        f"{path} is corrupt, or was not written by kernels_jax.save ({cause}). Check the path, "
        "or save the file again. For a pickle of release 0.1, use migrate_pickle."
    )


def _read_archive(path: FilePath) -> tuple[dict[str, Any], dict[int, np.ndarray]]:
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["format"] != _FORMAT_NAME or archive.testzip() is not None:
                raise ValueError("its format name or a checksum is wrong")
            if manifest["version"] <= VERSION:
                return manifest, {
                    int(Path(name).stem): np.load(archive.open(name), allow_pickle=False)
                    for name in archive.namelist()
                    if name.endswith(".npy")
                }
        except MemoryError:
            raise
        except Exception as error:
            raise _build_corruption_error(path, error) from error
    raise ValueError(
        f"{path} has format {manifest['version']}, and this release reads up to {VERSION}. "
        "Upgrade kernels_jax."
    )


def load(path: FilePath, kernel: KernelLike | None = None) -> Any:
    """Read what `save` wrote, bit for bit.

    Args:
        path: The file.
        kernel: Required if the fit had a custom function, network or kernel class: the kernel as
            it was passed to the fit, or only that function or network. Its code is used with the
            parameters in the file.

    Raises:
        ValueError: If the file is corrupt or of a later format, or `kernel` does not match it.
    """
    manifest, arrays = _read_archive(path)
    decoder = Decoder(manifest["version"], arrays)
    try:
        result = decoder.decode(manifest["content"])
        if (f := find_function(result)) is None:
            raise KeyError("model")
        # `result` was just built and is not shared yet, so it is completed in place.
        if encoded := manifest["own_kernel"]:
            vars(f)["kernel"] = custom_kernels.decode_kernel(f, encoded, kernel, decoder)
        elif kernel is not None and not custom_kernels.has_same_structure(kernel, f.kernel):
            raise ValueError("kernel does not match the built-in kernel in the file. Omit kernel.")
        if encoded := manifest.get("own_parameter"):
            result.kernel = custom_kernels.decode_kernel_parameter(encoded, kernel, decoder)
    except KeyError as error:
        raise _build_corruption_error(path, error) from error
    if isinstance(f, GaussianProcess):
        vars(f)["posterior"] = restore_posterior(f)
    return result
