"""Scores some of a Tables' documents, from the best form in which they are stored."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from lateops._core.codecs import BFLOAT16, FLOAT32, product_of
from lateops._core.dispatch import run
from lateops._core.folds import MAX
from lateops._core.parts import sliced
from lateops._core.problem import Problem, Side
from lateops.ops import EMPTY_SCORE
from lateops.search.coding import codes
from lateops.search.coding.tables import Encoding, Tables
from lateops.search.query.queries import with_rows
from lateops.search.query.scan import Scanner, pairing_of
from lateops.search.sides import chunks, even_ranges, gathered

COPY_ELEMENTS = 1 << 26  # of documents at a time, on their way to another device
REFERENCE_TOKENS = 1 << 16  # at a time for the reference, which pads them to the longest
# Its rounding is a twentieth of a 4-bit residual's, and most chips multiply it faster than float32.
RESIDUAL_PRODUCT = BFLOAT16

# Positions in one Tables: a range, `[C]` that all queries share, or `[Nq, C]` with -1 for none.
Columns = range | Tensor


class Scorer:
    """The queries of one search. Documents come to the queries' device."""

    def __init__(self, q: Side, encoding: Encoding, backend: str) -> None:
        self.q, self.encoding, self.backend = q, encoding, backend
        like = q.values
        self.device = like.device
        self.is_fused = backend != "reference" and (like.is_cpu or like.is_cuda)

    @cached_property
    def for_codes(self) -> Side:
        """The queries in float32, and at unit length if the documents' codes are."""
        q = self.q
        if self.encoding.normalize:
            return with_rows(q, codes.normalized(q.values))
        return q if q.codec is FLOAT32 else with_rows(q, q.values.float())

    @cached_property
    def scanner(self) -> Scanner:
        return Scanner(self.for_codes, self.backend)

    def copies(self, tables: Tables) -> bool:
        """Whether documents move to another device, or are padded by the reference."""
        return not self.is_fused or tables.device != self.device

    def chunks(self, tables: Tables, columns: Columns) -> Iterator[Columns]:
        """Shared columns, a few at a time, so that their scores and copies stay small."""
        for begin, end in chunks(len(columns), self.q):
            chunk = columns[begin:end]
            if not self.copies(tables):
                yield chunk
                continue
            lengths = tables.lengths[self.positions(chunk).cpu().numpy()]
            tokens = COPY_ELEMENTS // self.encoding.dim if self.is_fused else REFERENCE_TOKENS
            for first, last in even_ranges(lengths, tokens):
                yield chunk[first:last]

    def positions(self, columns: Columns) -> Tensor:
        if isinstance(columns, range):
            return torch.arange(columns.start, columns.stop, device=self.device)
        return columns

    def reached(self, tables: Tables, d: Side, columns: Columns) -> tuple[Side, Tensor | None]:
        """A side of the tables where the queries can meet it, and the columns as its candidates."""
        if self.copies(tables):
            return gathered(d, self.positions(columns), self.device)
        if isinstance(columns, range):
            return sliced(d, columns.start, columns.stop), None
        return d, columns

    def problem(self, tables: Tables, columns: Columns) -> Problem:
        d, candidates = self.reached(tables, tables.side, columns)
        encoding = self.encoding
        if not d.values.shape[0]:  # without tokens there is nothing to decode
            d = with_rows(d, d.values.new_empty(0, encoding.dim, dtype=torch.float32))
        if d.codec.is_integer:
            return self.scanner.problem(d, candidates)
        if encoding.has_residuals:
            q, product, normalize = self.for_codes, RESIDUAL_PRODUCT, False
        else:
            q, normalize = self.q, encoding.normalize
            product = product_of(q.codec, d.codec, False)
        pairing = pairing_of(d, candidates)
        return Problem(q, d, pairing, MAX, product, encoding.dim, normalize, False, EMPTY_SCORE)

    def scores(self, tables: Tables, columns: Columns) -> Tensor:
        """`[Nq, C]`."""
        return run(self.problem(tables, columns), self.backend).scores

    def fill(self, scores: Tensor, tables: Tables, positions: Tensor) -> None:
        """Overwrites the scores of those positions `[Nq, C]` that lie within the tables."""
        inside = (positions >= 0) & (positions < len(tables))
        scores.copy_(self.scores(tables, positions.where(inside, -1)).where(inside, scores))

    def ceilings(self, tables: Tables, columns: Columns) -> Tensor:
        """`[Nq, C]` for shared columns of exact tables: never below their scores."""
        assert tables.bounds is not None
        if isinstance(columns, range):
            bounds = tables.bounds[columns.start : columns.stop]
        else:
            bounds = tables.bounds.index_select(0, columns.to(tables.device))
        d, candidates = self.reached(tables, tables.coded, columns)
        return self.scanner.ceilings(d, candidates, bounds.to(self.device))
