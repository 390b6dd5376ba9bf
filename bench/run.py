"""Times lateops beside its peers, on the GPU if there is one. docs/benchmarks.md has the method."""

import argparse
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import ceilings
import contenders
import record
import report
import torch
import workloads
from compare import compare
from tqdm import tqdm
from workloads import Workload


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "mode", nargs="?", default="targets", choices=["targets", "shape", "random", "sweep"]
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--only", help="run the workloads whose names hold any of these words,like,so"
    )
    parser.add_argument("--peers", help="these peers only, comma-separated")
    parser.add_argument("--folder", type=Path, help="add search over this BEIR folder")
    parser.add_argument("--json", type=Path, help="save here, after each workload")
    parser.add_argument("--budget", type=float, default=0.5, help="seconds per contender")
    parser.add_argument("--minutes", type=float, help="start no workload later; 6 on a GPU")
    parser.add_argument("--seed", type=int, default=0, help="for random")
    parser.add_argument("--count", type=int, default=30, help="for random")
    shape = parser.add_argument_group("shape")
    shape.add_argument("--shape", default="1x1000x32x300", help="Nq x Nd x Lq x Ld")
    shape.add_argument("--op", default="maxsim")
    shape.add_argument("--dim", type=int, default=128)
    shape.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    shape.add_argument(
        "--form", default="dense", choices=["dense", "padded", "holes", *workloads.RAGGED]
    )
    shape.add_argument(
        "--stored", default="", choices=workloads.STORED, help="the documents' dtype"
    )
    for flag in ("grouped", "normalize", "train", "learned"):
        shape.add_argument(f"--{flag}", action="store_true")
    return parser.parse_args()


def choose_workloads(args: argparse.Namespace) -> list[Workload]:
    if args.mode == "shape":
        fields = (
            "op",
            "dim",
            "dtype",
            "stored",
            "grouped",
            "form",
            "normalize",
            "train",
            "learned",
        )
        queries, slots, q_length, d_length = map(int, args.shape.split("x"))
        return [
            Workload(
                "custom",
                (queries, slots, q_length, d_length),
                **{f: getattr(args, f) for f in fields},
            )
        ]
    if args.mode == "random":
        return workloads.draw(args.seed, args.count, 2e10 if args.device == "cpu" else 2e12)
    chosen = workloads.CPU if args.device == "cpu" else workloads.GPU
    chosen = chosen + (workloads.collection(args.folder) if args.folder else [])
    return [w for w in chosen if not args.only or any(x in w.name for x in args.only.split(","))]


def main() -> None:
    args, started = parse(), time.monotonic()
    chosen, minutes = choose_workloads(args), args.minutes or 6 * (args.device == "cuda")
    if args.mode == "sweep":
        from sweep import sweep

        return sweep(chosen, args.device)
    runners = contenders.for_device(args.device)
    if args.peers is not None:
        runners = {n: c for n, c in runners.items() if "lateops" in n or n in args.peers.split(",")}
    run = record.begin(args.device)
    run["ceilings"], run["rows"] = ceilings.measure(args.device), []
    print(report.heading(run))
    for work in tqdm(chosen, leave=False, disable=None):
        if minutes and time.monotonic() - started > 60 * minutes:
            tqdm.write(f"{work.name}: out of time")
            continue
        run["rows"].append(compare(work, runners, args.device, run["ceilings"], args.budget))
        tqdm.write(report.details(run["rows"][-1]))
        record.save(run, args.json)
    rows = (
        sorted(run["rows"], key=lambda r: r.get("ratio", 0))
        if args.mode == "random"
        else run["rows"]
    )
    print("\n" + report.table(rows))


if __name__ == "__main__":
    main()
