"""The linter, the formatter and the type checker pass, and imports are layered and acyclic."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "command", ["ruff check", "ruff format --check", "ty check --error-on-warning fnm_jax"]
)
def test_static_checks_pass(command):
    process = subprocess.run(
        [sys.executable, "-m", *command.split()],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr


def test_top_level_imports_follow_the_documented_layers():
    architecture = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    layers = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", architecture, re.MULTILINE)
    for path in (ROOT / "fnm_jax").glob("[!_]*/**/*.py"):
        package = path.relative_to(ROOT).parts[1]
        imported = re.findall(r"^from fnm_jax(?:\.| import )(\w+)", path.read_text("utf-8"), re.MULTILINE)
        assert set(imported) <= set(layers[: layers.index(package) + 1]), path


def iterate_runtime_imports(node):
    """Yield the dotted name of each import below `node`, at any depth, except under `if TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, f"expected an absolute import, got: {ast.unparse(node)}"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    is_type_checking = isinstance(node, ast.If) and ast.unparse(node.test).split(".")[-1] == "TYPE_CHECKING"
    for child in node.orelse if is_type_checking else ast.iter_child_nodes(node):
        yield from iterate_runtime_imports(child)


def find_import_cycle(sources):
    """Return the module names on one import cycle, or None. `sources` maps module names to source code."""
    graph = {}
    for module, source in sources.items():
        names = iterate_runtime_imports(ast.parse(source))
        graph[module] = {name if name in sources else name.rpartition(".")[0] for name in names}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize(
    ("source", "has_cycle"),
    [
        ("import package.a", True),
        ("from package import a", True),
        ("def load():\n    from package.a import name", True),
        ("if TYPE_CHECKING:\n    from package.a import name", False),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    from package.a import name", True),
    ],
)
def test_cycle_search_counts_only_runtime_imports(source, has_cycle):
    cycle = find_import_cycle({"package.a": "from package.b import name", "package.b": source})
    assert (cycle is not None) == has_cycle


def test_modules_have_no_import_cycle():
    sources = {}
    for path in (ROOT / "fnm_jax").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        sources[module] = path.read_text(encoding="utf-8")
    assert find_import_cycle(sources) is None
