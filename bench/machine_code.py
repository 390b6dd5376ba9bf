"""Reads SASS, NVIDIA's machine code: what a kernel uses, and what each of its loops executes."""

import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import triton

UNIT_PRODUCT = 16 * 8 * 16  # multiply-adds; one matrix instruction of Ampere
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([A-Z][A-Za-z0-9_.]*)([^;]*);")
_MATRIX = re.compile(r"[HIQ]G?MMA|UTC[HIQ]MMA")


class Instruction(NamedTuple):
    address: int
    is_predicated: bool
    opcode: str
    operands: str

    @property
    def is_matrix(self) -> bool:
        return bool(_MATRIX.match(self.opcode))

    @property
    def target(self) -> int | None:
        found = self.opcode.startswith("BRA") and re.search(r"0x([0-9a-f]+)\s*$", self.operands)
        return int(found[1], 16) if found else None

    @property
    def falls_through(self) -> bool:
        is_conditional = self.is_predicated or "," in self.operands
        return is_conditional or not self.opcode.startswith(("BRA", "EXIT", "RET"))

    @property
    def multiply_adds(self) -> int:
        """For one warp. Blackwell's instruction does not show its shape, and gives 0."""
        if found := re.match(r"\wGMMA\.64x(\d+)x(\d+)", self.opcode):
            return 16 * int(found[1]) * int(found[2])
        found = re.match(r"\wMMA\.168(\d+)", self.opcode)
        return 16 * 8 * int(found[1]) if found else 0

    @property
    def loaded_bytes(self) -> int:
        """From global memory, for one warp, if its lanes read different addresses."""
        if not re.match(r"LDG(STS)?\b", self.opcode):
            return 0
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.opcode)
        return 32 * (int(bits[1]) if bits else 32) // 8


class Counts(NamedTuple):
    instructions: int
    matrix: int
    barriers: int
    shuffles: int
    multiply_adds: int
    loaded_bytes: int


def count(code: Sequence[Instruction]) -> Counts:
    return Counts(
        instructions=len(code),
        matrix=sum(each.is_matrix for each in code),
        barriers=sum(each.opcode.startswith("BAR") for each in code),
        shuffles=sum(each.opcode.startswith("SHFL") for each in code),
        multiply_adds=sum(each.multiply_adds for each in code),
        loaded_bytes=sum(each.loaded_bytes for each in code),
    )


class Loop(NamedTuple):
    """A loop's own instructions: those of the loops in `inner` are left out."""

    always: list[Instruction]  # the shortest way through all its products and asynchronous copies
    sometimes: list[Instruction]  # the rest
    inner: list["Loop"]

    def nested(self) -> list["Loop"]:
        """It and all the loops in it."""
        return [self, *(loop for each in self.inner for loop in each.nested())]


class Function(NamedTuple):
    name: str
    registers: int
    stack: int  # bytes of spilled registers
    code: list[Instruction]

    def loops(self) -> Loop:
        """The whole function as a loop of one pass.

        Inside it are the loops with products or exponentials or, if it has none, with loads.
        """
        ends = {i.target: i.address for i in self.code if i.target and i.target < i.address}
        marks = [i.address for i in self.code if i.is_matrix or i.opcode == "MUFU.EX2"]
        marks = marks or [i.address for i in self.code if i.loaded_bytes]
        # A jump back from the far end of the function only returns from a rare case.
        exits = [i.address for i in self.code if i.opcode == "EXIT" and not i.is_predicated]
        spans = [
            (first, last)
            for first, last in sorted(ends.items())
            if any(first <= at <= last for at in marks) and last < max(exits, default=math.inf)
        ]
        return _nest(self.code, spans)

    def main_loop(self) -> Counts:
        """Each pass of the loop with most multiply-adds."""
        passes = [count(loop.always) for loop in self.loops().nested()]
        return max(passes, key=lambda found: (found.multiply_adds, -found.instructions))


def _nest(code: list[Instruction], spans: list[tuple[int, int]]) -> Loop:
    inner, taken = [], set[int]()
    for first, last in spans:
        if first not in taken:
            body = [each for each in code if first <= each.address <= last]
            inner.append(_nest(body, [(a, b) for a, b in spans if first < a and b <= last]))
            taken |= {each.address for each in body}
    path = _working_path(code)
    own = [each for each in code if each.address not in taken]
    always = [each for each in own if each.address in path]
    return Loop(always, [each for each in own if each.address not in path], inner)


def _working_path(code: list[Instruction]) -> set[int]:
    """Addresses on the way through with most products, then most copies, then least else."""
    best: dict[int, tuple[tuple[int, int, int], int | None]] = {}
    following: int | None = None
    for each in reversed(code):
        onward = (following if each.falls_through else None, each.target)
        ways = [at for at in onward if at is not None and at in best]
        step = max(ways, key=lambda at: best[at][0], default=None)
        products, copies, shortness = (0, 0, 0) if step is None else best[step][0]
        is_copy = each.opcode.startswith("LDGSTS")
        best[each.address] = (products + each.is_matrix, copies + is_copy, shortness - 1), step
        following = each.address
    path, at = set(), following
    while at is not None:
        path.add(at)
        at = best[at][1]
    return path


def cuobjdump(binary: Path, *options: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = {"PATH": str(tool.parent)}  # where it finds nvdisasm
    command = [str(tool), *options, str(binary)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def read_file(binary: Path, *options: str) -> list[Function]:
    """The functions of a cubin or a library. The options are cuobjdump's."""
    text = cuobjdump(binary, "-res-usage", *options)
    usage = {n: (int(r), int(s)) for n, r, s in re.findall(r"(\w+):\s+REG:(\d+) STACK:(\d+)", text)}
    functions = []
    for listing in cuobjdump(binary, "-sass", *options).split("Function : ")[1:]:
        name, lines = listing.split()[0], _LINE.findall(listing)
        code = [Instruction(int(at, 16), bool(p), op, rest) for at, p, op, rest in lines]
        functions.append(Function(name, *usage[name], [i for i in code if i.opcode != "NOP"]))
    return functions


def read_cubin(cubin: bytes) -> Function:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return read_file(path)[0]
