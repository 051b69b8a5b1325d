"""These rules of the layout are those that `import-linter` cannot hold."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpuhop
from gpuhop.backends.kinds import KINDS
from gpuhop.transport import bundle

PACKAGE = Path(gpuhop.__file__).parent
MODULES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
IMPORT_ALL = """
import importlib, sys, zipfile
sys.path.insert(0, sys.argv[1])
names = [name[:-3] for name in zipfile.ZipFile(sys.argv[1]).namelist() if name.startswith("gpuhop/") and name.endswith(".py")]
for name in names:
    if "cloudpickle" not in name:  # That is for the job's own Python, which must be as new as the client's.
        importlib.import_module(name.replace("/__init__", "").replace("/", "."))
        print(name)
"""


def places(is_wrong, within=lambda path: True):
    """Return each place in the source at which a node breaks a rule."""
    trees = ((path, tree) for path, tree in MODULES.items() if within(path))
    return [f"{path}:{node.lineno}" for path, tree in trees for node in ast.walk(tree) if is_wrong(node)]


def compares_a_kind(node):
    if not isinstance(node, ast.Compare):
        return False
    sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
    names_a_kind = any(isinstance(each, ast.Constant) and each.value in KINDS for each in ast.walk(node))
    is_of_target = any(re.search(r"target[._]kind$", side) for side in sides)
    return is_of_target or (names_a_kind and any(re.search(r"\bkind\W*$", side) for side in sides))


@pytest.mark.parametrize(
    "source", ["target.kind == other", "t.kind in ('runpod', 'modal')", "job.target_kind == 'runai'"]
)
def test_the_rule_on_kinds_sees_a_breach(source):
    assert compares_a_kind(ast.parse(source, mode="eval").body)


def test_nothing_outside_backends_asks_for_a_targets_kind():
    assert places(compares_a_kind, lambda path: path.parts[0] != "backends") == []


def test_what_travels_imports_only_itself_and_the_standard_library():
    def is_foreign(node):
        if isinstance(node, ast.ImportFrom) and not node.level:
            return node.module.partition(".")[0] not in sys.stdlib_module_names
        return isinstance(node, ast.Import) and any(
            each.name.partition(".")[0] not in sys.stdlib_module_names for each in node.names
        )

    # A payload runs in the job's own Python, and may import the job's packages.
    assert places(is_foreign, lambda path: path.parts[0] == "remote" and "payloads" not in path.parts) == []


@pytest.mark.runner
def test_every_module_that_travels_can_be_imported_from_the_bundle(tmp_path):
    (tmp_path / "runner.pyz").write_bytes(bundle.build())
    argv = [os.environ.get("RUNNER_PYTHON", sys.executable), "-I", "-S", "-c", IMPORT_ALL, tmp_path / "runner.pyz"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) == sum(path.parts[0] == "remote" for path in MODULES)
