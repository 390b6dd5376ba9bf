"""`python -m lateops check` tests what is installed; `tune` finds the fastest plans for a GPU."""

import argparse
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata, util

import torch

import lateops
from lateops._backends import COMPILED, cpu
from lateops._backends.plans import orders, survey
from lateops._backends.plans.jobs import Job, plans_of
from lateops._backends.plans.trials import Trial
from lateops._backends.plans.trust import DISAGREES, fault_in
from lateops._backends.plans.works import USUAL_DIM, WORKS, Work
from lateops._core.codecs import CODECS
from lateops._core.limits import MAX_DIM


def _gpu() -> torch.device:
    """The current one. Without any, it is the CPU, where Triton's interpreter runs kernels."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _describe_machine() -> None:
    packages = [name for name in ("torch", "triton", "numpy") if util.find_spec(name)]
    versions = [f"{name} {metadata.version(name)}" for name in packages]
    print(f"Python {platform.python_version()}, lateops {lateops.__version__}", *versions, sep=", ")
    kernels = f"instruction set {cpu.instruction_set or 'none'}"
    print(f"CPU: {platform.machine()}, {torch.get_num_threads()} threads, {kernels}")
    print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}")


def _is_usable(name: str) -> bool:
    """Says why, if it is not."""
    reason = COMPILED[name].MISSING
    if not reason and name != "cpu":
        reason = COMPILED[name].declines(WORKS[0].outline(_gpu()))
        reason = "torch finds no GPU" if reason and _gpu().type == "cpu" else reason
    if reason:
        print(f"{name}: not usable: {reason}")
    return not reason


def _faults(name: str, job: Job) -> Iterator[tuple[object, str | None]]:
    if name != "cpu":
        for outcome in survey.tried(job, plans_of(job, COMPILED[name])):
            yield outcome.plan, outcome.fault
    elif all(cpu.reads(side, job.problem) for side in (job.problem.q, job.problem.d)):
        yield name, Trial(job).fault(COMPILED[name])


def _search_faults(dim: int, device: torch.device) -> Iterator[tuple[str, str | None]]:
    """The steps of a search that are kernels of their own, and not plans."""
    from lateops.search.query import triton_pruning, triton_shortlist

    def verdict(passes_trial: Callable[[], bool]) -> str | None:
        return None if passes_trial() else DISAGREES

    for signed in (False, True):
        for step, passes_trial in {
            "exact search": partial(triton_pruning.passes_trial, dim, signed, device),
            "centroid scan": partial(triton_shortlist.passes_trial, dim, signed, device),
        }.items():
            yield f"{'signed ' * signed}{step}", fault_in(partial(verdict, passes_trial))


def _verdict(fault: str | None) -> str:
    if fault is None:
        return "agrees with the reference"
    return f"{'MISMATCH' if fault.startswith(DISAGREES) else 'FAILED'}, it {fault}"


def check(works: Sequence[Work] = WORKS) -> bool:
    """Holds every plan to the reference. True if some backend is usable, and all plans agree."""
    _describe_machine()
    failures, usable = 0, list(filter(_is_usable, COMPILED))
    if not usable:
        print("No fused backend can run here, so lateops will use its slow reference.")
        return False
    for name in usable:
        for work in works:
            for job in work.jobs(work.outline(torch.device("cpu") if name == "cpu" else _gpu())):
                for plan, fault in _faults(name, job):
                    verdict = _verdict(fault)
                    print(
                        f"{plan}, {work.q.dtype}: {verdict} ({work.name}, {job.name})", flush=True
                    )
                    failures += fault is not None
        if name == "triton" and works and _gpu().type == "cuda":
            for step, fault in _search_faults(works[0].dim, _gpu()):
                print(f"triton, {step}: {_verdict(fault)}", flush=True)
                failures += fault is not None
    print(f"{failures} failed." if failures else "Everything that can run here is right.")
    return not failures


def tune(works: Sequence[Work] = WORKS) -> bool:
    """Times the GPU backends' plans, and stores their order. False if there are none to time."""
    _describe_machine()
    backends = [COMPILED[name] for name in COMPILED if name != "cpu" and _is_usable(name)]
    if not backends:
        print("There is nothing to tune: only the GPU backends have plans.")
        return False
    print(f"Each order is saved, as soon as it is measured, in {orders.user_file(_gpu())}")
    for job, outcomes in survey.tuned(works, backends, _gpu()):
        print(orders.work_of(job))
        for plan, fault, seconds in outcomes:
            result = _verdict(fault) if fault else f"{1e3 * (seconds or 0):.4f} ms"
            print(f"  {plan}: {result}", flush=True)
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    names = [work.name for work in WORKS]
    parser = argparse.ArgumentParser(prog="python -m lateops", description=__doc__)
    parser.add_argument("command", choices=["check", "tune"])
    parser.add_argument("--dim", type=int, default=USUAL_DIM, help="the D of your tokens")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="kinds of work")
    given = parser.parse_args(arguments)
    if not 1 <= given.dim <= MAX_DIM:
        parser.error(f"--dim must be from 1 to {MAX_DIM}, got {given.dim}")
    works = [w.adapted(given.dim, CODECS[given.dtype]) for w in WORKS if w.name in given.only]
    return 0 if (check if given.command == "check" else tune)(works) else 1


if __name__ == "__main__":
    sys.exit(main())
