"""The matrix of Triton kernels to compile: chips, kinds of work, D and plans.

Run it in a process without TRITON_INTERPRET. What it returns can be pickled.
"""

import random
import re
from typing import NamedTuple
from unittest import mock

import machine_code
import offline
import torch
import triton
import triton.language as tl
from races import races

from lateops._backends import triton as backend
from lateops._backends.plans.jobs import plans_of
from lateops._backends.plans.samples import Sizes
from lateops._backends.plans.trust import fault_in
from lateops._backends.plans.works import WORKS, Work
from lateops._core import codecs
from lateops._core.folds import Counts
from lateops._core.limits import MAX_DIM, MAX_KERNELS
from lateops.search.query import triton_pruning, triton_shortlist
from lateops.search.query.scoring import Scorer

DEEPEST_CHANGE = 1040  # no tile changes past this D
CPU = torch.device("cpu")
NAMED = {work.name: work for work in WORKS}
_FEW_QUERIES, _MANY_KERNELS = Sizes(3, 100, 32, 300), Counts(torch.empty(MAX_KERNELS), None)
MORE_WORKS = (
    NAMED["training"]._replace(name="three queries", sizes=_FEW_QUERIES, trains=False),
    NAMED["training"]._replace(name="cosines", normalize=True, trains=False),
    NAMED["signed"]._replace(name="signed float32", q=codecs.FLOAT32),
    NAMED["smooth"]._replace(name="smooth cosines", q=codecs.FLOAT16, normalize=True),
    NAMED["smooth"]._replace(name="smooth float32", q=codecs.FLOAT32),
    NAMED["pooling"]._replace(name="pooling all pairs", listed=False),
    NAMED["pooling"]._replace(name="pooling float32", q=codecs.FLOAT32, fold=_MANY_KERNELS),
    NAMED["int8"]._replace(name="int8 batch", sizes=NAMED["training"].sizes),
    NAMED["training"]._replace(name="float8", d=codecs.FLOAT8, trains=False),
)
NAMED |= {work.name: work for work in MORE_WORKS}


class Cell(NamedTuple):
    work: str
    dim: int
    job: str = "forward"
    plan: int = 0


class Kernel(NamedTuple):
    name: str
    warps: int
    shared: int
    registers: int
    stack: int
    has_atomics: bool
    opcodes: set[str]
    main_loop: machine_code.Counts | None  # each pass of the loop with most multiply-adds


def _jobs(work: Work, dim: int):
    work = work._replace(dim=dim)
    return {job.name: job for job in work.jobs(work.outline(CPU))}


def _cells_of(work: Work) -> list[Cell]:
    """Each tile at the last D before it changes, where it needs most shared memory."""
    is_packed = min(work.q.bits, (work.d or work.q).bits) < 8
    last = {}
    # Rows are a multiple of 16 bytes, or of 4, which asynchronous copies still take, or of neither.
    for short_by in (0,) if is_packed else (0, 2, 1):
        for dim in (*range(16, DEEPEST_CHANGE + 1, 16), MAX_DIM):
            for name, job in _jobs(work, dim - short_by).items():
                for place, tile in enumerate(job.call(backend).tiles()):
                    code = tile._replace(programs=1, registers=None)
                    last[short_by, name, code] = Cell(work.name, dim - short_by, name, place)
    return sorted(last.values())


def cells(target: str, names=tuple(NAMED), most: int | None = None) -> list[Cell]:
    """All of those works, or `most` of them, which differ between chips and versions of Triton."""
    found = []
    offline.compile_calls(
        target, lambda: found.extend(c for n in names for c in _cells_of(NAMED[n]))
    )
    random.Random(target + triton.__version__).shuffle(found)
    return found[:most]


def _compiled(target: str, cell: Cell, assemble: bool) -> list:
    def run():
        job = _jobs(NAMED[cell.work], cell.dim)[cell.job]
        job.run(plans_of(job, backend)[cell.plan])

    return [launch.kernel for launch in offline.compile_calls(target, run, assemble)]


