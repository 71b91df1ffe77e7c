"""The conventions of the code that no linter has a rule for."""

import ast
from collections import Counter
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
MAX_FILES = 18
NAME_FIELDS = ("id", "arg", "attr", "name", "asname")


def sources(*folders):
    return [path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]


@cache
def syntax():
    """Every node of the project's Python, with the file that it is in."""
    paths = sources("compressnas", "tests", "benchmarks")
    return [(path.relative_to(ROOT), node) for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def test_nothing_is_called_own():
    """A name says what is held."""
    found = [
        f"{path}:{node.lineno}"
        for path, node in syntax()
        if any(str(getattr(node, field, "")).strip("_").lower() == "own" for field in NAME_FIELDS)
    ]
    assert not found, "\n".join(found)


def test_every_class_says_in_a_sentence_what_it_is():
    found = [
        f"{path}:{node.lineno} {node.name}"
        for path, node in syntax()
        if isinstance(node, ast.ClassDef) and "." not in (ast.get_docstring(node) or "")
    ]
    assert not found, "\n".join(found)


def test_no_package_is_crowded():
    files = Counter(path.parent.relative_to(ROOT) for path in sources("compressnas"))
    assert files and not {package: count for package, count in files.items() if count > MAX_FILES}
