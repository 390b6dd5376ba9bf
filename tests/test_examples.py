"""The examples and the benchmark, at toy size. All but the benchmark download a small model."""

import json
import runpy
import sys

import pytest
import torch
from beir_folder import read_collection
from support.builds import ROOT

pytest.importorskip("ir_measures")

from support.tiny_model import DOCUMENTS, QUERIES, save_tiny_bert


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "qrels").mkdir()
    for name, texts in (("corpus", DOCUMENTS * 4), ("queries", QUERIES)):
        lines = [json.dumps({"_id": str(n), "text": text}) for n, text in enumerate(texts)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    judged = [f"{n % 6}\t{n}\t1" for n in range(24)]
    (tmp_path / "qrels/test.tsv").write_text("\n".join(["query-id\tcorpus-id\tscore", *judged]))
    return tmp_path


@pytest.fixture
def run(monkeypatch, capsys):
    def main(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return main


def test_files_saved_on_windows_read_the_same(folder):
    expected = read_collection(folder)
    for path in (*folder.glob("*.jsonl"), folder / "qrels/test.tsv"):
        path.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert read_collection(folder) == expected and len(expected.documents) == 24


def test_null_texts_and_scores_with_a_point(folder):
    (folder / "corpus.jsonl").write_text('{"_id": 0, "title": "a title", "text": null}')
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n0\t0\t2.0")
    found = read_collection(folder)
    assert found.documents == {"0": "a title"} and found.judgements == {"0": {"0": 2}}


def test_search(run, folder):
    output = run(
        "examples/search.py", folder, "--model", save_tiny_bert(folder / "bert"), "--cache", folder
    )
    quality = {
        line[:30].strip(): line.split("nDCG@10")[1].split()[0] for line in output.splitlines()[1:]
    }
    assert len(quality) == 5 and len(list(folder.glob("*.safetensors"))) == 1
    assert (
        quality["Corpus, exact"]
        == quality["lateops.maxsim"]
        == quality["sentence-transformers' maxsim"]
    )


def test_explain(run, tmp_path):
    model, picture = save_tiny_bert(tmp_path / "bert"), tmp_path / "matches.png"
    run("examples/explain.py", QUERIES[0], DOCUMENTS[1], "--model", model, "--output", picture)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_negation(run):
    output = run("examples/negation.py", "--seeds", 0, "--steps", 3, "--documents", 20)
    assert "| MaxSim, seed 0 |" in output and "| Signed MaxSim, seed 0 |" in output


def test_rerank_knrm(run, folder):
    output = run("examples/rerank_knrm.py", folder, "--steps", 2)
    assert "| BM25 | 1.000 |" in output and "| Conv-KNRM |" in output


def test_projections(run, folder):
    output = run(
        "examples/projections.py", folder, "--trials", 1, "--dim", 8, "--plot", folder / "plot.png"
    )
    assert "| all |" in output and (folder / "plot.png").exists()


def test_the_benchmark_reports_every_peer(run, tmp_path):
    shape = ("shape", "--shape=2x30x5x20", "--dim=32", "--form=holes", "--train", "--budget=0")
    run("bench/run.py", *shape, "--peers=eager,chunked", f"--json={tmp_path / 'run.json'}")
    (row,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert all(row["contenders"][name]["ms"] > 0 for name in ("lateops", "eager", "chunked"))


def test_a_peer_that_runs_out_of_memory_is_a_row():
    import contenders
    from compare import compare
    from timing import available_bytes
    from workloads import Workload

    def greedy(work, data):
        # Untouched, so that without the cap it is granted and harms nothing.
        torch.empty(available_bytes() * 9 // 10, dtype=torch.uint8)
        yield from contenders.eager(work, data)

    runners = {"lateops": contenders.for_device("cpu")["lateops"], "greedy": greedy}
    row = compare(Workload("toy", (1, 2, 4, 8), dim=16), runners, "cpu", None, 0)
    assert "RuntimeError" in row["contenders"]["greedy"]["failed"]


def test_the_tile_sweep_times_the_chosen_tile_and_others(capsys):
    pytest.importorskip("triton")
    from sweep import sweep
    from workloads import Workload

    sweep([Workload("toy", (1, 2, 4, 8), dim=16)], "cuda" if torch.cuda.is_available() else "cpu")
    output = capsys.readouterr().out
    assert output.count("ms chosen") == 1 and output.count("Tile(") > 5
