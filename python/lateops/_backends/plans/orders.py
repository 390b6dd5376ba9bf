"""The order of plans that was measured on a chip: by the user's `tune`, or else by us.

Each chip has one JSON file, which maps a kind of work to the names of its plans, fastest first.
"""

import json
import re
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from lateops._backends.plans.jobs import Job
from lateops._backends.plans.plan import Plan
from lateops._backends.plans.trust import warn_once
from lateops._backends.triton.variants import NARROW_ROWS

SHIPPED = Path(__file__).with_name("measured")
Orders = dict[str, list[str]]


def work_of(job: Job) -> str:
    """It leaves out masks, layouts and what is saved, so one order serves with and without them."""
    problem, q = job.problem, job.problem.q
    words = [job.name, problem.fold.name, f"{q.codec.name} x {problem.d.codec.name}"]
    words += [f"D = {problem.dim}", *["cosines"] * problem.normalize]
    query_tokens = q.rows.length * (1 if problem.pairing.listed else q.rows.count)
    return ", ".join([*words, *["few query tokens"] * (query_tokens <= NARROW_ROWS)])


def file_name(device: torch.device) -> str:
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else "simulated"
    return re.sub(r"\W+", "-", chip).strip("-").lower() + ".json"


def user_file(device: torch.device) -> Path:
    return Path(torch.hub.get_dir(), "lateops", file_name(device))


def _read(path: Path) -> Orders:
    try:
        return {work: [*map(str, names)] for work, names in json.loads(path.read_text()).items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        warn_once(f"lateops is ignoring {path} ({error}); `python -m lateops tune` writes it anew")
        return {}


@cache
def measured(device: torch.device) -> Orders:
    return _read(SHIPPED / file_name(device)) | _read(user_file(device))


def ordered(job: Job, plans: Sequence[Plan]) -> list[Plan]:
    """An order that was measured without the first of these plans is for other work, or stale."""
    names = measured(job.problem.q.values.device).get(work_of(job), [])
    if not plans or str(plans[0]) not in names:
        return list(plans)
    places = {name: place for place, name in enumerate(names)}
    return sorted(plans, key=lambda plan: places.get(str(plan), len(names)))


def store(job: Job, plans: Sequence[Plan]) -> None:
    """Adds to the user's file, which is replaced whole so that no reader sees half of it."""
    path = user_file(job.problem.q.values.device)
    orders = _read(path) | {work_of(job): [str(plan) for plan in plans]}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        fresh = Path(folder, path.name)
        fresh.write_text(json.dumps(orders, indent=2, sort_keys=True) + "\n")
        fresh.replace(path)
    measured.cache_clear()
