"""The benchmark's own logic, at toy size."""

import json
import subprocess
import sys

import contenders
import pytest
import torch
from compare import compare
from support.builds import ROOT
from timing import available_bytes
from workloads import Workload

TOY = Workload("toy", (1, 2, 4, 8), dim=16)


def test_the_ratio_is_against_the_fastest_peer(tmp_path):
    options = ["--shape=2x30x5x20", "--dim=32", "--form=holes", "--train", "--budget=0"]
    options += ["--peers=eager,chunked", f"--json={tmp_path / 'run.json'}"]
    subprocess.run([sys.executable, ROOT / "bench/run.py", "shape", *options], check=True)
    (row,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    ours, *peers = (row["contenders"][name]["ms"] for name in ("lateops", "eager", "chunked"))
    assert row["contenders"][row["best_peer"]]["ms"] == min(peers)
    assert row["ratio"] == pytest.approx(min(peers) / ours, rel=2e-3)


def greedy(work, data):
    # Untouched, so that without the cap it is granted and harms nothing.
    torch.empty(available_bytes() * 9 // 10, dtype=torch.uint8)
    yield from contenders.eager(work, data)


def wrong(work, data):
    yield lambda: next(contenders.eager(work, data))() + 0.01


@pytest.mark.parametrize("peer, reason", [(greedy, "RuntimeError"), (wrong, "not exact")])
def test_a_peer_that_fails_is_reported_and_not_timed(peer, reason):
    runners = {"lateops": contenders.for_device("cpu")["lateops"], "peer": peer}
    row = compare(TOY, runners, "cpu", None, 0)
    assert reason in row["contenders"]["peer"]["failed"] and "ratio" not in row


def test_the_tile_sweep_times_the_chosen_tile_and_others(capsys, monkeypatch):
    pytest.importorskip("triton")
    import sweep

    neighbours = sweep.neighbours
    monkeypatch.setattr(sweep, "neighbours", lambda tile: neighbours(tile)[:1])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sweep.sweep([TOY], device)
    output = capsys.readouterr().out
    assert output.count("ms plan 1") == 1 and output.count("triton(") == output.count("plan ") + 1
