"""The package as it is installed."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import sb3_double_dueling
from tests.helpers import examples

ROOT = Path(__file__).parents[1]


def test_every_public_name_imports():
    assert all(getattr(sb3_double_dueling, name) for name in sb3_double_dueling.__all__)


def test_a_built_wheel_runs_the_readmes_line(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("sb3_double_dueling", "envs"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    wanted = {
        path.relative_to(source) for path in (source / "sb3_double_dueling").rglob("*") if path.is_file()
    }
    assert wanted <= {path.relative_to(site) for path in site.rglob("*")}
    assert not (site / "envs").exists()

    script = examples(ROOT / "README.md")[0].replace("model.learn(", "model.learn(200, ")
    script += "import sb3_double_dueling.envs as envs; print(envs.__file__, model.num_timesteps)"
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(site)},
        "capture_output": True,
        "text": True,
    }
    printed = subprocess.run([sys.executable, "-c", script], check=True, **options).stdout
    assert printed.strip() == f"{site / 'sb3_double_dueling' / 'envs' / '__init__.py'} 200"
    assert list(tmp_path.glob("runs/*/events.*"))
