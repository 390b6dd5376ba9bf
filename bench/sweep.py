"""Times tiles near the Triton kernels' own on a GPU, to correct the backend's tables of tiles.

A tile from here goes into those tables, where the compile tests check it for races on every chip.
"""

import itertools
from collections.abc import Callable
from typing import Any
from unittest import mock

from contenders import ours
from tqdm import tqdm
from workloads import Workload, make_data

from lateops._backends import triton
from lateops._backends.plans import Planner, survey
from lateops._backends.plans.jobs import BackwardJob, ForwardJob, Job, plans_of
from lateops._backends.plans.plan import Plan


def neighbours(tile: Any) -> list[Any]:
    """Tiles that differ from this one in one choice, or in the rows and the warps together."""
    sizes = {name: n for name, n in tile._asdict().items() if n and not isinstance(n, bool)}
    changes: list[dict[str, Any]] = []
    for name, n in sizes.items():
        steps = {"stages": (n - 1, n + 1), "registers": (None,)}.get(name, (n // 2, n * 2))
        changes += [{name: step} for step in steps if step != 0]
    if "rows" in sizes and "warps" in sizes:
        pairs = itertools.product((tile.rows // 2, tile.rows * 2), (4, 8))
        changes += [{"rows": rows, "warps": warps} for rows, warps in pairs]
    return [tile._replace(**change) for change in changes]


def jobs_of(call: Callable[[], Any], trains: bool) -> list[Job]:
    """The passes that the call makes."""
    planner = mock.Mock(wraps=Planner(triton, ends_in_reference=False), CHECKS_CONTENTS=False)
    with mock.patch("lateops._backends.choose", return_value=planner):
        result = call()
        if trains:
            result.sum().backward()
    forward = [ForwardJob(*made.args) for made in planner.forward.call_args_list]
    return [*forward, *(BackwardJob(*made.args) for made in planner.backward.call_args_list)]


def sweep(workloads: list[Workload], device: str = "cuda") -> None:
    for work in workloads:
        for job in jobs_of(next(ours("triton", work, make_data(work, device))), work.train):
            listed = plans_of(job, triton)
            plans = dict.fromkeys(listed + [Plan(triton, t) for t in neighbours(listed[0].tile)])
            outcomes = survey.raced(job, tqdm(plans, desc=work.name, leave=False, disable=None))
            print(f"{work.name}, {job.name}")
            for plan, fault, seconds in outcomes:
                place = f"plan {listed.index(plan) + 1}" if plan in listed else ""
                time = "" if seconds is None else f"{seconds * 1e3:9.4f} ms"
                print(f"  {time:12} {place:6} {plan} {fault or ''}", flush=True)
