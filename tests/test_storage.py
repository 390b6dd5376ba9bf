"""Saved corpora."""

import io
import json
import os
import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lateops import Corpus
from lateops.search.coding.tables import PRECISIONS
from lateops.search.store import storage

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


@pytest.mark.parametrize("precision", PRECISIONS)
def test_files_of_format_version_2_open(precision):
    """They hold DOCUMENTS, as "a", "empty" and "c"."""
    corpus = Corpus.load(FIXTURES / f"{precision}-v2.safetensors")
    as_recorded = {"4bit": [3.797, -2.031], "2bit": [4.344, -2.078]}
    scores = (as_recorded | {"binary": [7**0.5, -2 * (2 / 3) ** 0.5]}).get(precision, [4, -2])
    assert (corpus.ids, corpus.precision) == (["a", "empty", "c"], precision)
    assert search(corpus).ids.tolist() == ["c", "a", "empty"]
    assert search(corpus).values.tolist() == pytest.approx([*scores, -1e9], rel=0.01)


def test_a_folder_of_format_version_2_opens(tmp_path):
    corpus = Corpus.open(shutil.copytree(FIXTURES / "folder-v2", tmp_path / "folder"))
    assert search(corpus).ids.tolist() == [2, 0, 1]
    assert corpus.add(DOCUMENTS[:1], d_sign=SIGNS[:1]) == [4]  # 3 was removed


@pytest.mark.parametrize("version", [1, 2])
def test_changing_a_loaded_corpus_leaves_its_file_alone(version, tmp_path):
    path = tmp_path / "corpus"
    shutil.copyfile(FIXTURES / f"exact-v{version}.safetensors", path)
    before, corpus = path.read_bytes(), Corpus.load(path)
    first, empty, _ = corpus.ids
    new = corpus.add([2 * DOCUMENTS[2]], d_sign=[[1]], ids=None if version == 1 else ["new"])
    corpus.remove([first, empty])
    for _ in range(2):
        assert search(corpus).values.tolist() == [16, 4] and search(corpus).ids[0] == new[0]
        corpus.compact()
    assert path.read_bytes() == before


