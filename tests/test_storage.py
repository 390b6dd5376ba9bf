"""Saved corpora."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lateops import Corpus
from lateops.search import storage

FIXTURES = Path(__file__).with_name("fixtures")
DOCUMENTS = [
    torch.tensor([[1.0, -2, 0.5], [0, 1, 1]]),
    torch.empty(0, 3),
    torch.tensor([[-1.0, 4, 2]]),
]
SIGNS = [[1.0, -1.0], [], [0.5]]
METADATA = {"format": "lateops.corpus", "version": "1", "precision": "exact", "dim": "3"}


def search(corpus):
    return corpus.topk(torch.tensor([[0.0, 1, 0]]), 3, q_sign=[2.0])


@pytest.mark.parametrize(
    "precision, scores",
    [("exact", [4, -2]), ("int8", [4, -2]), ("binary", [7**0.5, -2 * (2 / 3) ** 0.5])],
)
def test_files_of_format_version_1_open(precision, scores, tmp_path):
    built = Corpus(DOCUMENTS, d_sign=SIGNS, precision=precision)
    built.save(tmp_path / "again")
    for path in (FIXTURES / f"{precision}-v1.safetensors", tmp_path / "again"):
        corpus = Corpus.load(path)
        assert (len(corpus), corpus.precision, corpus.dim) == (3, precision, 3)
        assert search(corpus).ids.tolist() == [2, 0, 1]
        assert search(corpus).values.tolist() == pytest.approx([*scores, -1e9])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("count", [0, 50])
def test_round_trip_onto_the_mapped_file_itself(dtype, count, tmp_path):
    q, d = torch.randn(2, 3, 7).to(dtype), torch.randn(count, 3, 7).to(dtype)
    built = Corpus(d)
    built.save(tmp_path / "corpus")
    loaded = Corpus.load(str(tmp_path / "corpus"))
    loaded.save(tmp_path / "corpus")
    for corpus in (loaded, Corpus.load(tmp_path / "corpus"), loaded.to("cpu")):
        torch.testing.assert_close(corpus.topk(q, 3), built.topk(q, 3))


def test_an_interrupted_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    path = tmp_path / "corpus"
    Corpus(DOCUMENTS).save(path)
    before = path.read_bytes()

    def interrupted(tensors, unfinished, metadata):
        unfinished.write_bytes(before[:40])
        raise KeyboardInterrupt

    monkeypatch.setattr(storage, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Corpus(DOCUMENTS[:1]).save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "message, tensors, metadata",
    [
        ("not a lateops corpus", {}, {"format": "pt"}),
        ("version 2.*upgrade", {}, {"version": "2"}),
        ("damaged.*offsets.*3 rows, got 9", {"offsets": torch.tensor([0, 2, 2, 9])}, {}),
        ("damaged.*step of -1", {"offsets": torch.tensor([0, 2, 1, 3])}, {}),
        ("damaged.*no offsets", {"offsets": torch.zeros(0, dtype=torch.int64)}, {}),
        ("damaged.*offsets is I32", {"offsets": torch.tensor([0, 2, 2, 3]).int()}, {}),
        ("damaged.*codes is", {}, {"dim": "4"}),
        ("damaged.*codes is", {}, {"precision": "binary"}),
        ("damaged.*signs is", {"signs": torch.ones(2)}, {}),
        ("damaged.*reach", {"reach": None}, {}),
        ("damaged", {}, {"dim": "many"}),
    ],
)
def test_damaged_files(message, tensors, metadata, tmp_path):
    tensors = load_file(FIXTURES / "exact-v1.safetensors") | tensors
    save_file(
        {k: v for k, v in tensors.items() if v is not None}, tmp_path / "bad", METADATA | metadata
    )
    with pytest.raises(ValueError, match=message):
        Corpus.load(tmp_path / "bad")


def test_every_truncation_and_every_changed_byte_is_an_error_or_a_result(tmp_path):
    whole, path, searched = (FIXTURES / "exact-v1.safetensors").read_bytes(), tmp_path / "bad", 0
    for n in range(len(whole)):
        path.write_bytes(whole[:n])
        with pytest.raises(ValueError, match="truncated"):
            Corpus.load(path)
        path.write_bytes(whole[:n] + bytes([whole[n] ^ (1, 0xFF)[n % 2]]) + whole[n + 1 :])
        try:
            searched += search(Corpus.load(path)).ids.shape == (3,)
        except ValueError as error:
            assert str(path) in str(error) or "d_sign is missing" in str(error)
    assert 0 < searched < len(whole)


def test_a_corpus_larger_than_memory_is_searched_in_place(tmp_path):
    """A terabyte, nearly all of it a hole in the file."""
    documents, length, dim = 4096, 65535, 4096
    tokens, header, end = documents * length, {}, 0
    shapes = {
        "offsets": ("I64", [documents + 1], 8),
        "scales": ("F32", [tokens], 4),
        "codes": ("I8", [tokens, dim], 1),
    }
    for name, (dtype, shape, size) in shapes.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + size * torch.Size(shape).numel()],
        }
    text = (
        json.dumps({"__metadata__": METADATA | {"precision": "int8", "dim": str(dim)}, **header})
        .encode()
        .ljust(1024)
    )
    with (tmp_path / "huge").open("wb") as file:
        file.write(
            len(text).to_bytes(8, "little")
            + text
            + (torch.arange(documents + 1) * length).numpy().tobytes()
        )
        file.truncate(8 + len(text) + end)
    found = Corpus.load(tmp_path / "huge").topk(torch.ones(1, dim), 1, candidates=[documents - 1])
    assert found.ids.tolist() == [documents - 1] and found.values.tolist() == [0]
    (tmp_path / "huge").unlink()
