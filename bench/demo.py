"""The three ops on the best device: checked against the reference, and timed beside eager torch."""

import torch
from compare import compare
from contenders import for_device
from workloads import Workload

DEMO = [
    Workload("MaxSim", (16, 256, 32, 180), form="padded"),
    Workload("Signed MaxSim", (16, 256, 32, 180), "signed_maxsim", form="padded"),
    Workload("kernel pooling", (16, 32, 32, 180), "kernel_pool", grouped=True, form="padded"),
]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    contenders = {name: c for name, c in for_device(device).items() if name in ("lateops", "eager")}
    print(f"On {device}. Each result is first checked against the reference, in float64.\n")
    print(f"{'':16}{'lateops':>22}{'eager torch':>22}{'speed-up':>10}")
    for work in DEMO:
        row = compare(work, contenders, device, None, budget=0.5)
        cells = [f"{c['ms']:9.2f} ms {c['peak_mb']:6.1f} MB" for c in row["contenders"].values()]
        print(f"{work.name:16}{''.join(cells)}{row['ratio']:9.1f}x")


if __name__ == "__main__":
    main()
