"""Every Python block in the docs runs, each page's blocks in order and in one namespace."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support.builds import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def is_installed(block):
    """PyLate and sentence-transformers 6 cannot share an environment; each runs its blocks."""
    if "MultiVectorEncoder" in block:
        return not find_spec("pylate")
    return all(
        find_spec(name) for name in re.findall(r"^(?:from|import) (\w+)", block, re.MULTILINE)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), f"a link to {target} is broken"
    for block in filter(is_installed, re.findall(r"```python\n(.*?)```", text, re.DOTALL)):
        if "init_process_group" not in block:
            exec(block, namespace)
            continue
        (tmp_path / "sharded.py").write_text(block)
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
        ]
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        subprocess.run([*torchrun, "sharded.py"], check=True, timeout=120)
