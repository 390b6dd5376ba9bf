"""The most arithmetic and the most reading that this machine can do."""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
from timing import Call, seconds
from torch import Tensor

from lateops._backends import cpu

DTYPES = ("float32", "float16", "bfloat16")
_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx2_vnni": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f"],
    "avx512_vnni": ["-mavx512f"],
    "avx512_bf16": ["-mavx512f", "-mavx512bf16"],
}


def measure(device: str) -> dict[str, float]:
    """FLOP/s by dtype, and bytes read per second under "bandwidth"."""
    return _gpu() if device == "cuda" else _cpu()


def _best(amount: float, call: Call, device: str, repeats: int = 1) -> float:
    return amount / min(seconds(call, device, repeats) for _ in range(7))


def _gpu() -> dict[str, float]:
    found, n = {}, 8192
    for dtype in ("float16", "bfloat16"):
        a = torch.randn(n, n, device="cuda", dtype=getattr(torch, dtype))
        found[dtype] = _best(2 * n**3, partial(torch.mm, a, a), "cuda", 3)
    # At float32 accuracy it takes three TF32 products, each at half the 16-bit rate.
    found["float32"] = found["bfloat16"] / 6
    data = torch.ones(1 << 29, device="cuda")
    return found | {"bandwidth": _best(data.nbytes, data.sum, "cuda", 3)}


def _cpu() -> dict[str, float]:
    data, flops = torch.ones(1 << 27), 1e10
    found = {dtype: _best(flops, multiplying(flops, dtype), "cpu") for dtype in DTYPES}
    return found | {"bandwidth": _best(data.nbytes, reading(data, data.nbytes), "cpu")}


@cache
def _loops() -> ctypes.CDLL:
    """torch's own matmul is far from the chip's limit, so the CPU's ceilings are bare loops."""
    here = Path(__file__).parent
    native = here.parent / "csrc" / "cpu"
    sources = [here / "ceilings.cpp", native / "threads.cpp", native / "interruption.cpp"]
    flags = ["-std=c++20", "-O2", "-ffp-contract=fast", *_FLAGS.get(cpu.instruction_set, [])]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/loops.so"
        subprocess.run(["c++", *flags, "-shared", "-fPIC", *sources, "-o", library], check=True)
        return ctypes.CDLL(library)


def _on_threads(loop: str, *arguments: object) -> Call:
    pool = ctypes.c_void_p(cpu.THREAD_POOL)
    return partial(getattr(_loops(), loop), *arguments, pool, torch.get_num_threads())


def multiplying(flops: float, dtype: str) -> Call:
    return _on_threads("multiply", ctypes.c_double(flops), ctypes.c_bool(dtype == "bfloat16"))


def reading(data: Tensor, size: int) -> Call:
    """The first `size` bytes of a contiguous tensor."""
    return _on_threads("read_memory", ctypes.c_void_p(data.data_ptr()), ctypes.c_int64(size))
