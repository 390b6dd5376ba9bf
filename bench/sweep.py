"""Times other tiles of the Triton forward kernel on a GPU, to correct triton_kernels/tiles.py."""

import itertools
from functools import partial
from typing import Any
from unittest import mock

import torch
from contenders import ours
from timing import seconds
from tqdm import tqdm
from triton.runtime.errors import OutOfResources
from workloads import Workload, make_data

from lateops.triton_kernels import repeats, tiles
from lateops.triton_kernels.tiles import Tile


def neighbours(tile: Tile) -> list[Tile]:
    """Tiles that differ from this one in one choice, or in the rows and the warps together."""
    sizes = [
        tile._replace(rows=rows, warps=warps, registers=None)
        for rows, warps in itertools.product((32, 64, 128, 256), (4, 8))
    ]
    choices: dict[str, Any] = {
        "columns": (32, 64, 128),
        "depth": (32, 64, 128, 256),
        "stages": (2, 3, 4),
        "registers": (None,),
    }
    others = [
        tile._replace(**{name: value}) for name, values in choices.items() for value in values
    ]
    return [
        t
        for t in dict.fromkeys(others + sizes)
        if t != tile and 4 * t.warps <= t.rows <= 32 * t.warps
    ]


# A repeat would keep the tile that it was first launched with.
@mock.patch.object(repeats, "_repeat_of", lambda *_: repeats.Repeat())
def sweep(workloads: list[Workload], device: str = "cuda") -> None:
    for work in (w for w in workloads if not w.train):
        call = next(ours("triton", work, make_data(work, device)))
        with mock.patch.object(tiles, "forward_tile", wraps=tiles.forward_tile) as chooser:
            expected = call()
        inputs = chooser.call_args.args
        chosen, times = tiles.forward_tile(*inputs), {}
        for tile in tqdm([chosen, *neighbours(chosen)], desc=work.name, leave=False, disable=None):
            with mock.patch.object(tiles, "forward_tile", partial(lambda t, *_: t, tile)):
                try:
                    torch.testing.assert_close(call(), expected, rtol=1e-4, atol=1e-4)
                except OutOfResources:
                    continue
                times[tile] = min(
                    seconds(call, device, 5 if device == "cuda" else 1) for _ in range(3)
                )
        print(f"{work.name}: forward_tile{inputs}")
        for tile in sorted(times, key=times.__getitem__):
            gain = "chosen" if tile == chosen else f"{times[chosen] / times[tile]:5.2f}x"
            print(f"  {times[tile] * 1e3:9.4f} ms {gain}  {tile}")
