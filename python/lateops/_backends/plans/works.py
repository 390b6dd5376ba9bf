"""The typical work that `check` and `tune` go through. It reaches every fold and kind of codec."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from lateops._backends.plans.jobs import BackwardJob, ForwardJob, Job
from lateops._backends.plans.samples import Sizes
from lateops._core import codecs
from lateops._core.codecs import BFLOAT16, NO_TABLES, Codec, CodecTables, Residuals, product_of
from lateops._core.folds import CEILING, MAX, Above, Counts, Fold, LogSumExp
from lateops._core.problem import Gradients, Pairing, Problem, Side, allocate_results
from lateops._core.rows import PaddedRows

USUAL_DIM = 128
RERANK, BATCH = Sizes(1, 1000, 32, 300), Sizes(128, 128, 32, 300)
GROUPS, PAGES = Sizes(32, 100, 32, 300), Sizes(16, 64, 1024, 1024)


class Work(NamedTuple):
    name: str
    sizes: Sizes
    fold: Fold = MAX
    q: Codec = BFLOAT16
    d: Codec | None = None  # if it is not the queries'
    dim: int = USUAL_DIM
    listed: bool = False
    masked: bool = False
    signed: bool = False
    scaled: bool = False
    normalize: bool = False
    per_token: bool = False
    trains: bool = False

    def adapted(self, dim: int, codec: Codec) -> "Work":
        """With these in place of the usual D and of bfloat16."""
        return self._replace(
            dim=dim if self.dim == USUAL_DIM else self.dim,
            q=codec if self.q is BFLOAT16 else self.q,
        )

    def outline(self, device: torch.device) -> Problem:
        """A problem to make samples of. Its tensors have their shapes, and one row's memory."""
        queries, slots, q_length, d_length = self.sizes
        q = self._side(self.q, queries, q_length, device)
        d = self._side(self.d or self.q, slots * (queries if self.listed else 1), d_length, device)
        product = product_of(q.codec, d.codec, self.fold.takes_integers and not self.normalize)
        some = torch.empty(self.fold.width, device=device)
        fold = self.fold.replaced(mu=some, sigma=some, thresholds=some)
        pairing = Pairing(self.listed, slots)
        return Problem(q, d, pairing, fold, product, self.dim, self.normalize, self.per_token)

    def jobs(self, problem: Problem) -> Iterator[Job]:
        yield ForwardJob(problem, allocate_results(problem, self.trains))
        if self.trains:
            wanted = Gradients(*(tensor is not None for tensor in problem.differentiable))
            yield BackwardJob.of(problem, wanted)

    def _side(self, codec: Codec, count: int, length: int, device: torch.device) -> Side:
        def tensor(dtype: torch.dtype, *row: int) -> torch.Tensor:
            return torch.empty(row, dtype=dtype, device=device).expand(count, length, *row)

        columns = self.dim if codec.bits >= 8 else -(-self.dim * codec.bits // 8)
        tables = NO_TABLES
        if self.scaled and codec is codecs.INT8:
            tables = CodecTables(scale=tensor(torch.float32))
        elif isinstance(codec, Residuals):
            tables = CodecTables(
                centroid_ids=tensor(torch.int16),
                factors=tensor(torch.bfloat16, 2),
                centroids=torch.empty(1, self.dim, dtype=torch.float16, device=device),
                levels=torch.empty(1 << codec.bits, dtype=torch.float32, device=device),
            )
        return Side(
            PaddedRows(tensor(codec.dtype, columns), count, length),
            codec,
            mask=tensor(torch.bool) if self.masked else None,
            weight=tensor(torch.float32) if self.signed else None,
            tables=tables,
        )


_POOL = Counts(torch.empty(11, device="meta"), None)
_ABOVE = Above(torch.empty(0, device="meta"))
WORKS = (
    Work("reranking", RERANK),
    Work("all pairs", BATCH),
    Work("training", BATCH, masked=True, trains=True),
    Work("signed", GROUPS, listed=True, masked=True, signed=True, normalize=True, trains=True),
    Work("smooth", BATCH, LogSumExp(1.0), trains=True),
    Work("pooling", GROUPS, _POOL, listed=True, masked=True, normalize=True, trains=True),
    Work("thresholds", BATCH, _ABOVE, masked=True, per_token=True),
    Work("pages", PAGES, dim=512),
    Work("deep cosines", BATCH, dim=320, normalize=True),
    Work("float16", BATCH, q=codecs.FLOAT16, trains=True),
    Work("float32", BATCH, q=codecs.FLOAT32, dim=64, trains=True),
    Work("mixed", RERANK, q=codecs.FLOAT32, d=codecs.FLOAT16),
    Work("int8", RERANK, q=codecs.INT8, scaled=True),
    Work("ceilings", RERANK, CEILING, codecs.INT8, scaled=True, signed=True),
    Work("bits", RERANK, q=codecs.BITS),
    Work("residuals", GROUPS, d=codecs.RESIDUAL4, listed=True),
)
