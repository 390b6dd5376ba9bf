"""The installed package, as a new process meets it."""

import os
import shutil
import subprocess
import sys

import pytest
from support.builds import ROOT

from lateops import __main__ as command_line
from lateops._backends import cpu


def python(code, cwd, **environment):
    run = subprocess.run(
        [sys.executable, "-c", code],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return run


def test_importing_loads_no_host_compiler_or_gpu(tmp_path):
    code = "import sys, torch; before = set(sys.modules)"
    code += "; import lateops.integrations.pylate, lateops.integrations.colpali"
    added = python(
        f"{code}; print(torch.cuda.is_initialized(), *set(sys.modules) - before)", tmp_path
    ).stdout.split()
    assert added[0] == "False" and "lateops._cuda" not in added
    packages = {name.split(".")[0] for name in added[1:]} - sys.stdlib_module_names
    assert packages <= {"lateops", "safetensors", "torch"} and "torch._dynamo" not in added


def test_without_a_compiler_it_installs_and_warns_once(tmp_path):
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info"),
    )
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-v",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    run = subprocess.run(
        [*install, "--target", tmp_path / "site", source],
        env=os.environ | {"CXX": "no-such-compiler"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert (
        "no C++ compiler" in run.stdout + run.stderr
        and (tmp_path / "site/lateops/py.typed").exists()
    )
    code = """
import sys, torch, warnings
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import lateops
warnings.simplefilter("always")
q, d = torch.eye(2), torch.arange(40.0).view(10, 2, 2)
print(lateops.maxsim(q, d)[-1].item(), lateops.Corpus(d).topk(q, 1).ids.item())
"""
    run = python(code, tmp_path / "site")
    assert run.stdout.split() == ["77.0", "9"] and run.stderr.count("slow reference path") == 1


def test_the_environment_can_force_an_instruction_set(tmp_path):
    lowest = list(cpu.INSTRUCTION_SETS)[-1]
    code = "import lateops; print(lateops._backends.cpu.instruction_set)"
    assert python(code, tmp_path, LATEOPS_CPU=lowest).stdout.strip() == lowest


def test_check_fails_when_only_the_reference_is_left(monkeypatch, capsys):
    for backend in command_line.COMPILED.values():
        monkeypatch.setattr(backend, "MISSING", "it was not built")
    assert command_line.main(["check"]) == 1
    assert "slow reference" in capsys.readouterr().out


@pytest.mark.parametrize("broken", [False, True])
def test_the_check_command(broken, monkeypatch, capsys):
    monkeypatch.setattr(
        command_line, "COMPILED", {n: b for n, b in command_line.COMPILED.items() if n != "triton"}
    )
    if broken:
        forward = cpu.forward
        monkeypatch.setattr(
            cpu,
            "forward",
            lambda problem, results: forward(problem, results) or results.scores.mul_(1.1),
        )
    assert command_line.check() != broken
    assert ("MISMATCH" if broken else "cpu, torch.float32: agrees") in capsys.readouterr().out
