"""The layout of docs/contributing.md."""

import ast
import graphlib
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = {  # each group imports only from those after it; the package's plain modules come last
    "builder": ["cli", "commands", "evaluation", "bundling", "learning", "attacks", "networks", "subject", "images"],
    "bench": ["cli", "detection", "speed", "papers", "harness"],
}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


PATHS = {name_of(path): path for package in ("sdk", "builder", "bench") for path in (ROOT / package).rglob("*.py")}


def statements(module):
    """(module, name) for each import, also inside functions."""
    for node in ast.walk(ast.parse(PATHS[module].read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def imported(module):
    return {f"{origin}.{name}" if f"{origin}.{name}" in PATHS else origin for origin, name in statements(module)}


def modules_of(package):
    return [module for module in PATHS if module.startswith(f"{package}.")]


@pytest.mark.parametrize(
    ("package", "forbidden"), [("sdk", {"builder", "bench"}), ("builder", {"bench"}), ("bench", set())]
)
def test_imports_point_one_way(package, forbidden):
    found = {name.partition(".")[0] for module in modules_of(package) for name in imported(module)}
    assert "sdk" in found
    assert not found & (forbidden | {"examples", "tests", "fastapi", "ray"})


@pytest.mark.parametrize("package", LAYERS)
def test_groups_import_downwards(package):
    def depth(module):
        group = module.split(".")[1]
        return LAYERS[package].index(group) if group in LAYERS[package] else len(LAYERS[package])

    assert {path.parent.name for path in (ROOT / package).glob("*/__init__.py")} == set(LAYERS[package][1:])
    arrows = [(one, other) for one in modules_of(package) for other in imported(one) & set(modules_of(package))]
    assert [(one, other) for one, other in arrows if depth(other) < depth(one) and "__main__" not in one] == []


def test_no_module_is_in_a_cycle():
    graph = {module: imported(module) & PATHS.keys() for module in PATHS}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(PATHS)


def test_bench_uses_the_public_names_of_builders_groups():
    used = {pair for module in modules_of("bench") for pair in statements(module) if pair[0].startswith("builder.")}
    in_groups = [(origin, name) for origin, name in used if origin.split(".")[1] in LAYERS["builder"][1:]]
    assert in_groups and [origin for origin, _ in in_groups if origin.count(".") > 1] == []
    assert [name for origin, name in in_groups if name not in importlib.import_module(origin).__all__] == []
