"""What every first-use test shares: when it may run, what counts as a fault, and the warning."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

LONGEST_REASON = 300
DISAGREES = "disagrees with the reference"

_lock = threading.RLock()
_trusted: dict[Hashable, Callable[..., Any]] = {}


def needs_trials(place: Tensor | torch.device) -> bool:
    """A GPU kernel that runs on the CPU is being simulated by a test, which checks it itself."""
    return place.is_cuda if isinstance(place, Tensor) else place.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    """A trial waits for the GPU, which is not possible while a graph is being recorded."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def trying(device: torch.device) -> Iterator[None]:
    """One thread at a time, without gradients, and free to wait for the GPU."""
    with _lock, torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield


def fault_in(test: Callable[[], str | None]) -> str | None:
    """What the test found, or the error that stopped it. A lack of memory is no kernel's fault."""
    try:
        return test()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # compilers and drivers each have errors of their own
        # A compiler prints the source first, and what is wrong with it last.
        reason = " ".join(str(error).split())[-LONGEST_REASON:]
        return f"does not compile, fit or run ({type(error).__name__}: {reason})"


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def warn_of_fault(what: str, device: torch.device, fault: str) -> None:
    warn_once(f"lateops is passing over {what} on {device}, since it {fault}")


def warn_of_capture(what: str) -> None:
    warn_once(
        f"lateops is recording its slow reference path for {what} in this CUDA graph, since it "
        "cannot test a kernel during capture; make the same call once before capturing"
    )


def close(found: Any, expected: Any, tolerance: float = 1e-3) -> bool:
    """Whether two tensors, or two sequences of them, agree well enough to rule out garbage.

    Integers must be equal. Floats may differ by `tolerance` times the largest finite one expected.
    """
    if found is None or expected is None:
        return found is expected
    if not isinstance(expected, Tensor):
        return all(close(*pair, tolerance) for pair in zip(found, expected, strict=True))
    found, expected = found.cpu(), expected.cpu()
    if found.shape != expected.shape or not expected.is_floating_point() or not expected.numel():
        return torch.equal(found, expected)
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found.double(), expected.double(), 0, tolerance * largest, equal_nan=True)


def trusted(
    name: str,
    device: torch.device,
    variant: Hashable,
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    make_arguments: Callable[[], Sequence[Any]],
    agree: Callable[[Any, Any], bool] = close,
) -> Callable[..., Any]:
    """`kernel` once it has agreed with `reference` on that device, and otherwise `reference`.

    `variant` holds whatever decides which kernel is compiled. `make_arguments` gives a small case
    of that variant, from a generator of its own. The answer is remembered, so both callables must
    take all that they need as arguments.
    """
    key = name, device, variant
    if chosen := _trusted.get(key):
        return chosen
    if not needs_trials(device):
        return kernel
    if is_capturing(device):
        warn_of_capture(name)
        return reference
    with trying(device):
        if key not in _trusted:
            arguments = make_arguments()
            expected = reference(*arguments)
            fault = fault_in(lambda: None if agree(kernel(*arguments), expected) else DISAGREES)
            _trusted[key] = reference if fault else kernel
            if fault:
                warn_of_fault(name, device, fault)
    return _trusted[key]
