"""Imports point only downward, as docs/architecture.md lists them."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "sb3_double_dueling"


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_downward():
    table = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").partition("## Seams")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("| ")]
    depth = {name: level for level, row in enumerate(rows) for name in re.findall(r"`(\w+)/?`", row)}
    for path in PACKAGE.rglob("*.py"):
        part = Path(path.relative_to(PACKAGE).parts[0]).stem
        for name in imported(path) if not part.startswith("__") else ():
            package, _, rest = name.partition(".")
            if package == PACKAGE.name and not rest.startswith("__") and rest:
                assert depth[rest.partition(".")[0]] >= depth[part], f"{path} imports {name}"


def test_envs_need_only_gymnasium_and_numpy():
    used = {name.partition(".")[0] for path in (ROOT / "envs").glob("*.py") for name in imported(path)}
    assert used - sys.stdlib_module_names == {"gymnasium", "numpy", "pygame"}


def test_importing_the_package_does_not_import_torch():
    script = "import sys, sb3_double_dueling.cli; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
