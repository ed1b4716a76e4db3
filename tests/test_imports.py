"""Imports point one way, form no circle, and enter another package only by its front door."""

import ast
import subprocess
import sys
import tomllib
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import tdmer

PACKAGE = Path(tdmer.__file__).parent
CORE = {"ops", "codecs", "memory"}
TRAINER = CORE | {"data", "models", "learners", "experiment"}
MAY_IMPORT = {
    "ops": {"_native"},
    "codecs": {"ops"},
    "memory": {"codecs", "ops"},
    "data": CORE,
    "models": {"ops"},
    "learners": {"models", "ops"},
    "experiment": TRAINER,
    "tools": CORE | {"data"},
    "integrations": CORE,
    "_photos": TRAINER,
    "_api": TRAINER | {"tools", "_photos"},
    "_sweep": TRAINER,
    "_report": TRAINER | {"tools"},
    "cli": TRAINER | {"tools", "_api", "_photos", "_sweep", "_report"},
}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


FILES = {module_name(path): path for path in sorted(PACKAGE.rglob("*.py"))}
PACKAGES = {name for name, path in FILES.items() if path.name == "__init__.py"}


def imported_modules(source):
    """tdmer's modules that the source imports anywhere, inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would hide its layer"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {x if x in {*FILES, "tdmer._native"} else node.module for x in names}
    return {name for name in found if name.split(".")[0] == "tdmer"}


IMPORTS = {name: imported_modules(path.read_text("utf-8")) for name, path in FILES.items()}


def layers(modules):
    """`tdmer` itself stands for the three layers whose names it gathers."""
    return {layer for name in modules for layer in name.split(".")[1:2] or CORE}


def passes_a_door(importer, imported):
    """Whether `imported` lies inside a package that `importer` is outside of."""
    around = (door for door in PACKAGES if imported.startswith(f"{door}."))
    return any(not f"{importer}.".startswith(f"{door}.") for door in around)


def find_circle(imports):
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_every_form_of_import_is_seen():
    assert imported_modules("def f():\n  from tdmer.cli._app import main") == {"tdmer.cli._app"}
    assert layers(imported_modules("from tdmer import data\nimport tdmer.models")) == {
        "data",
        "models",
    }
    assert layers(imported_modules("import tdmer\nfrom tdmer import CP\nimport torch")) == CORE


def test_a_circle_and_a_way_past_a_door_are_seen():
    assert set(find_circle({"a": {"b"}, "b": {"c"}, "c": {"a"}})) == {"a", "b", "c"}
    assert passes_a_door("tdmer.cli._run", "tdmer.experiment._store")
    assert passes_a_door("tdmer.experiment._launch", "tdmer.experiment._settings._schema")
    assert not passes_a_door("tdmer.experiment._launch", "tdmer.experiment._settings")


@pytest.mark.parametrize("layer", sorted(layers(PACKAGES - {"tdmer"})))
def test_a_layer_imports_only_those_below(layer):
    for name in (x for x in FILES if x.split(".")[1:2] == [layer]):
        assert layers(IMPORTS[name]) <= MAY_IMPORT[layer] | {layer}, name


def test_no_import_goes_past_a_front_door():
    assert [
        (x, y) for x, imported in IMPORTS.items() for y in imported if passes_a_door(x, y)
    ] == []


def test_no_imports_form_a_circle():
    """The top package is left out: it offers the trainer's names, and loads them on first use."""
    assert find_circle({name: x for name, x in IMPORTS.items() if name != "tdmer"}) is None


def test_a_wheel_gets_the_template_and_the_tables():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    listed = {PACKAGE / name for name in project["tool"]["setuptools"]["package-data"]["tdmer"]}
    assert {*PACKAGE.rglob("*.html"), *PACKAGE.rglob("*.json")} <= listed


def test_the_commands_start_without_slow_libraries():
    script = "import sys, tdmer.cli._app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"tdmer._report", "matplotlib", "torchvision"} & set(loaded)


def test_importing_tdmer_loads_only_the_core():
    script = "import sys, tdmer; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.split(".")[1] for name in loaded if name.startswith("tdmer.")} == {*CORE, "_moved"}
    assert not {"torchvision", "pyarrow", "typer", "matplotlib", "skimage"} & set(loaded)
