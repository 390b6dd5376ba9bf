"""Every Python block in the docs runs, each page's blocks in order and in one namespace.

A block that needs a library which is not installed is reported as skipped.
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.builds import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])


def missing(block):
    if "MultiVectorEncoder" in block and find_spec("pylate"):
        return "sentence-transformers 6, which cannot share an environment with PyLate"
    imported = re.findall(r"^(?:from|import) (\w+)", block, re.MULTILINE)
    return next((name for name in imported if not find_spec(name)), None)


def run(block, namespace, monkeypatch):
    if "init_process_group" not in block:
        return exec(block, namespace)
    Path("sharded.py").write_text(block)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    subprocess.run([*torchrun, "--master-addr=127.0.0.1", "sharded.py"], check=True, timeout=120)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, subtests):
    monkeypatch.chdir(tmp_path)
    text, namespace, skipped = page.read_text(), {}, ""
    for found in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
        block = found[1]
        with subtests.test(line=text.count("\n", 0, found.start()) + 1):
            if not (lacking := missing(block)):
                try:
                    run(block, namespace, monkeypatch)
                except NameError as error:
                    if not re.search(rf"\b{error.name}\b", skipped):
                        raise
                    lacking = f"`{error.name}`, from a block that was skipped"
            if lacking:
                skipped += block
                pytest.skip(f"it needs {lacking}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), f"the link to {path} is broken"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, f"{path} has no heading {anchor}"
