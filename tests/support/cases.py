"""A random problem, held as padded tensors, and the many ways to hand it to an op."""

from dataclasses import dataclass

import numpy as np
import torch

import lateops

OPS = ("maxsim", "signed_maxsim", "smooth_maxsim", "token_scores", "kernel_pool", "kernel_counts")
STORED = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.float8_e4m3fn,
    torch.int8,
    "bits",
    "offset_bits",
)
PAIRINGS = ("all", "grouped", "pairwise", "candidates")
FORMS = ("padded", "strided", "list", "packed", "jagged")
MASKS = ("none", "right", "left", "holes")


@dataclass(frozen=True)
class Case:
    op: str = "maxsim"
    pairing: str = "all"
    queries: int = 3
    slots: int = 4
    q_length: int = 9
    d_length: int = 21
    dim: int = 24
    dtype: torch.dtype = torch.float32
    # In place of `dtype` for one side: a torch dtype, "bits" or "offset_bits".
    q_dtype: torch.dtype | str | None = None
    d_dtype: torch.dtype | str | None = None
    masks: str = "holes"
    q_form: str = "padded"
    d_form: str = "padded"
    normalize: bool = False
    mean: bool = False
    weighted: bool = True
    kernels: int = 3  # 0 for the default ones
    shift: float = 0.0
    temperature: float = 0.5
    seed: int = 0

    @property
    def is_kernel_op(self):
        return self.op.startswith("kernel")

    @property
    def dtypes(self):
        return self.q_dtype or self.dtype, self.d_dtype or self.dtype

    @property
    def is_signed(self):
        return self.op == "signed_maxsim" or (self.op == "token_scores" and self.weighted)


class Side:
    """Item n has `lengths[n]` rows, of which `mask[n]` says which are real. The rest are poison."""

    def __init__(self, case, count, length, form, dtype, device):
        self.form, self.dtype = form, dtype
        ragged = form in ("list", "packed", "jagged")
        self.lengths = (
            torch.randint(length + 1, (count,)) if ragged else torch.full((count,), length)
        )
        self.lengths[-1:] = length
        positions, cut = torch.arange(length), torch.randint(length + 1, (count, 1))
        real = {
            "none": torch.ones(count, length, dtype=torch.bool),
            "right": positions <= cut,
            "left": positions >= cut,
            "holes": torch.rand(count, length) < 0.7,
        }[case.masks]
        self.mask = (real & (positions < self.lengths[:, None])).to(device)
        self.has_mask = case.masks != "none"
        scale = torch.rand(count, length, 1).add(0.5) / case.dim**0.5
        values = (torch.randn(count, length, case.dim) * scale).to(device)
        if dtype in ("bits", "offset_bits"):
            self.values = (values > 0).float() * 2 - 1
        elif dtype == torch.int8:
            self.values = torch.randint_like(values, -128, 128)
        elif dtype == torch.float8_e4m3fn:
            self.values = values.to(dtype).float().where(self.mask[..., None], torch.nan)
        else:
            self.values = _poisoned(values.to(dtype), self.mask[..., None]).requires_grad_()
        self.has_gradient = self.values.requires_grad
        self.weight = _poisoned(torch.randn(count, length).to(device), self.mask).requires_grad_()

    def present(self, tensor, groups=None):
        """`tensor` (the values, mask or weight) in this side's form."""
        if tensor.ndim == 3 and self.dtype in ("bits", "offset_bits"):
            packed = np.packbits(tensor.cpu().numpy() > 0, axis=-1)
            if self.dtype == "offset_bits":
                packed = (packed.astype(np.int16) - 128).astype(np.int8)
            return lateops.Bits(self._laid_out(torch.from_numpy(packed).to(tensor.device), groups))
        if tensor.ndim == 3 and not self.has_gradient:
            tensor = tensor.to(self.dtype)
        return self._laid_out(tensor, groups)

    def _laid_out(self, tensor, groups):
        is_values = tensor.ndim == 3
        if self.form in ("padded", "strided"):
            tensor = tensor if groups is None else tensor.unflatten(0, groups)
            return _strided(tensor) if self.form == "strided" else tensor
        items = [row[:n] for row, n in zip(tensor, self.lengths.tolist(), strict=True)]
        if self.form == "list" or not items:
            return items
        if not is_values:
            return torch.cat(items)
        packed = lateops.Packed(torch.cat(items), [0, *self.lengths.cumsum(0).tolist()])
        if self.form == "packed":
            return packed
        return torch.nested.nested_tensor_from_jagged(packed.values, packed.offsets)


