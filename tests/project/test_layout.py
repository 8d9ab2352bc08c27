"""Rules for the repository's layout that import-linter cannot check."""

import ast
import importlib
import pkgutil
import re
from collections import Counter

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "paralleltrain"
#: torch documents its `_foreach` functions, despite their names.
PRIVATE_TORCH_NAME = re.compile(r"torch(\.\w+)*\._(?!_|foreach_)")


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + each.name for each in node.names)


def private_torch_names(path):
    names = dotted_names(path.read_text(encoding="utf-8"))
    return sorted(set(filter(PRIVATE_TORCH_NAME.match, names)))


def test_only_compat_uses_private_names_of_torchs_modules():
    found = {path: names for path in PACKAGE.rglob("*.py") if (names := private_torch_names(path))}
    assert {path.parent.name for path in found} == {"compat"}, found


def test_the_root_and_every_folder_have_few_modules():
    modules = Counter(path.parent for path in PACKAGE.rglob("[!_]*.py"))
    assert 0 < modules[PACKAGE] <= 8
    assert {folder: count for folder, count in modules.items() if count > 16} == {}


@pytest.mark.parametrize("package", ["benchmarks", "examples"])
def test_every_module_imports(package):
    """Some run only in slow tests, or on a GPU."""
    modules = [each.name for each in pkgutil.walk_packages([str(ROOT / package)], f"{package}.")]
    assert len(modules) > 10
    # That one trains as it is imported, and has a test of its own.
    for name in sorted(set(modules) - {"examples.custom_rule"}):
        importlib.import_module(name)


def test_the_fast_tier_names_tests_that_exist_in_every_folder():
    entries = (ROOT / "tests" / "fast.txt").read_text(encoding="utf-8").splitlines()
    for entry in entries:
        file, _, test = entry.removeprefix("--deselect=").partition("::")
        assert f"def {test}{'(' if test else ''}" in (ROOT / file).read_text("utf-8"), entry
    folders = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    assert {entry.split("/")[1] for entry in entries} == folders
