"""The most arithmetic and the most reading that this machine can do."""

import ctypes
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from timing import Call, seconds

from lateops.backends import cpu

_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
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
    """torch's own matmul is far from the chip's limit, so this times bare loops."""
    threads, source = torch.get_num_threads(), Path(__file__).with_name("ceilings.cpp")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(threads) as pool:
        flags = _FLAGS.get(cpu.instruction_set, [])
        build = ["c++", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", *flags, str(source)]
        subprocess.run([*build, "-o", f"{folder}/loops.so"], check=True)
        loops, found = ctypes.CDLL(f"{folder}/loops.so"), {}
        for dtype in ("float32", "bfloat16"):
            loop = getattr(loops, f"multiply_{dtype}")
            loop.restype = ctypes.c_double
            run = partial(lambda f: sum(pool.map(f, [3_000_000] * threads)), loop)
            found[dtype] = _best(run(), run, "cpu")
        loops.read_memory.argtypes = ctypes.c_void_p, ctypes.c_int64
        parts = torch.ones(threads, (1 << 27) // threads)
        read = partial(
            pool.map, lambda part: loops.read_memory(part.data_ptr(), part.nbytes), parts
        )
        bandwidth = _best(parts.nbytes, lambda: list(read()), "cpu")
    return found | {"float16": found["float32"], "bandwidth": bandwidth}
