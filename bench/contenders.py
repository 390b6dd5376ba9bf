"""lateops's backends and its peers, each as the ways in which it can be asked to do a workload.

A contender yields its settings as calls without arguments; the fastest one counts. Inputs are
converted beforehand, outside the timing, unless the workload is about the conversion. It yields
nothing for work that it does not offer.
"""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import plain_torch
import torch
from torch import Tensor
from workloads import RAGGED, ST, Data, Workload

import lateops

Call = Callable[[], Tensor]
Contender = Callable[[Workload, Data], Iterator[Call]]


def _mapped(packed: lateops.Packed) -> lateops.Packed:
    values = packed.values
    with tempfile.TemporaryFile() as file:
        values.view(torch.uint8).numpy().tofile(file)
        array = np.memmap(
            file, np.uint8, "r", shape=(len(values), values.shape[1] * values.itemsize)
        )
    return lateops.Packed(lateops.Packed(array, [0]).values.view(values.dtype), packed.offsets)


def _arrow(packed: lateops.Packed) -> Any:
    import pyarrow

    numbers = pyarrow.array(packed.values.flatten().numpy())
    tokens = pyarrow.FixedSizeListArray.from_arrays(numbers, packed.values.shape[1])
    return pyarrow.ListArray.from_arrays(packed.offsets.int().numpy(), tokens)


RAGGED_FORMS: dict[str, Callable[[lateops.Packed], Any]] = {
    "packed": lambda packed: packed,
    "list": lambda packed: [rows.clone() for rows in packed],
    "mapped": _mapped,
    "arrow": _arrow,
}


def ours(backend: str, work: Workload, data: Data) -> Iterator[Call]:
    d: Any = data.d if data.stored is None else data.stored
    mask, extra = data.d_mask, dict(data.extra)
    if work.form in RAGGED:
        assert mask is not None
        if "d_sign" in extra:
            extra["d_sign"] = extra["d_sign"][mask]
        offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
        d, mask = RAGGED_FORMS[work.form](lateops.Packed(d[mask], offsets)), None
    d = lateops.Bits(d) if work.stored == "bits" else d
    yield partial(getattr(lateops, work.op), data.q, d, None, mask, **extra, backend=backend)


def _on_padded(function: Callable[..., Tensor], work: Workload, data: Data, *more: object) -> Call:
    if work.form != "list":
        return partial(function, work.op, data.q, data.d, data.d_mask, data.extra, *more)
    items = data.documents()

    def pad_and_score() -> Tensor:
        d = torch.nn.utils.rnn.pad_sequence(items, batch_first=True)
        extra = {k: v[:, : d.shape[1]] if k == "d_sign" else v for k, v in data.extra.items()}
        assert data.d_mask is not None
        return function(work.op, data.q, d, data.d_mask[:, : d.shape[1]], extra, *more)

    return pad_and_score


def eager(work: Workload, data: Data) -> Iterator[Call]:
    yield _on_padded(plain_torch.eager, work, data)


def chunked(work: Workload, data: Data) -> Iterator[Call]:
    sizes = (1 << 17, 1 << 19, 1 << 21) if data.q.is_cpu else (1 << 24, 1 << 28)
    for settings in itertools.product(sizes, (True, False)):
        yield _on_padded(plain_torch.chunked, work, data, *settings)


def compiled(work: Workload, data: Data) -> Iterator[Call]:
    yield _on_padded(torch.compile(plain_torch.eager, dynamic=False), work, data)


def _is_plain_maxsim(work: Workload) -> bool:
    return work.op == "maxsim" and not work.normalize


def sentence_transformers(work: Workload, data: Data) -> Iterator[Call]:
    if _is_plain_maxsim(work) and not work.grouped:
        from sentence_transformers.util import maxsim

        d, mask = (data.documents(), None) if work.form in RAGGED else (data.d, data.d_mask)
        yield partial(maxsim, data.q, d, None, mask)


def maxsim_cpu(work: Workload, data: Data) -> Iterator[Call]:
    if _is_plain_maxsim(work) and work.dtype == "float32" and not (work.grouped or work.train):
        import maxsim_cpu as peer

        name = "maxsim_scores" if data.d_mask is None else "maxsim_scores_variable"
        # It crashes the process on some shapes, so another process tries this one first.
        ones = [f"numpy.ones({tuple(t.shape)}, 'f')" for t in (data.q[0], data.d[:64])]
        documents = ones[1] if data.d_mask is None else f"list({ones[1]})"
        trial = f"import maxsim_cpu, numpy; maxsim_cpu.{name}({ones[0]}, {documents})"
        child = subprocess.run([sys.executable, "-c", trial], capture_output=True)
        if child.returncode or child.stderr:
            raise RuntimeError(f"crashes or warns on this shape (exit status {child.returncode})")
        score, queries = getattr(peer, name), data.q.numpy()
        d = data.d.numpy() if data.d_mask is None else [rows.numpy() for rows in data.documents()]
        yield lambda: torch.stack([torch.from_numpy(score(query, d)) for query in queries])


def late_interaction_kernels(work: Workload, data: Data) -> Iterator[Call]:
    if work.op == "maxsim":
        import late_interaction_kernels as peer

        yield partial(peer.maxsim, data.q, data.d, None, data.d_mask, normalize=work.normalize)


def flash_maxsim(work: Workload, data: Data) -> Iterator[Call]:
    if _is_plain_maxsim(work) and work.form != "holes":
        import flash_maxsim as peer

        lengths = None if data.d_mask is None else data.d_mask.sum(-1).flatten().int()
        score = peer.flash_maxsim_batched_train if work.train else peer.flash_maxsim_batched
        yield partial(score, data.q, data.d, doc_lengths=lengths, shared_docs=not work.grouped)
        if len(data.q) == 1 and not (work.train or work.grouped):
            yield lambda: peer.flash_maxsim(data.q[0], data.d, lengths)[None]


def for_device(device: str) -> dict[str, Contender]:
    """Ours are named "lateops", for backend="auto", and "lateops BACKEND"."""
    found: dict[str, Contender] = {"lateops": partial(ours, "auto")}
    found |= {"eager": eager, "chunked": chunked, "compiled": compiled, ST: sentence_transformers}
    if device == "cpu":
        return found | {"maxsim-cpu": maxsim_cpu}
    return found | {
        "lateops cuda": partial(ours, "cuda"),
        "late-interaction-kernels": late_interaction_kernels,
        "flash-maxsim": flash_maxsim,
    }
