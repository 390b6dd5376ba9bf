"""`Corpus.open` and `save` lose nothing that they acknowledged."""

import errno
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
from support.limits import limit
from support.processes import fresh_process

from lateops import Corpus
from lateops.search.store import folder as folders


@pytest.fixture(scope="module")
def apart():
    """Calls a function of this module in a process of one thread, which can be forked safely."""
    with fresh_process(OMP_NUM_THREADS="1") as call:
        yield lambda function, *arguments: call(f"test_durability:{function.__name__}", *arguments)


def documents(ids, length=40):
    """Each tells its id."""
    return torch.tensor(ids, dtype=torch.float32).view(-1, 1, 1).expand(-1, length, 8)


def whole_ids(corpus):
    """The ids, once each document has been found under its own."""
    hits = corpus.search(torch.ones(1, 8), 1 << 20)
    assert hits == [(id, 8 * id) for id in sorted(corpus.ids, reverse=True)]
    return corpus.ids


def forked(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def has_no_leftovers(folder):
    named = folders.Manifest.read(folder / folders.MANIFEST).files
    return set(os.listdir(folder)) - {folders.LOCK} == {folders.MANIFEST, *named}


def random_write(corpus, path, turn):
    """A write, and the ids that the corpus has after it."""
    chance, ids = random.Random(turn), corpus.ids
    new = list(range(50 * turn, 50 * turn + chance.choice([1, 5, 50])))
    gone = chance.sample(ids, chance.choice([1, len(ids) // 2])) if ids else []
    return [
        (partial(corpus.add, documents(new), ids=new), ids + new),
        (partial(corpus.remove, gone), [id for id in ids if id not in gone]),
        (corpus.compact, ids),
        (partial(corpus.save, path), ids),
    ][turn % 4]


def is_acknowledged(write, delay):
    """Whether it returns, in a process that is killed that long after it began."""
    reading, writing = os.pipe()

    def work():
        os.write(writing, b"begun")
        write()
        os.write(writing, b"done")
        signal.pause()

    pid = forked(work)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        pipe.read(len(b"begun"))
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)
        assert exit_code(pid) == -signal.SIGKILL
        return bool(pipe.readall())


def kill_at_random(root, kills):
    """Each kind's delay drifts to where about half of its writes finish."""
    folder, path, outcomes = root / "folder", root / "file", set()
    Corpus.open(folder).save(path)
    delays = [0.004] * 4
    for turn in range(kills):
        corpus, saved = Corpus.open(folder), Corpus.load(path).ids
        (write, after), kind = random_write(corpus, path, turn), turn % 4
        done = is_acknowledged(write, delays[kind] * random.Random(turn).uniform(0.2, 1))
        delays[kind] *= 0.6 if done else 1.6
        outcomes.add((kind, done))
        assert whole_ids(Corpus.open(folder)) in ([after] if done else [corpus.ids, after])
        may_hold = [saved] if kind != 3 else [after] if done else [saved, after]
        assert whole_ids(Corpus.load(path)) in may_hold
    return outcomes


def test_kills_at_random_moments(apart, tmp_path, request):
    kills = 1000 if request.config.getoption("--full") else 80
    assert len(apart(kill_at_random, tmp_path, kills)) == 4 * 2


def two_segments(folder):
    corpus = Corpus.open(folder)
    corpus.add(documents(range(90)))
    corpus.add(documents([90, 91]))
    corpus.remove(0)
    return corpus


BEFORE = list(range(1, 92))
WRITES = {
    "add": (lambda corpus, _: corpus.add(documents([92])), [*BEFORE, 92]),
    "remove": (lambda corpus, _: corpus.remove([1, 2]), BEFORE[2:]),
    "remove most": (lambda corpus, _: corpus.remove(range(1, 60)), BEFORE[59:]),
    "compact": (lambda corpus, _: corpus.compact(), BEFORE),
    "save": (lambda corpus, path: corpus.save(path), BEFORE),
}


def kill_at_each_step(root, name):
    """Before each call that can change a file. Returns the outcomes."""
    (write, after), outcomes = WRITES[name], []
    two_segments(root / "original")
    for step in itertools.count():
        folder, path = root / f"{step}" / "folder", root / f"{step}" / "file"
        corpus = Corpus.open(shutil.copytree(root / "original", folder))
        Corpus(documents([0])).save(path)
        calls = itertools.count()

        def kill(frame, event, function, step=step, calls=calls):
            changes = ("open", "write", "flush", "fsync", "replace", "unlink")
            if event == "c_call" and function.__name__ in changes and next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        code = exit_code(forked(lambda c=corpus, p=path: sys.setprofile(kill) or write(c, p)))
        assert code in (0, -signal.SIGKILL)
        found = whole_ids(Corpus.load(path) if name == "save" else Corpus.open(folder))
        assert found == after or (code and found == ([0] if name == "save" else BEFORE))
        outcomes.append(found == after)
        corpus.add(documents([500]), ids=[500])
        corpus.save(path)
        assert has_no_leftovers(folder) and sorted(os.listdir(path.parent)) == ["file", "folder"]
        if not code:
            return outcomes


@pytest.mark.parametrize("name", WRITES)
def test_kills_at_every_step(apart, name, tmp_path):
    outcomes = apart(kill_at_each_step, tmp_path, name)
    assert len(outcomes) > 8 and outcomes == sorted(outcomes)


def fill_the_disk(root, name):
    (write, after), failures = WRITES[name], 0
    corpus, path = two_segments(root / "folder"), root / "file"
    corpus.save(path)
    for room in (0, 20, 200, 2000, 20_000, 1 << 30):
        try:
            with limit(resource.RLIMIT_FSIZE, room):
                write(corpus, path)
            break
        except OSError as error:
            failures += error.errno == errno.EFBIG
        for kept in (corpus, Corpus.open(root / "folder"), Corpus.load(path)):
            assert whole_ids(kept) == BEFORE
        assert has_no_leftovers(root / "folder") and sorted(os.listdir(root)) == ["file", "folder"]
    assert whole_ids(corpus) == whole_ids(Corpus.open(root / "folder")) == after
    return failures


@pytest.mark.parametrize("name", WRITES)
def test_a_full_disk_raises_and_changes_nothing(apart, name, tmp_path):
    """Removing needs room only for its tombstones."""
    assert apart(fill_the_disk, tmp_path, name) == {"add": 4, "compact": 5, "save": 5}.get(name, 3)


def write_together(folder):
    def work(number):
        corpus = Corpus.open(folder)
        for n in range(30):
            first, second = corpus.add(documents([number, number]))
            assert second == first + 1
            corpus.remove(first)
            if n % 10 == 0:
                corpus.compact()

    def read():
        while len(corpus := Corpus.open(folder)) < 60:
            corpus.refresh()
            assert len(corpus.search(torch.ones(1, 8), 99)) == len(corpus)

    reader, writers = forked(read), [forked(partial(work, number)) for number in (1, 2)]
    codes = list(map(exit_code, writers))
    if any(codes):
        os.kill(reader, signal.SIGKILL)
    return [*codes, exit_code(reader)]


def test_two_processes_write_while_a_third_reads(apart, tmp_path):
    assert apart(write_together, tmp_path / "new") == [0, 0, 0]
    corpus = Corpus.open(tmp_path / "new")
    assert corpus.ids == list(range(1, 120, 2))
    assert sorted(corpus[id][0, 0] for id in corpus) == [1] * 30 + [2] * 30


def write_in_a_child_forked_during_a_write():
    corpus, began, may_end = Corpus(documents([0])), threading.Event(), threading.Event()

    def slow_batches():
        began.set()
        may_end.wait()
        yield documents([1])

    writer = threading.Thread(target=corpus.add, args=[slow_batches()])
    writer.start()
    began.wait()
    code = exit_code(forked(lambda: (signal.alarm(30), corpus.remove(0))))
    may_end.set()
    writer.join()
    return code, whole_ids(corpus)


def test_a_child_forked_during_a_write_does_not_hang(apart):
    assert apart(write_in_a_child_forked_during_a_write) == (0, [0, 1])


def test_a_reader_keeps_its_state_until_it_refreshes(tmp_path):
    writer = two_segments(tmp_path)
    reader = Corpus.open(tmp_path)
    writer.remove(range(1, 90))
    writer.compact()
    assert whole_ids(reader) == BEFORE
    reader.refresh()
    assert whole_ids(reader) == [90, 91]


def test_a_reader_outruns_a_writer_that_deletes_its_files(tmp_path, monkeypatch):
    writer, read_state = two_segments(tmp_path), folders.Folder._read_state

    def late(folder, manifest):
        monkeypatch.undo()
        writer.compact()
        return read_state(folder, manifest)

    monkeypatch.setattr(folders.Folder, "_read_state", late)
    assert whole_ids(Corpus.open(tmp_path)) == BEFORE


def test_data_is_synced_before_the_manifest_names_it(tmp_path, monkeypatch):
    """A kill cannot show this order, but a power cut would."""
    corpus, events, replace = Corpus.open(tmp_path), [], os.replace
    corpus.add(documents(range(90)))

    def fsync(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        events.append("folder" if path.is_dir() else path.suffix)
        if path.is_file():
            os.write(descriptor, b"")  # Windows syncs only a handle that can write

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Path, "replace", lambda *paths: events.append("rename") or replace(*paths))
    corpus.add(documents([90]))
    corpus.remove(1)
    commit = ["folder", ".json", "rename", "folder"]
    assert events == [".safetensors", *commit, ".removed", *commit]


def test_a_folder_keeps_its_options_and_others_files(tmp_path):
    (tmp_path / "notes.safetensors").write_text("mine")
    new = Corpus.open(tmp_path, precision="int8", normalize=True)
    assert (new.dim, len(new), new.search(torch.ones(3, 2, 5), 1)) == (None, 0, [[], [], []])
    Corpus.open(tmp_path).add(documents([3]))
    assert Corpus.open(tmp_path, precision="int8").search(torch.ones(1, 8), 1)[0].score < 1.01
    for other in ({"precision": "exact"}, {"normalize": False}, {"centroids": 16}):
        with pytest.raises(ValueError, match=f"has {next(iter(other))}="):
            Corpus.open(tmp_path, **other)
    assert (tmp_path / "notes.safetensors").read_text() == "mine"


@pytest.mark.parametrize("pattern", ["manifest.json", "*.safetensors", "*.removed"])
@pytest.mark.parametrize("harm", ["changed", "cut", "deleted"])
def test_a_damaged_folder_is_an_error(pattern, harm, tmp_path):
    two_segments(tmp_path)
    path = max(tmp_path.glob(pattern), key=os.path.getsize)
    data = bytearray(path.read_bytes())
    path.unlink()
    data[len(data) // 2] ^= 1
    if harm != "deleted":
        path.write_bytes(data if harm == "changed" else data[: len(data) // 2])
    with pytest.raises(ValueError, match=r"damaged|truncated"):
        Corpus.open(tmp_path)


def test_thousands_of_adds_leave_few_files(tmp_path):
    corpus, most = Corpus.open(tmp_path), 0
    descriptors = len(os.listdir("/proc/self/fd"))
    for id in range(2000):
        corpus.add(documents([id]))
        most = max(most, len(corpus._store.state.segments))
    assert most <= 3 and has_no_leftovers(tmp_path) and len(whole_ids(corpus)) == 2000
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2 * most