def _poisoned(tensor, real):
    poison = torch.where(torch.rand(tensor.shape) < 0.5, torch.nan, torch.inf).to(tensor)
    return tensor.where(real, poison)


def _strided(tensor):
    """The same values, one element into a larger tensor on every axis."""
    fill = torch.nan if tensor.is_floating_point() else 1
    wide = tensor.float() if tensor.dtype == torch.float8_e4m3fn else tensor
    larger = torch.nn.functional.pad(wide, (1, 1) * tensor.ndim, value=fill).to(tensor.dtype)
    return larger[(slice(1, -1),) * tensor.ndim]


class Inputs:
    def __init__(self, case, device="cpu"):
        torch.manual_seed(case.seed)
        self.case = case
        slots = 1 if case.pairing == "pairwise" else case.slots
        documents = {"all": slots, "candidates": 5}.get(case.pairing, case.queries * slots)
        d_form = case.d_form
        if case.pairing == "grouped" and d_form != "strided":
            d_form = "padded"
        self.q = Side(case, case.queries, case.q_length, case.q_form, case.dtypes[0], device)
        self.d = Side(case, documents, case.d_length, d_form, case.dtypes[1], device)
        if case.pairing == "candidates":
            ids = torch.randint(-1, documents, (case.queries, slots))
        elif case.pairing == "all":
            ids = torch.arange(slots).expand(case.queries, slots)
        else:
            ids = torch.arange(documents).view(case.queries, slots)
        self.ids = ids.to(device)
        mu, sigma = torch.rand(case.kernels) - 0.5, torch.rand(case.kernels) * 0.3 + 0.1
        if not case.kernels:
            mu, sigma = (
                torch.tensor([1.0, *(0.9 - 0.2 * k for k in range(10))]),
                torch.full((11,), 0.1),
            )
            sigma[0] = 0.001
        self.mu, self.sigma = mu.to(device).requires_grad_(), sigma.to(device).requires_grad_()

    @property
    def leaves(self):
        """What the op should give gradients for."""
        case, leaves = self.case, {"q": self.q.values, "d": self.d.values}
        leaves = {
            name: values for name, values in leaves.items() if getattr(self, name).has_gradient
        }
        if case.is_signed or (case.weighted and case.op in ("maxsim", "kernel_pool")):
            leaves["q_weight"] = self.q.weight
        if case.is_signed:
            leaves["d_weight"] = self.d.weight
        if case.is_kernel_op and case.kernels:
            leaves |= {"mu": self.mu, "sigma": self.sigma}
        return leaves

    def arguments(self, op=None):
        """Keyword arguments for the case's op, or for `matches`."""
        case, q, d, op = self.case, self.q, self.d, op or self.case.op
        groups = self.ids.shape if case.pairing == "grouped" else None
        arguments = {"q": q.present(q.values), "d": d.present(d.values, groups)}
        if q.has_mask:
            arguments |= {"q_mask": q.present(q.mask), "d_mask": d.present(d.mask, groups)}
        if case.pairing == "pairwise":
            arguments["pairwise"] = True
        if case.pairing == "candidates":
            arguments["candidates"] = self.ids
        if not case.is_kernel_op:
            arguments["normalize"] = case.normalize
        if op.endswith("maxsim"):
            arguments["reduce"] = "mean" if case.mean else "sum"
        if case.is_signed and op != "matches":
            arguments |= {"q_sign": q.present(q.weight), "d_sign": d.present(d.weight, groups)}
        elif op != "matches" and "q_weight" in self.leaves:
            arguments["q_weight"] = q.present(q.weight)
        if op == "smooth_maxsim":
            arguments["temperature"] = case.temperature
        if op == "kernel_pool":
            arguments["shift"] = case.shift
        if "mu" in self.leaves:
            arguments |= {"mu": self.mu, "sigma": self.sigma}
        return arguments
