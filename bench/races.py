"""Finds, in Triton's TTGIR, a copy into shared memory that a matrix product is still reading.

Hopper's products run asynchronously. When a loaded tile feeds both a product and other code, Triton
3.6 to 3.9 give it one buffer too few, so a later tile lands in the slot that is being multiplied.
No run on a CPU shows that, and on a GPU the scores are silently wrong.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

PASSES = 8  # of a loop, which is more than any pipeline has stages


@dataclass(eq=False)
class Allocation:
    name: str
    slots: int
    copies: int = 0  # so far, in the order of the text


@dataclass
class Step:
    kind: str  # "copy", "product" or "wait"
    region: tuple[int, ...]  # the lines that open the loops and branches around it
    allocations: list[Allocation]
    pending: int = 0  # the products that a wait leaves running


@dataclass
class Loop:
    region: tuple[int, ...]
    copied_before: dict[Allocation, int]
    steps: list[Step] = field(default_factory=list)


def _loops(ttgir: str) -> list[Loop]:
    views: dict[str, Allocation] = {}
    loops, open_regions = list[Loop](), list[tuple[int, int]]()
    for number, line in enumerate(ttgir.splitlines()):
        indent = len(line) - len(line.lstrip())
        open_regions = [(at, depth) for at, depth in open_regions if depth < indent]
        region = tuple(at for at, _ in open_regions)
        text = line.strip()
        result, operation = text.split(" = ", 1) if text.startswith("%") else ("", text)
        used = [views[name] for name in re.findall(r"%[\w.#$-]+", operation) if name in views]
        views.pop(result, None)  # names are used again in other regions

        step = None
        if found := re.match(r"ttg\.local_alloc : .*memdesc<(\d+)x\d+x\d+x", operation):
            views[result] = Allocation(result, int(found[1]))
        elif operation.startswith("ttg.memdesc_") and used:
            views[result] = used[0]
        elif re.match(r"\w+\.async_\w*copy_global_to_local", operation):
            step = Step("copy", region, used)
            for allocation in used:
                allocation.copies += 1
        elif found := re.match(r"ttng\.warp_group_dot_wait.*pendings = (\d+)", operation):
            step = Step("wait", region, [], int(found[1]))
        elif operation.startswith("ttng.warp_group_dot ") and "isAsync = true" in operation:
            step = Step("product", region, used)
        elif operation.startswith("scf.for"):
            loops.append(Loop((*region, number), {a: a.copies for a in views.values()}))
        for loop in loops:
            if step and region[: len(loop.region)] == loop.region:
                loop.steps.append(step)
        if re.search(r"\{\s*$", line):
            open_regions.append((number, indent))
    return loops


def _overwritten(loop: Loop) -> set[Allocation]:
    """Plays the loop. Pass n multiplies tile n, which lies in slot n % slots."""
    copies = Counter(a for step in loop.steps if step.kind == "copy" for a in step.allocations)
    running, found = list[tuple[int, Step]](), set[Allocation]()
    for now in range(PASSES):
        for step in loop.steps:
            if step.kind == "product":
                running.append((now, step))
            elif step.kind == "wait":
                # One in a branch may be skipped, so it only counts for that branch's products.
                older = running[: max(len(running) - step.pending, 0)]
                missed = [(n, s) for n, s in older if s.region[: len(step.region)] != step.region]
                running = missed + running[len(older) :]
            for allocation in step.allocations if step.kind == "copy" else ():
                if allocation not in loop.copied_before:  # it is an inner loop's
                    continue
                ahead = loop.copied_before[allocation] // copies[allocation]
                replaced = now + ahead - allocation.slots
                if any(n <= replaced and allocation in s.allocations for n, s in running):
                    found.add(allocation)
    return found


def races(ttgir: str) -> list[str]:
    """One sentence for each buffer that is overwritten while a product reads it."""
    return sorted(
        f"a copy overwrites {allocation.name}, of {allocation.slots} slots, under a running product"
        for loop in _loops(ttgir)
        for allocation in _overwritten(loop)
    )
