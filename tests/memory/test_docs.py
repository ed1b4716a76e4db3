"""The reference pages' code runs, and the API page names everything that is public."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tdmer

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["api.md", "formats.md"])
def test_code_blocks_run(page, tmp_path, monkeypatch):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page, "exec"), {})


def test_every_public_name_is_documented():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    names = set(tdmer.__all__)
    for name in tdmer.__all__:
        names.update(member for member in dir(getattr(tdmer, name)) if member[0] != "_")
    assert [name for name in sorted(names) if not re.search(rf"`(\w+\.)?{name}\b", text)] == []


def test_importing_the_package_loads_only_the_lower_layers():
    script = "import sys, tdmer; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    layers = {module.split(".")[1] for module in modules if module.startswith("tdmer.")}
    assert {layer for layer in layers if layer[0] != "_"} == {"ops", "codecs", "memory"}
