"""Random sequences of operations hold a corpus to a plain dict."""

import pickle
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from lateops import Corpus
from lateops.search.store import folder, segments

# Small whole numbers make every score exact, and many of them equal.
TOKEN = st.tuples(*[st.integers(-2, 2)] * 3)  # two elements and a sign
DOCUMENT = st.lists(TOKEN, max_size=3)
NUMBERS = st.lists(st.integers(0, 24), max_size=8)


def rows_and_signs(tokens):
    table = torch.tensor(tokens, dtype=torch.float32).view(-1, 3)
    return table[:, :2], table[:, 2]


def signed_score(query, document):
    def product(q, d):
        return q[0] * d[0] + q[1] * d[1]

    winners = [max(document, key=lambda d: product(q, d)) for q in query]
    return sum(q[2] * d[2] * product(q, d) for q, d in zip(query, winners, strict=True))


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.path, self.model, self.next_id = Path(self.directory.name), {}, 0

    def teardown(self):
        self.corpus = self.other = None  # Windows deletes no file that is mapped
        self.directory.cleanup()

    @initialize(durable=st.booleans(), strings=st.booleans())
    def begin(self, durable, strings):
        self.durable, self.name = durable, str if strings else int
        self.corpus = Corpus.open(self.path) if durable else Corpus(torch.empty(0, 1, 2))
        self.other = Corpus.open(self.path) if durable else None

    @rule(
        documents=st.lists(DOCUMENT, min_size=1, max_size=12), first=st.none() | st.integers(0, 24)
    )
    def add(self, documents, first):
        is_default = first is None and self.name is int
        first = self.next_id if first is None else first
        numbers = range(first, first + len(documents))
        ids = list(map(self.name, numbers if is_default else reversed(numbers)))
        d, d_sign = zip(*map(rows_and_signs, documents), strict=True)
        if any(id in self.model for id in ids):
            with pytest.raises(ValueError, match="already has"):
                self.corpus.add(d, d_sign=d_sign, ids=ids)
        else:
            assert self.corpus.add(d, d_sign=d_sign, ids=None if is_default else ids) == ids
            self.model |= zip(ids, documents, strict=True)
            self.next_id = max(self.next_id, numbers.stop)

    @rule(numbers=NUMBERS, only_known=st.booleans())
    def remove(self, numbers, only_known):
        ids = [id for id in map(self.name, numbers) if id in self.model or not only_known]
        if set(ids) <= self.model.keys():
            self.corpus.remove(ids)
            self.model = {id: tokens for id, tokens in self.model.items() if id not in ids}
        else:
            with pytest.raises(KeyError):
                self.corpus.remove(ids)

    @rule(way=st.sampled_from(["compact", "reopen", "swap"]))
    def keep_the_same_documents(self, way):
        if way == "compact":
            self.corpus.compact()
        elif self.durable and way == "reopen":
            self.corpus = Corpus.open(self.path)
        elif self.durable:
            self.corpus, self.other = self.other, self.corpus
            self.corpus.refresh()
        elif way == "reopen":
            self.corpus.save(self.path / "file")
            self.corpus = Corpus.load(self.path / "file")
        else:
            self.corpus = pickle.loads(pickle.dumps(self.corpus))

    @rule(query=DOCUMENT, k=st.integers(0, 30), include=st.none() | NUMBERS, exclude=NUMBERS)
    def search(self, query, k, include, exclude):
        include = None if include is None else list(map(self.name, include))
        exclude = list(map(self.name, exclude))
        expected = [
            (id, signed_score(query, tokens))
            for id, tokens in self.model.items()
            if tokens and id not in exclude and (include is None or id in include)
        ]
        q, q_sign = rows_and_signs(query)
        found = self.corpus.search(q, k, q_sign=q_sign, include=include, exclude=exclude)
        assert found == sorted(expected, key=lambda hit: -hit[1])[:k]

    @invariant()
    def holds_the_same(self):
        assert self.corpus.ids == list(self.model) and len(self.corpus) == len(self.model)
        for id in map(self.name, range(0, 30, 3)):
            assert (id in self.corpus) == (id in self.model)
            if id in self.model:
                assert torch.equal(self.corpus[id], rows_and_signs(self.model[id])[0])


def test_a_corpus_is_like_a_dict(request):
    examples = 1000 if request.config.getoption("--full") else 80
    with (
        mock.patch.multiple(segments, SMALLEST_SIZE=0, GROWTH=1.2),  # for many segments
        mock.patch.object(folder, "_STALE_TOMBSTONES", 0),
    ):
        limits = settings(max_examples=examples, stateful_step_count=40)
        run_state_machine_as_test(Machine, settings=limits)
