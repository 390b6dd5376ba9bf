"""Compiles the GPU kernels of one call for any chip, without a GPU, and counts their machine code.

For each loop it prints what one warp executes on every pass, and what only on some. The innermost
loop takes one tile, or one step of a tile along D. A document's work is in the loop around that or,
where one loop runs on across documents, in the passes that end one. docs/gpu.md has an example.
"""

import argparse
import math
import re
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import machine_code
import offline
import torch
from machine_code import UNIT_PRODUCT, Function, Loop, count
from races import races

import lateops

OPS = ("maxsim", "signed_maxsim", "smooth_maxsim", "kernel_pool", "kernel_counts", "matches")
COLUMNS = ("instructions", "matrix", "barriers", "shuffles", "bytes", "per matrix", "per 16x8x16")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", default="sm_90", choices=list(offline.TARGETS))
    parser.add_argument("--backend", default="triton", choices=["triton", "cuda"])
    parser.add_argument("--shape", default="128x128x32x300", help="Nq x Nd x Lq x Ld")
    parser.add_argument("--op", default="maxsim", choices=[*OPS, "token_scores"])
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument(
        "--dtype", default="bfloat16", help="that of the queries, as torch names it"
    )
    parser.add_argument("--d-dtype", help='that of the documents if it differs, or "bits"')
    parser.add_argument("--form", default="dense", choices=["dense", "padded", "packed"])
    for flag in ("grouped", "normalize", "train", "learned"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--listing", type=Path, help="a folder for each Triton kernel's code")
    args = parser.parse_args()
    args.shape = tuple(map(int, args.shape.split("x")))
    return args


def call(args: argparse.Namespace) -> None:
    """The public op, on tokens that are never written or read."""
    queries, slots, q_length, d_length = args.shape
    d_shape: tuple[int, ...] = (queries, slots, d_length) if args.grouped else (slots, d_length)

    def tokens(shape: tuple[int, ...], dtype: str) -> Any:
        if dtype == "bits":
            return torch.empty(*shape, args.dim // 8, dtype=torch.uint8)
        values = torch.empty(*shape, args.dim, dtype=getattr(torch, dtype))
        return values.requires_grad_(args.train and values.itemsize > 1)

    extra: dict[str, Any] = {"normalize": True} if args.normalize else {}
    d_shape = (math.prod(d_shape),) if args.form == "packed" else d_shape
    q, d = tokens((queries, q_length), args.dtype), tokens(d_shape, args.d_dtype or args.dtype)
    if args.form == "packed":
        offsets = torch.arange(0, len(d) + 1, d_length)
        d = lateops.Packed(d, offsets, d_length)
        if args.grouped:
            extra["candidates"] = torch.arange(queries * slots).view(queries, slots)
    elif args.form == "padded":
        extra["d_mask"] = torch.ones(d_shape, dtype=torch.bool)
    q = lateops.Bits(q) if args.dtype == "bits" else q
    d = lateops.Bits(d) if (args.d_dtype or args.dtype) == "bits" else d
    if args.op == "signed_maxsim":
        shapes = {"q_sign": (queries, q_length), "d_sign": d_shape}
        extra |= {name: torch.ones(shapes[name], requires_grad=args.train) for name in shapes}
    if args.learned:
        extra |= {name: torch.ones(11, requires_grad=True) for name in ("mu", "sigma")}
    result = getattr(lateops, args.op)(q, d, **extra, backend="triton")
    if args.train:
        result.backward(torch.empty_like(result))


def rows(loop: Loop, name: str, depth: int = 0) -> Iterator[str]:
    for label, code in ((name, loop.always), ("  only on some passes", loop.sometimes)):
        found = count(code)
        ratios = [found.matrix, found.multiply_adds / UNIT_PRODUCT]
        cells = [*map(str, (*found[:4], found.loaded_bytes))]
        cells += [f"{found.instructions / n:.2f}" if n else "" for n in ratios]
        if len(code) > 1:
            yield f"{'  ' * depth + label:36}" + "".join(f"{cell:>13}" for cell in cells)
    for inner in loop.inner:
        yield from rows(inner, "loop, each pass", depth + 1)


def bytes_from_l2(function: Function, args: argparse.Namespace) -> float | None:
    """What the main loop loads for the whole call. Unused rows and products for norms add to it."""
    main = function.main_loop()
    if not main.multiply_adds:
        return None
    queries, slots, _, d_length = args.shape
    stored = args.d_dtype or args.dtype
    row_bytes = args.dim * (1 / 8 if stored == "bits" else getattr(torch, stored).itemsize)
    each_row_once = (queries if args.grouped else 1) * slots * d_length * row_bytes
    repeats = 3 if any("TF32" in each.opcode for each in function.code if each.is_matrix) else 1
    passes = math.prod(args.shape) * args.dim * repeats / main.multiply_adds
    return max(passes * main.loaded_bytes, each_row_once)


def show(function: Function, facts: str, args: argparse.Namespace) -> None:
    print(
        f"\n{function.name}: {function.registers} registers, {function.stack} bytes spilled{facts}"
    )
    print(f"{'for one warp':36}" + "".join(f"{name:>13}" for name in COLUMNS))
    print(*rows(function.loops(), "outside the loops"), sep="\n")
    if "forward" in function.name and (total := bytes_from_l2(function, args)):
        print(f"The main loop reads at least {total / 1e9:.3g} GB from L2.")


def show_triton(args: argparse.Namespace) -> None:
    for number, (kernel, grid, _) in enumerate(
        offline.compile_calls(args.chip, lambda: call(args))
    ):
        metadata, limit = kernel.metadata, offline.TARGETS[args.chip].shared_limit
        facts = f", {metadata.shared} of {limit} bytes shared, {metadata.num_warps} warps"
        facts += f", {math.prod(grid)} programs"
        if "cubin" in kernel.asm:
            show(machine_code.read_cubin(kernel.asm["cubin"]), facts, args)
        else:
            found = re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", kernel.asm["amdgcn"])
            print(f"\n{kernel.name}: {', '.join(map(' '.join, found))}{facts}")
        for race in races(kernel.asm["ttgir"]):
            print(f"RACE: {race}")
        if args.listing:
            args.listing.mkdir(parents=True, exist_ok=True)
            for kind in ("ttgir", "ptx", "sass") if "cubin" in kernel.asm else ("ttgir", "amdgcn"):
                (args.listing / f"{number}-{kernel.name}.{kind}").write_text(kernel.asm[kind])


def cuda_kernels(args: argparse.Namespace) -> str:
    """A pattern for the names of the kernels that csrc/cuda/launch.cu picks."""
    queries, _, q_length, _ = args.shape
    element = {"float16": "Float16", "bfloat16": "BFloat16"}[args.dtype]
    warps_down = 4 if q_length * (1 if args.grouped else queries) > 32 else 1
    has_winner = args.train or args.op not in ("maxsim",)
    dense = {"smooth_maxsim": "LogSumExp", "kernel_pool": "Counts", "kernel_counts": "Counts"}
    fold = dense.get(args.op, f"Max<{str(has_winner).lower()}>")
    cosines = str(args.normalize or fold == "Counts").lower()
    names = [rf"forward_kernel<{element}, Shape<{warps_down}>, {fold}(, {cosines})? ?>"]
    if args.train and args.op in dense:
        names.append(rf"dense_kernel<{element}, {fold}, \w+(, {cosines})?>")
    elif args.train:
        names.append(rf"sparse_\w+_kernel<{element}>")
    return "|".join(names)


def show_cuda(args: argparse.Namespace) -> None:
    module = find_spec("lateops._cuda")
    if module is None or module.origin is None:
        raise SystemExit("the CUDA backend was not built")
    # Ampere's code also runs on sm_86 and sm_89. Later chips compile Hopper's PTX as they load it.
    built_for = "sm_80" if args.chip.startswith("sm_8") else "sm_90"
    print(f"The CUDA backend's code for {built_for}")
    functions = machine_code.read_file(Path(module.origin), "-arch", built_for)
    names = subprocess.check_output(["c++filt", *(f.name for f in functions)], text=True)
    for function, name in zip(functions, names.splitlines(), strict=True):
        if found := re.search(cuda_kernels(args), name.replace("lateops::cuda::", "")):
            show(function._replace(name=found[0]), "", args)


if __name__ == "__main__":
    arguments = parse()
    (show_cuda if arguments.backend == "cuda" else show_triton)(arguments)
