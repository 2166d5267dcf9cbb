"""Rules for the layout of the code and of the tests."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def imported_names(path):
    """The dotted name of everything that the file imports, also inside its functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def test_no_file_imports_a_test_file():
    """What two files share belongs in a helper module."""
    files = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    test_modules = {path.stem for path in files if path.stem.startswith("test_")}
    assert Path(__file__).stem in test_modules
    imports_of_tests = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in files
        for name in imported_names(path)
        if test_modules.intersection(name.split("."))
    ]
    assert imports_of_tests == []


def test_no_two_classes_of_the_package_have_one_name():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("vllm_kvevents/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert "Request" in names
    assert [name for name, count in names.items() if count > 1] == []
