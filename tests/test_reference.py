"""The manual lists every public name with its actual signature, and has no broken link."""

import enum
import functools
import inspect
import re
from pathlib import Path

import pytest

import fnm_jax as fnm

ROOT = Path(__file__).parents[1]
RESULT_CLASSES = (
    fnm.Solution,
    fnm.Eigenpairs,
    fnm.Trajectory,
    fnm.Batch,
    fnm.ParametricSolver,
    fnm.TracedSolution,
    fnm.History,
    fnm.Result,
)
PUBLIC_SPECIAL_METHODS = {"__call__", "__getitem__", "__len__"}


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def parse_entries(text):
    """Return each name in backticks, paired with its parameter list or an empty string."""
    return re.findall(r"`([\w.]+)(\([^`]*\))?`", text)


def read_api_entries():
    return dict(parse_entries(" ".join(re.findall(r"^\| (`.*?) \|", read_page("docs/api.md"), re.MULTILINE))))


def get_public_members(cls):
    if issubclass(cls, enum.Enum):
        return set(cls.__members__)
    names = {*dir(cls), *re.findall(r"\bself\.(\w+)", inspect.getsource(cls))}
    annotations = inspect.get_annotations(cls)
    return {
        name for name in {*names, *annotations} if name in PUBLIC_SPECIAL_METHODS or not name.startswith("_")
    }


def get_parameters(function):
    # Box and Ball have a `__new__` that only forwards its arguments.
    defines_init = inspect.isclass(function) and inspect.isfunction(function.__init__)
    signature = inspect.signature(function.__init__ if defines_init else function)
    return [(p.name, p.kind, p.default) for p in signature.parameters.values() if p.name != "self"]


def assert_signature(name, parameter_list, function):
    assert get_parameters(eval(f"lambda {parameter_list[1:-1]}: None")) == get_parameters(function), name


def test_the_api_lists_every_public_name():
    documented_names = {name for name in read_api_entries() if "." not in name} | {
        cls.__name__ for cls in RESULT_CLASSES
    }
    assert documented_names == {*fnm.__all__, "plots", "theory"}


@pytest.mark.parametrize("cls", RESULT_CLASSES, ids=lambda cls: cls.__name__)
def test_the_api_lists_every_member(cls):
    prefix = f"{cls.__name__}."
    assert {
        name.removeprefix(prefix) for name in read_api_entries() if name.startswith(prefix)
    } == get_public_members(cls)


def test_documented_signatures_match_the_code():
    for name, parameter_list in read_api_entries().items():
        class_name, _, member = name.partition(".")
        if parameter_list:
            assert_signature(name, parameter_list, functools.reduce(getattr, name.split("."), fnm))
        elif member:
            assert member in get_public_members(getattr(fnm, class_name)), name


def test_documented_result_codes_match_the_code():
    rows = re.findall(r"`Result\.(\w+)` \| (\d+)", read_page("docs/api.md"))
    assert {name: int(code) for name, code in rows} == fnm.Result.__members__


@pytest.mark.parametrize("module_name", ["plots", "theory"])
def test_a_module_page_lists_its_names_and_signatures(module_name):
    module, entries = getattr(fnm, module_name), parse_entries(read_page(f"docs/{module_name}.md"))
    assert set(module.__all__) <= {name for name, _ in entries}
    for name, parameter_list in entries:
        if parameter_list and name in module.__all__:
            assert_signature(name, parameter_list, getattr(module, name))


def collect_anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_link_targets_and_anchors_exist():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb"):
        for path, anchor in re.findall(r"\]\(([\w./]+\.\w+)?(?:#([\w-]+))?\)", read_page(page)):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in collect_anchors(target), (page.name, path, anchor)
