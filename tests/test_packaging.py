import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROBE = """
import importlib.resources, jax
before = dict(jax.config.values)
import kernels_jax as kj
assert {name: jax.config.values[name] for name in before} == before
assert importlib.resources.files(kj).joinpath("py.typed").is_file()
for extra in ("sklearn", "plot"):
    try:
        importlib.import_module(f"kernels_jax.{extra}")
    except ModuleNotFoundError as error:
        print(error)
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_cleanly_and_runs_the_demo(source, tmp_path):
    python, target = tmp_path / "env/bin/python", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip = lambda *args: run(python, "-m", "pip", "-q", *args, cwd=tmp_path)
    if source == "wheel":
        pip("wheel", "--no-deps", ROOT)
        target = next(tmp_path.glob("*.whl")).as_uri()
    pip("install", "--no-compile", f"kernels_jax @ {target}")
    missing = run(python, "-c", PROBE, cwd=tmp_path)
    assert "'sklearn' extra" in missing and "'plot' extra" in missing
    pip("install", "--no-compile", f"kernels_jax[sklearn] @ {target}")
    assert "5 of 50 variables" in run(python, "-m", "kernels_jax.demo", cwd=tmp_path)
