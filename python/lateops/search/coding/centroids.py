"""Finds unit centroids by k-means, and each token's nearest one.

Centroids are only ever appended: when the corpus has outgrown them, and when new tokens fit them
badly. Stored tokens keep their centroids, so they are never quantised a second time.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from lateops._core.codecs import INT8, CodecTables
from lateops._core.dispatch import run
from lateops._core.folds import MAX
from lateops._core.problem import Pairing, Problem, Side, winner_positions
from lateops._core.rows import PaddedRows
from lateops.search.coding.codes import Directions, directions_of, joined_directions
from lateops.search.coding.tables import MAX_CENTROIDS, Encoding, Tables, with_most_centroids

PER_ROOT_TOKEN = 7  # centroids by default, for each square root of the number of tokens
# The fewest serve the first tokens of a corpus that grows, whose residuals are never taken again.
FEWEST_BY_DEFAULT = 2048
MOST_BY_DEFAULT = 16384  # a query's table then takes 512 KB, and stays in the second cache
FEWEST_TOKENS = 8  # for each centroid
GROWTH = 1.15  # centroids are added once this many times as many are wanted
TOPIC_ROOM = 3  # new topics may bring the centroids to this many times the wanted number
# That share of tokens are misfits when nothing has changed, and the second shows a new topic.
USUAL_MISFITS, MOST_MISFITS = 0.1, 0.2

SAMPLE_PER_CENTROID, SAMPLE_ELEMENTS = 24, 1 << 25
HELD_OUT, FEWEST_TO_MEASURE = 16, 4096  # one token in 16 of a sample measures the fit
SEEDING_ROUNDS, MEAN_ROUNDS, SEED = 4, 4, 0
QUERY_LENGTH = 128  # tokens are matched with the centroids as queries of this length

Report = Callable[[int, int], None]


class Nearest(NamedTuple):
    fits: Tensor  # float32: each token's cosine with its centroid
    ids: Tensor  # int64


def nearest(tokens: Directions, centroids: Directions) -> Nearest:
    (count, dim), known = tokens.codes.shape, len(centroids.codes)
    if not count or not known:
        zeros = torch.zeros_like(tokens.scales)
        return Nearest(zeros - 2, zeros.long())
    spare = -count % QUERY_LENGTH
    codes = pad(tokens.codes, (0, 0, 0, spare)).view(-1, QUERY_LENGTH, dim)
    scales = CodecTables(pad(tokens.scales, (0, spare)).view(-1, QUERY_LENGTH))
    q = Side(PaddedRows(codes, len(codes), QUERY_LENGTH), INT8, tables=scales)
    rows = PaddedRows(centroids.codes[None], 1, known)
    d = Side(rows, INT8, tables=CodecTables(centroids.scales[None]))
    found = run(Problem(q, d, Pairing(False, 1), MAX, INT8, dim, per_token=True), "auto")
    ids = winner_positions(found.winners.flatten()[:count])
    return Nearest(found.token_values.flatten()[:count], ids)


def _improved(known: Nearest, tokens: Directions, added: Tensor, first_id: int) -> Nearest:
    """The nearest centroids, once those rows have joined the ones that `known` is about."""
    new = nearest(tokens, directions_of(added))
    is_better = new.fits > known.fits
    return Nearest(new.fits.maximum(known.fits), (new.ids + first_id).where(is_better, known.ids))


class Centroids:
    """A corpus's centroids while documents are added to it."""

    def __init__(
        self,
        encoding: Encoding,
        earlier: Sequence[Tables],
        device: torch.device,
        report: Report | None,
    ) -> None:
        self.asked, self.earlier, self.report = encoding.centroids, earlier, report
        self.tokens = sum(tables.tokens for tables in earlier)
        self.random = torch.Generator().manual_seed(SEED)
        self.rows = torch.empty(0, encoding.dim, dtype=torch.float16, device=device)
        self.least_fit = torch.tensor([1], dtype=torch.float32, device=device)
        self.directions = directions_of(self.rows)
        if earlier:
            latest = with_most_centroids(earlier)
            assert latest.centroids is not None and latest.least_fit is not None
            self.rows, self.least_fit = latest.centroids.to(device), latest.least_fit.to(device)
            self.directions = Directions(*(t.to(device) for t in latest.centroid_directions))

    def assign(self, tokens: Directions) -> Tensor:
        """Each token's centroid, after adding those that the tokens call for."""
        found, have, count = nearest(tokens, self.directions), len(self.rows), len(tokens.codes)
        if not count:
            return found.ids
        self.tokens += count
        wanted = self._wanted(self.tokens)
        for_size = wanted - have if wanted >= GROWTH * have else 0
        misfits = int(((found.fits < self.least_fit) & (tokens.scales > 0)).sum())
        for_topic = 0
        if have and misfits > MOST_MISFITS * count + count**0.5:
            room = min(TOPIC_ROOM * wanted, MAX_CENTROIDS) - have
            for_topic = min(self._wanted(misfits), room // 2)
        if max(for_size, for_topic) <= 0:
            return found.ids

        sample = self._sample(tokens, max(wanted, have), with_earlier=for_size > for_topic)
        measures = for_size > 0 or len(sample.codes) >= FEWEST_TO_MEASURE
        held = len(sample.codes) // HELD_OUT if measures else 0
        added = self._trained(sample.taken(slice(held, None)), max(for_size, for_topic))
        self.rows = torch.cat([self.rows, added])
        self.directions = joined_directions([self.directions, directions_of(added)])
        fits = nearest(sample.taken(slice(held)), self.directions).fits[sample.scales[:held] > 0]
        if len(fits):
            self.least_fit = fits.sort().values[int(USUAL_MISFITS * len(fits))].reshape(1).clone()
        return _improved(found, tokens, added, have).ids

    def _wanted(self, tokens: int) -> int:
        by_default = max(int(PER_ROOT_TOKEN * math.sqrt(tokens)), FEWEST_BY_DEFAULT)
        most = min(by_default, MOST_BY_DEFAULT) if self.asked is True else self.asked
        return max(min(most, tokens // FEWEST_TOKENS), 1)

    def _sample(self, tokens: Directions, centroids: int, with_earlier: bool) -> Directions:
        """Tokens in random order. Stored ones fill the sample up if the new ones are too few."""
        size = min(SAMPLE_PER_CENTROID * centroids, SAMPLE_ELEMENTS // self.rows.shape[1])
        size = max(size, 2 * centroids)
        parts, stored = [tokens], sum(tables.tokens for tables in self.earlier)
        if with_earlier and stored and len(tokens.codes) < size:
            share = (size - len(tokens.codes)) / stored
            for tables in self.earlier:
                index = torch.arange(0, tables.tokens, max(1 / share, 1), dtype=torch.float64)
                rows = tables.decoded(index.long().clamp_(max=tables.tokens - 1).to(tables.device))
                parts.append(directions_of(rows.to(self.rows.device)))
        pool = joined_directions(parts) if len(parts) > 1 else tokens
        order = torch.randperm(len(pool.codes), generator=self.random, device="cpu")
        return pool.taken(order[:size].to(self.rows.device))

    def _trained(self, sample: Directions, count: int) -> Tensor:
        """At most `count` new centroids. The existing ones take part, but do not move."""
        count, have = min(count, len(sample.codes)), len(self.rows)
        fixed = nearest(sample, self.directions)
        found, added = fixed, sample.rows()[:0]
        for done in range(SEEDING_ROUNDS):
            # As in k-means++, a token becomes a seed in proportion to its squared distance.
            if more := count * (done + 1) // SEEDING_ROUNDS - len(added):
                odds = (1 - found.fits).where(sample.scales > 0, 0).clamp_(min=1e-9).cpu()
                picks = torch.multinomial(odds, more, generator=self.random)
                seeds = sample.taken(picks.to(added.device)).rows()
                found = _improved(found, sample, seeds, have + len(added))
                added = torch.cat([added, seeds])
            self._report(done + 1)
        # Whole numbers sum to the same in any order, so a GPU's centroids are reproducible too.
        whole = sample.rows().mul_(1024).round_().int()
        for done in range(MEAN_ROUNDS):
            found = _improved(fixed, sample, added, have) if done else found
            sums = whole.new_zeros(have + count, whole.shape[1]).index_add_(0, found.ids, whole)
            added = normalize(sums[have:].float()).where(sums[have:].any(1, keepdim=True), added)
            self._report(SEEDING_ROUNDS + done + 1)
        return added.half()

    def _report(self, done: int) -> None:
        if self.report:
            self.report(done, SEEDING_ROUNDS + MEAN_ROUNDS)
