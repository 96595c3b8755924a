import dataclasses
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import kernels_jax as kj
from kernels_jax._io.schema import RECORDS

from . import custom_kernels, write_stored_files
from .custom_kernels import Cauchy
from .reference import assert_close, generate_problem
from .test_inputs import FITS, parametrize_fits_with_slow_marker

STORED = Path(__file__).parent / "stored"
K = 2.0 * kj.Gaussian([1.0, 2.0, 3.0]) + kj.Polynomial(3) * kj.Matern52()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.kj"


def assert_identical(a, b):
    assert type(a) is type(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


@parametrize_fits_with_slow_marker
def test_round_trip(fit, path, dtype):
    X, y = generate_problem(dtype=dtype)
    f = fit(K, X, y)
    kj.save(path, f)
    assert_identical(kj.load(path), f)
    assert jax.tree.structure(kj.load(path)) == jax.tree.structure(f)


@pytest.mark.slow
def test_selection_in_a_new_process(path, tmp_path, float32):
    X, y = generate_problem(100)
    selection = kj.select_variables(pd.DataFrame(X, columns=["a", "größe", "c"]), y)
    kj.save(path, selection)
    np.save(tmp_path / "X.npy", X)
    code = "import kernels_jax as kj, numpy as np\n"
    code += "np.save('y', kj.load('fit.kj').model(np.load('X.npy')))"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), selection.model(X))
    assert repr(kj.load(path)) == repr(selection)


def build_network(seed, width=4):
    return eqx.nn.MLP(3, 2, width, 1, jnp.tanh, key=jax.random.key(seed))


def make_rational_kernel(power):
    return lambda x, z: (1 + jnp.sum((x - z) ** 2)) ** -power


@pytest.mark.parametrize(
    ("saved", "matching", "different"),
    [
        (make_rational_kernel(1.0), make_rational_kernel(1.0), make_rational_kernel(1.01)),
        (Cauchy(2.0) + kj.Linear(), Cauchy(), kj.Gaussian()),
        (kj.Mapped(kj.Gaussian(2.0), build_network(0)), build_network(1), build_network(0, 5)),
        (
            kj.Mapped(Cauchy(), jnp.sin),
            kj.Mapped(Cauchy(3.0), jnp.sin),
            kj.Mapped(Cauchy(), jnp.cos),
        ),
    ],
)
@pytest.mark.parametrize("lam", [0.1, [0.1, 0.01]])
def test_custom_kernel_is_restored_and_checked(saved, matching, different, lam, path):
    X, y = generate_problem()
    f = (
        kj.path(kj.fit_ridge, saved, X, y, lam=lam)
        if np.ndim(lam)
        else kj.fit_ridge(saved, X, y, lam)
    )
    kj.save(path, f)
    np.testing.assert_array_equal(kj.load(path, matching)(X), f(X))
    with pytest.raises(ValueError, match="Pass it back in"):
        kj.load(path)
    with pytest.raises(ValueError, match="does not match the saved kernel"):
        kj.load(path, different)