def _fault(target: str, cell: Cell) -> str | None:
    kernels = _compiled(target, cell, assemble=False)
    for kernel in kernels:
        if kernel.metadata.shared > offline.TARGETS[target].shared_limit:
            return f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory"
        if found := races(kernel.asm["ttgir"]):
            return f"in {kernel.name}, {found[0]}"
    return None if kernels else "nothing was launched"


def faults(target: str, chosen: list[Cell]) -> dict[Cell, str]:
    """The cells that do not compile, do not fit the chip, or have a race."""
    found = {cell: fault_in(lambda cell=cell: _fault(target, cell)) for cell in chosen}
    return {cell: fault for cell, fault in found.items() if fault}


def _described(kernel) -> Kernel:
    if text := kernel.asm.get("amdgcn"):
        registers = int(re.search(r"\.vgpr_count:\s+(\d+)", text)[1])
        stack = int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", text)[1])
        opcodes, main_loop = set(re.findall(r"^\t([a-z]\w+)", text, re.MULTILINE)), None
    else:
        function = machine_code.read_cubin(kernel.asm["cubin"])
        registers, stack = function.registers, function.stack
        opcodes, main_loop = {each.opcode for each in function.code}, function.main_loop()
    atomics = any(re.match(r"ATOMG|RED\.|REDG|(global|buffer)_atomic", name) for name in opcodes)
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    return Kernel(kernel.name, warps, shared, registers, stack, atomics, opcodes, main_loop)


def assembled(target: str, cell: Cell) -> list[Kernel]:
    return [_described(kernel) for kernel in _compiled(target, cell, assemble=True)]


def search_kernels(target: str) -> list[Kernel]:
    """Those of a signed search. Nothing runs, so the survivors are not ids and are not checked."""

    def run():
        triton_pruning.passes_trial(128, True, CPU)
        triton_shortlist.passes_trial(128, True, CPU)

    with mock.patch.object(triton_pruning, "run"), mock.patch.object(triton_pruning, "_agree"):
        triton_pruning.run.return_value.scores = torch.empty(2, 600)
        with mock.patch.object(Scorer, "scores", return_value=torch.zeros(2, 599)):
            return [_described(launch.kernel) for launch in offline.compile_calls(target, run)]


def kernels_over_sizes(name: str, all_sizes: list[Sizes]) -> list[str]:
    """The names of the distinct kernels that a work needs at all of those sizes."""

    def run():
        for sizes in all_sizes:
            for job in _jobs(NAMED[name]._replace(sizes=sizes), NAMED[name].dim).values():
                job.run(plans_of(job, backend)[0].with_few_programs())
                job.run(plans_of(job, backend)[0])

    launches = offline.compile_calls("sm_90", run, assemble=False)
    return sorted({launch.kernel.hash: launch.kernel.name for launch in launches}.values())


@triton.jit
def _planted_kernel(a, b, out, DEPTH: tl.constexpr, SUMS_SQUARES: tl.constexpr):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, DEPTH)[None, :]
    products, squares = tl.zeros([64, 64], tl.float32), tl.zeros([64], tl.float32)
    for at in range(0, 1024, DEPTH):
        left, right = (
            tl.load(a + rows * 1024 + at + columns),
            tl.load(b + rows * 1024 + at + columns),
        )
        products = tl.dot(left, tl.trans(right), products)
        if SUMS_SQUARES:  # a second use of a tile that an asynchronous product reads
            squares += tl.sum(right.to(tl.float32) * right.to(tl.float32), 1)
    tl.store(out + rows * 64 + tl.arange(0, 64)[None, :], products + squares[None, :])


def planted_fault(target: str, depth: int, sums_squares: bool) -> str | None:
    """What the matrix says of a plan that launches the kernel above."""

    def launch(*_):
        rows = torch.empty(64, 1024, dtype=torch.float16)
        _planted_kernel[(1,)](rows, rows, torch.empty(64, 64), depth, sums_squares, num_stages=3)

    with mock.patch("lateops._backends.plans.plan.Plan.forward", launch):
        return _fault(target, Cell("reranking", 128))
