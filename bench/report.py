"""Benchmark results as text."""

from typing import Any

Row = dict[str, Any]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def heading(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    text = f"{run['hardware']}; {versions}."
    if "ceilings" not in run:
        return text
    single, half, read = (run["ceilings"][k] / 1e9 for k in ("float32", "bfloat16", "bandwidth"))
    compute = f"{single:,.0f} GFLOP/s in float32, {half:,.0f} in bfloat16"
    return f"{text} Measured ceilings: {compute}, and {read:,.0f} GB/s."


def details(row: Row) -> str:
    lines = [f"{row['name']}: {row['work']}"]
    for name, found in row["contenders"].items():
        text = found.get("failed") or (
            f"{figure(found['ms']):>8} ms +-{found['spread']:4.0%}   first call "
            f"{figure(found['first_ms']):>7} ms   peak {found['peak_mb']:7.1f} MB"
        )
        latency = f"   one call {figure(found['latency_ms'])} ms" if "latency_ms" in found else ""
        lines.append(f"  {name:25}{text}{latency}")
    return "\n".join(lines)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        ours = row["contenders"]["lateops"]
        own = [row["name"], row["work"], f"{figure(ours['ms'])} ± {ours['spread']:.0%}"]
        own += [f"{row['roofline']:.0%}", f"{ours['peak_mb']:.1f}"]
        if "best_peer" not in row:
            return [*own, "", "", "", ""]
        peer, target = row["best_peer"], f"{row['target']}x"
        if row["target_peer"] != peer:
            target += f" {row['target_peer']}: {row['target_ratio']:.1f}x"
        peer_ms = figure(row["contenders"][peer]["ms"])
        return [*own, f"{peer_ms} {peer}", f"**{row['ratio']:.1f}x**", target, row["met"]]

    header = [
        "Workload",
        "Shape",
        "ms",
        "Roofline",
        "Peak MB",
        "Fastest peer, ms",
        "Ratio",
        "Target",
        "Met",
    ]
    return markdown(header, list(map(cells, rows)))