def test_the_safetensors_library_reads_the_file(tmp_path):
    corpus = Corpus(DOCUMENTS, ids=[5, 6, 7])
    corpus.remove(5)
    corpus.save(tmp_path / "corpus")
    tensors = load_file(tmp_path / "corpus")
    assert tensors["ids"].tolist() == [6, 7] and torch.equal(tensors["values"], DOCUMENTS[2])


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

    def interrupted(file, state):
        file.write(before[:40])
        raise KeyboardInterrupt

    monkeypatch.setattr(storage, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Corpus(DOCUMENTS[:1]).save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "message, tensors, metadata",
    [
        ("not a lateops corpus", {}, {"format": "pt"}),
        ("version 3.*upgrade", {}, {"version": "3"}),
        ("damaged.*offsets.*3 rows, got 9", {"offsets": torch.tensor([0, 2, 2, 9])}, {}),
        ("damaged.*step of -1", {"offsets": torch.tensor([0, 2, 1, 3])}, {}),
        ("damaged.*no offsets", {"offsets": torch.zeros(0, dtype=torch.int64)}, {}),
        ("damaged.*offsets is torch.int32", {"offsets": torch.tensor([0, 2, 2, 3]).int()}, {}),
        ("damaged.*codes is", {}, {"dim": "4"}),
        ("damaged.*codes is", {}, {"precision": "binary"}),
        ("damaged.*signs is", {"signs": torch.ones(2)}, {}),
        ("damaged.*no bounds", {"reach": None}, {}),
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


def test_every_changed_byte_fails_the_checksum(tmp_path):
    whole, path = (FIXTURES / "exact-v2.safetensors").read_bytes(), tmp_path / "bad"
    for n in range(len(whole)):
        path.write_bytes(whole[:n] + bytes([whole[n] ^ (3, 0xFF)[n % 5 == 0]]) + whole[n + 1 :])
        with pytest.raises(ValueError, match=re.escape(str(path))):
            Corpus.load(path)


def test_checksums_can_be_skipped(tmp_path):
    Corpus(torch.ones(99, 4, 64)).save(path := tmp_path / "corpus")
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 64] = bytes(64)
    path.write_bytes(data)
    with pytest.raises(ValueError, match="checksum"):
        Corpus.load(path)
    assert len(Corpus.load(path, verify=False)) == 99


@pytest.mark.skipif(os.name == "nt", reason="`load` maps nothing there")
@pytest.mark.parametrize("harm", ["overwritten", "overwritten within a tick", "edited", "cut"])
def test_a_mapped_file_that_changes_is_an_error(harm, tmp_path):
    q, d, path = torch.ones(1, 64), torch.rand(99, 4, 64), tmp_path / "corpus"
    Corpus(d).save(path)
    Corpus(-d).save(tmp_path / "other")
    os.utime(path, (1, 1))
    corpus = Corpus.load(path)
    hits = corpus.search(q, 1)
    os.utime(path, (2, 2))
    assert corpus.search(q, 1) == hits  # touching it does no harm
    if harm == "cut":
        os.truncate(path, 0)
    elif harm == "edited":
        with path.open("r+b") as file:
            file.seek(-9999, os.SEEK_END)
            file.write(b"edited")
    else:
        shutil.copyfile(tmp_path / "other", path)
    if harm.endswith("tick"):
        os.utime(path, (2, 2))
    for use in (
        lambda: corpus.search(q, 1),
        lambda: corpus.topk(q, 1),
        lambda: corpus.explain(q, 0),
        lambda: corpus[0],
        lambda: corpus.add(d),
        lambda: corpus.save(tmp_path / "other"),
        lambda: corpus.to("cpu"),
    ):
        with pytest.raises(ValueError, match="overwritten or cut"):
            use()


def test_a_pickle_holds_the_file_once(tmp_path):
    q, d, path = torch.randn(3, 64), torch.randn(500, 4, 64), tmp_path / "corpus"
    Corpus(d).save(path)
    corpus = Corpus.load(path)
    pickled, saved = pickle.dumps(corpus), io.BytesIO()
    torch.save(corpus, saved)
    assert max(len(pickled), saved.tell()) < path.stat().st_size + 4096
    saved.seek(0)
    with torch.serialization.safe_globals([Corpus]):
        for again in (pickle.loads(pickled), torch.load(saved, map_location="cpu")):
            assert again.search(q, 9) == corpus.search(q, 9) and again.add(d[:1]) == [500]


@pytest.mark.skipif(os.name == "nt", reason="its links and permissions are others")
def test_saving_takes_any_name_and_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / ("x" * 255), tmp_path / "link"
    Corpus(DOCUMENTS).save(path)
    path.chmod(0o640)
    link.symlink_to(path)
    Corpus(DOCUMENTS[:1]).save(link)
    assert (len(Corpus.load(path)), path.stat().st_mode & 0o777) == (1, 0o640)
    with pytest.raises(FileNotFoundError):
        Corpus(DOCUMENTS).save(tmp_path / "absent" / "corpus")
    with pytest.raises(IsADirectoryError):
        Corpus(DOCUMENTS).save(tmp_path)
    assert set(tmp_path.iterdir()) == {path, link}


def test_saves_to_one_path_take_turns(tmp_path):
    corpora = [Corpus(torch.ones(n, 50, 64)) for n in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda corpus: corpus.save(tmp_path / "corpus"), corpora * 25))
    assert len(Corpus.load(tmp_path / "corpus")) and os.listdir(tmp_path) == ["corpus"]


@pytest.mark.skipif(os.name == "nt", reason="Windows would fill the hole, and so the disk")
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
