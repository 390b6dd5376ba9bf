"""The examples at toy size. Most of them download a small model."""

import itertools
import json
import random
import re
import runpy
import sys

import negation_task
import pytest
import torch
from beir_folder import read_collection
from support.builds import ROOT

pytest.importorskip("ir_measures")

from tiny_model import DOCUMENTS, QUERIES, save_tiny_bert

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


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
        torch.manual_seed(0)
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


def rows_of(output):
    """Each printed table row's numbers, by its first cell."""
    rows = [line.strip("| ").split("|") for line in output.splitlines() if line.startswith("|")]
    number = re.compile(r"-?\d[\d.]*(?:e[+-]\d+)?")
    return {label.strip(): [*map(float, number.findall(" ".join(rest)))] for label, *rest in rows}


def test_search(run, folder):
    output = run("examples/search.py", folder, "--model", MINILM, "--cache", folder)
    quality = {
        line[:30].strip(): float(line.split("nDCG@10")[1].split()[0])
        for line in output.splitlines()[1:]
    }
    precisions = [f"Corpus, {name}" for name in ("exact", "int8", "binary", "4bit", "2bit")]
    scorers = ["lateops.maxsim", "sentence-transformers' maxsim"]
    assert quality == dict.fromkeys(precisions + scorers, 1.0)
    assert float(output.split("differ by at most")[1]) < 1e-4
    assert len(list(folder.glob("*.safetensors"))) == 1


def test_explain(run, tmp_path):
    host = pytest.importorskip("sentence_transformers")
    model = host.MultiVectorEncoder(save_tiny_bert(tmp_path / "bert"))
    model.save_pretrained(saved := str(tmp_path / "colbert"), create_model_card=False)
    texts, picture = (QUERIES[0], DOCUMENTS[1]), tmp_path / "matches.png"
    output = run("examples/explain.py", *texts, "--model", saved, "--output", picture)
    expected = model.similarity(model.encode_query(texts[0]), model.encode_document(texts[1]))
    assert float(re.findall(r"MaxSim (.*);", output)[0]) == pytest.approx(expected.item(), abs=1e-4)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_each_training_query_has_one_relevant_document_in_its_group():
    pairs = list(itertools.islice(negation_task.training_pairs(0), 20 * negation_task.GROUP))
    for n, pair in enumerate(pairs):
        negative, positive = sorted(
            pair["query"][4:-1].split(" but "), key=lambda c: "not" not in c
        )
        wanted = positive.removeprefix("likes ").split(" and ")
        unwanted = re.sub("^(does not like|not) ", "", negative).split(" or ")
        query, first = negation_task.Query(wanted, unwanted), n - n % negation_task.GROUP
        for other in pairs[first : first + negation_task.GROUP]:
            likes = other["document"][:-1].split(" likes ")[1].split(", ")
            assert query.holds_for(likes) == (other is pair)


def test_negation_starts_with_signs_that_rule_nothing_out(run):
    steps = ("--steps", 2, "--plain-steps", 2)
    rows = rows_of(run("examples/negation.py", "--seeds", 0, *steps, "--documents", 100))
    assert rows["Signed MaxSim, seed 0"] == pytest.approx(rows["MaxSim, seed 0"], abs=0.05)
    assert 0 < max(rows["MaxSim, seed 0"]) < 0.7


def test_negation(run, full):
    """Signed MaxSim learns to rule things out in a few steps. An encoder does not start so."""
    steps = ("--steps", 160, "--plain-steps", 10, "--head-first", 0.4)
    rows = rows_of(run("examples/negation.py", "--seeds", 0, *steps, "--documents", 200))
    assert min(rows["Signed MaxSim, seed 0"]) > 0.8
    assert max(rows["MaxSim, seed 0"]) < 0.7


def test_rerank_knrm(run, folder):
    rows = rows_of(run("examples/rerank_knrm.py", folder, "--steps", 2))
    assert rows["BM25"] == [1.0]
    for name in ("exact match only", "K-NRM", "Conv-KNRM"):
        quality, _, _, gap_to_plain_torch, _ = rows[name]
        assert quality > 0.5 and gap_to_plain_torch < 1e-4


def test_projections(run, tmp_path, folder):
    """A text mixes one of five topics with random words, so the pairs agree on four axes."""
    rng, texts = random.Random(0), []
    for _ in range(400):
        topic = rng.choice(["apples", "tennis", "horses", "piano", "castles"])
        texts.append(" ".join(f"{topic} {word}" for word in rng.sample(negation_task.UNSEEN, 8)))
    lines = [json.dumps({"_id": n, "text": text}) for n, text in enumerate(texts)]
    (folder / "corpus.jsonl").write_text("\n".join(lines))
    options = ("--models", MINILM, "--trials", 2, "--dim", 16, "--plot", tmp_path / "plot.png")
    rows = rows_of(run("examples/projections.py", folder, *options))
    assert rows["0"] == pytest.approx([33, 63, 0], rel=0.05, abs=0.02)
    assert rows["2"] == pytest.approx([93, 63, 0.969], rel=0.05)
    assert rows["0.0"] == [] and rows["1.2"] < rows["0.8"]
    shared, dual, cars = rows["squared error"][1::2]
    assert cars < min(shared, dual)
    assert rows["90 degrees"][-1] > 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