def test_corrupt_or_newer_file_raises(path):
    kj.save(path, FITS["ridge"](K, *generate_problem()))
    original = path.read_bytes()
    flipped = original[:-3000] + bytes([original[-3000] ^ 1]) + original[-2999:]
    for content in (b"", original[: len(original) // 2], flipped, b"x,y\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="corrupt, or was not written"):
            kj.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": "kernels_jax", "version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        kj.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    f = FITS["ridge"](K, *generate_problem())
    kj.save(path, f)
    before = path.read_bytes()
    monkeypatch.setattr(np, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kj.save(path, f)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_float64_is_not_rounded(path):
    kj.save(path, FITS["ridge"](K, *generate_problem()))
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        kj.load(path)


@pytest.mark.parametrize("name", ["kernels", "derivative", "network", "selection", "tuned"])
def test_format_1_loads_with_the_same_predictions(name):
    """Together the files hold every class of the format. Never rewrite them."""
    result = kj.load(STORED / f"1-{name}.kj", build_network(1) if name == "network" else None)
    expected = json.loads((STORED / "1-predictions.json").read_text())
    predicted = getattr(result, "model", result)(np.array(expected["X"]))
    assert_close(predicted, np.array(expected[name]), 1e-3)  # float32, on any machine


PICKLE_PREDICTIONS = json.loads((STORED / "0.1-predictions.json").read_text())


def predict_on_stored_points(result):
    X = np.array(PICKLE_PREDICTIONS["X"])
    if hasattr(result, "feature_names_in_"):
        X = pd.DataFrame(X, columns=result.feature_names_in_)
    return getattr(result, "predict", getattr(result, "model", result))(X)


CUSTOM_KERNEL = (
    Cauchy()
    + kj.Mapped(kj.Gaussian(), custom_kernels.scale_columns, {"scale": jnp.ones(3)})
    + custom_kernels.evaluate_gaussian
)


def test_format_1_restores_the_arrays_of_custom_kernels_in_order():
    fit = kj.load(STORED / "1-custom-kernel.kj", CUSTOM_KERNEL)
    expected = np.array(PICKLE_PREDICTIONS["custom-kernel-fit"])
    assert_close(predict_on_stored_points(fit), expected, 1e-4)


@pytest.mark.parametrize(
    "name", ["ridge", "coefficient", "derivative-penalty", "selection", "fit", "custom-kernel"]
)
def test_pickle_of_release_0_1_migrates_and_saves(name, path, float32):
    pickle_path = STORED / f"0.1-{name}.pickle"
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(pickle_path.read_bytes())
    result = kj.migrate_pickle(pickle_path)
    tolerance = 1e-4 if name in ("selection", "fit") else 1e-7
    assert_close(predict_on_stored_points(result), np.array(PICKLE_PREDICTIONS[name]), tolerance)
    kj.save(path, result)
    loaded = kj.load(path, CUSTOM_KERNEL if name == "custom-kernel" else None)
    assert type(loaded) is type(result) and vars(loaded).keys() <= vars(result).keys()
    np.testing.assert_array_equal(
        predict_on_stored_points(loaded), predict_on_stored_points(result)
    )


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_schema_lists_every_field(record):
    cls, stored = record.load_class(), {field.python_name for field in record.fields}
    if hasattr(cls, "get_params"):
        assert {name for name in stored if name == name.strip("_")} == set(
            cls().get_params(deep=False)
        )
    else:
        fields = getattr(cls, "_fields", None) or [f.name for f in dataclasses.fields(cls)]
        assert stored == set(fields)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_save_keeps_the_mode_of_an_existing_file(mode, path):
    path.touch()
    path.chmod(mode)
    kj.save(path, kj.fit_ridge(kj.Gaussian(), *generate_problem(), 1e-3))
    assert path.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("large_term", [lambda x, z: (1 + x @ z) ** 4, lambda x, z: 300.0])
def test_load_detects_a_difference_in_a_small_term(large_term, path, float32):
    def make_kernel(width):
        return lambda x, z: large_term(x, z) + jnp.exp(-jnp.sum((x - z) ** 2) / width**2)

    X, y = generate_problem(dtype=float32)
    kj.save(path, fit := kj.fit_ridge(make_kernel(1.0), X, y, 1e-2))
    np.testing.assert_array_equal(kj.load(path, make_kernel(1.0))(X), fit(X))
    with pytest.raises(ValueError, match="does not match the saved kernel"):
        kj.load(path, make_kernel(1.2))


def test_float64_fit_keeps_its_precision_without_x64():
    X, y = generate_problem()
    fit = kj.fit_ridge(kj.Gaussian(5.0), X, y, 1e-11)
    values, gradients = np.asarray(fit(X)), np.asarray(fit.gradient(X))
    pickled, on_host = pickle.dumps(fit), pickle.dumps(jax.device_get(fit))
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            pickle.loads(pickled)
        for f in (fit, pickle.loads(on_host)):
            assert_close(f(X), values, 1e-6)
            assert_close(jax.jit(f)(X), values, 1e-5)
            assert_close(jax.vmap(jax.jacfwd(f))(jnp.asarray(X)), gradients, 1e-4)


def test_random_keys_in_a_custom_kernel_are_saved(path):
    def project(params, x):
        return jax.random.normal(params["key"], (2, 3), x.dtype) @ x

    make_kernel = lambda seed: kj.Mapped(kj.Gaussian(), project, {"key": jax.random.key(seed)})
    X, y = generate_problem()
    kj.save(path, fit := kj.fit_ridge(make_kernel(0), X, y, 1e-3))
    np.testing.assert_array_equal(kj.load(path, make_kernel(1))(X), fit(X))


@pytest.mark.parametrize("stored_path", sorted(STORED.glob("2-*.kj")), ids=lambda path: path.stem)
def test_format_2_loads_with_the_same_predictions(stored_path):
    name = stored_path.stem.removeprefix("2-")
    result = kj.load(stored_path, write_stored_files.KERNELS_TO_PASS.get(name))
    expected = json.loads((STORED / "2-predictions.json").read_text())[name]
    assert_close(write_stored_files.predict(result), np.array(expected), 1e-3)


def test_model_of_a_migrated_estimator_matches_columns_by_label():
    model = kj.migrate_pickle(STORED / "0.1-ridge.pickle").model_
    frame = pd.DataFrame(PICKLE_PREDICTIONS["X"], columns=["a", "b", "c"])
    assert_close(model(frame.iloc[:, ::-1]), np.array(PICKLE_PREDICTIONS["ridge"]), 1e-7)
