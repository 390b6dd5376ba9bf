"""Rewrites the results in docs/benchmarks.md, and the README's plot, from bench/results."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import report

ROOT = Path(__file__).parents[1]
MARK = "<!-- bench/publish.py writes everything below this line -->\n"
SECTIONS = {
    "gpu": "GPU",
    "gpu-corpus": "Top-10 search on the GPU",
    "approximate-gpu": "Approximate search on the GPU",
    "cpu": "CPU",
    "cpu-avx2": "CPU, with lateops and torch both held to AVX2",
    "cpu-random": "CPU, the worst of the random shapes",
    "cpu-stored": "Stored forms",
    "cpu-corpus": "Top-10 search, as a multiple of the speed of full scoring",
    "cpu-updates": "Filters and updates",
    "approximate-peers": "Approximate search beside other indexes",
    "approximate-million": "A million documents",
    "approximate-signed": "Approximate Signed MaxSim",
    "approximate-untuned": "Approximate search on other shapes",
    "cpu-costs": "Growth and fixed costs",
    "sentence-transformers": "Through sentence-transformers",
    "other-hosts": "Through PyLate and colpali-engine",
}
NOTES = {
    "cpu-updates": "The documents are random tokens.",
    "approximate-peers": "[Search](search.md#which-precision-to-pick) has this run's rows for "
    "lateops's default settings. The peers' indexes are built once and kept, so their build times "
    "can be from an earlier run.",
    "approximate-million": 'Speed is a multiple of that of `"int8"`.',
    "approximate-signed": 'Speed is a multiple of that of `"exact"`.',
    "approximate-untuned": "Speeds are multiples of that of `lateops.topk`.",
}
WORST_SHOWN = 10


def section(name: str, run: dict[str, Any]) -> str:
    parts = [f"## {SECTIONS[name]}", f"`{run['command']}`", report.heading(run)]
    if "cells" in run:
        cells = [row for row in run["cells"] if not ("lateops" in row[0] and row[1] == "defaults")]
        notes = [NOTES[name]] if name in NOTES else []
        return "\n\n".join([*parts, *notes, report.markdown(run["header"], cells)])
    rows = run["rows"]
    if name.endswith("random"):
        rows = sorted(rows, key=lambda row: row["ratio"])
        parts.append(
            f"The median ratio of all {len(rows)} is {rows[len(rows) // 2]['ratio']:.1f}x."
        )
        rows = rows[:WORST_SHOWN]
    failures = [
        f"- {row['name']}, {peer}: {found['failed']}"
        for row in rows
        for peer, found in row["contenders"].items()
        if "failed" in found
    ]
    parts.append(report.table(rows))
    return "\n\n".join(parts + ["Peers that failed:", "\n".join(failures)] * bool(failures))


def plot(run: dict[str, Any], path: Path) -> None:
    rows = run["rows"][::-1]
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.25 * len(rows)), layout="constrained")
    ratios = [row["ratio"] for row in rows]
    bars = axes.barh(
        [row["name"] for row in rows],
        ratios,
        color=["#2b6cb0" if r >= 2 else "#a0aec0" for r in ratios],
    )
    axes.bar_label(
        bars, [f"{row['ratio']:.1f}x {row['best_peer']}" for row in rows], padding=3, fontsize=8
    )
    axes.axvline(2, color="grey", linewidth=0.8, linestyle="--", zorder=0)
    axes.set(
        xlim=(0, 1.25 * max(ratios)),
        ylim=(-0.7, len(rows) - 0.3),
        xlabel="times as fast as the fastest peer",
    )
    axes.set_title(run["hardware"], fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    paths = {name: ROOT / "bench" / "results" / f"{name}.json" for name in SECTIONS}
    runs = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    page = ROOT / "docs" / "benchmarks.md"
    results = "\n\n".join(section(name, run) for name, run in runs.items())
    page.write_text(f"{page.read_text().split(MARK)[0]}{MARK}\n{results}\n")
    plot(runs["cpu"], ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    main()
