"""Holds each element of a result and its gradients to a bound, against float64.

It shares no code with lateops. Every bound follows from the one promise, that a similarity is
within SIMILARITY_ERROR |q_i| |d_j|, and from float32 rounding of what is computed after it.
"""

import torch

from support.cases import Inputs

SIMILARITY_ERROR = 2e-5
ROUNDING = 2e-5  # relative, of sums, exponentials and logarithms
FLOOR = 1e-10
UNDERFLOW = 1e-30


def assert_within(name, actual, expected, bound):
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    error, bound = (actual.detach().cpu().double() - expected).abs(), bound.expand_as(expected)
    outside = ~(error <= bound)
    if outside.any():
        at = tuple(outside.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}{list(at)} is {actual[at].item()}, not {expected[at].item()} within "
            f"{bound[at].item():.3g} ({int(outside.sum())} of {outside.numel()} are outside)"
        )


class Exact:
    """The case in float64. Pair tensors are [Nq, C, Lq, Ld]."""

    def __init__(self, inputs):
        self.case, self.ids = inputs.case, inputs.ids.cpu()
        self.leaves = {
            n: t.detach().cpu().double().requires_grad_() for n, t in inputs.leaves.items()
        }
        self.mu = self.leaves.get("mu", inputs.mu.detach().cpu().double())
        self.sigma = self.leaves.get("sigma", inputs.sigma.detach().cpu().double())
        self.q_mask, self.d_mask = inputs.q.mask.cpu(), inputs.d.mask.cpu()
        self.cosine = self.case.normalize or self.case.is_kernel_op
        q = self.leaves.get("q", inputs.q.values.detach().cpu().double())
        d = self.leaves.get("d", inputs.d.values.detach().cpu().double())
        self.q, self.q_scale = self._rows(q, self.q_mask)
        self.d, self.d_scale = self._rows(d, self.d_mask)
        d_real = self.d_mask[self.ids] & (self.ids >= 0)[..., None]
        self.real = self.q_mask[:, None, :, None] & d_real[:, :, None, :]
        self.empty = ~d_real.any(-1)
        self.s = torch.einsum("nid,ncjd->ncij", self.q, self.d[self.ids])
        self.sizes = (
            self.q.norm(dim=-1)[:, None, :, None] * self.d.norm(dim=-1)[self.ids][:, :, None]
        )
        self.sizes = self.sizes.detach() * self.real
        self.error = SIMILARITY_ERROR * self.sizes
        self.share = self.q_mask.double()
        if self.case.mean and self.case.op.endswith("maxsim"):
            self.share = self.share / self.share.sum(1, keepdim=True).clamp(min=1)
        weight = self.leaves.get("q_weight", self.share.new_ones(())).where(self.q_mask, 0)
        self.weight = (weight * self.share)[:, None, :]

    def _rows(self, values, mask):
        rows = values.where(mask[..., None], 0)
        scale = 1 / rows.norm(dim=-1, keepdim=True).clamp(min=1e-12) if self.cosine else 1.0
        return rows * scale, torch.as_tensor(scale).detach()


class MaxFold:
    def __init__(self, x, similarity, index):
        """Any winner within twice the error of the best is accepted, and then used."""
        self.x, index, matched = x, index.cpu(), x.real.any(-1)
        assert torch.equal(index >= 0, matched) and (index >= -1).all()
        self.won = torch.arange(x.s.shape[-1]) == index[..., None]
        assert torch.equal((self.won & x.real).any(-1), matched), "a masked token won"
        self.best, self.error = (x.s * self.won).sum(-1), x.error.amax(-1)
        lead = (x.s.detach() - self.best.detach()[..., None]).where(x.real, 0)
        assert (lead <= 2 * self.error[..., None]).all(), "the winner is not the best token"
        assert_within("similarity", similarity, self.best.detach(), self.error)
        self.sign = 1.0
        if "d_weight" in x.leaves:
            signs = x.leaves["d_weight"].where(x.d_mask, 0)[x.ids]
            self.sign = (signs[:, :, None, :] * self.won).sum(-1)
        self.terms = self.best * self.sign
        self.term_error = self.error * abs(self.sign)

    def slope_bounds(self, upstream):
        """Bounds on the error of the similarities' gradient, and on any further gradients'."""
        x, bounds = self.x, {}
        per_token = upstream if x.case.op == "token_scores" else upstream[..., None]
        through = (per_token * x.weight).abs() * ~x.empty[..., None]
        if "d_weight" in x.leaves:
            per_pair = (self.won * (2 * through * self.error)[..., None]).sum(2)
            bounds["d_weight"] = _per_document(x, per_pair)
        return self.won * (ROUNDING * through * abs(self.sign))[..., None], bounds


class SmoothFold:
    def __init__(self, x):
        self.x, t, matched = x, x.case.temperature, x.real.any(-1)
        scaled = (x.s / t).where(x.real | ~matched[..., None], -torch.inf)
        self.softmax = scaled.softmax(-1) * x.real
        self.terms = t * scaled.logsumexp(-1) * matched
        self.term_error = (x.error.amax(-1) + ROUNDING * (t + self.terms.abs())) * matched

    def slope_bounds(self, upstream):
        x = self.x
        relative = torch.expm1(2 * self.term_error / x.case.temperature) + ROUNDING
        through = (upstream[..., None] * x.weight).abs()
        return (self.softmax + UNDERFLOW * x.real) * (through * relative)[..., None], {}


class CountsFold:
    """Tensors have a last axis K."""

    def __init__(self, x):
        self.x, self.real = x, x.real[..., None]
        self.z = (x.s[..., None] - x.mu) / x.sigma
        self.counts = (torch.exp(-0.5 * self.z**2) * self.real).sum(-2)
        # Within the error, |z| is at most `far` and the height at most `tallest`.
        self.dz = (x.error[..., None] + 1e-7) / x.sigma
        self.far, near = self.z.abs() + self.dz, (self.z.abs() - self.dz).clamp(min=0)
        self.tallest = (torch.exp(-0.5 * near**2) + UNDERFLOW) * self.real
        self.count_error = (self.tallest * (self.far * self.dz + ROUNDING)).sum(-2)
        self.shifted = self.counts + x.case.shift
        self.terms = self.shifted.clamp(min=FLOOR).log()
        self.lowest = (self.shifted - self.count_error).clamp(min=FLOOR)
        self.term_error = self.count_error / self.lowest + ROUNDING * (1 + self.terms.abs())

    def slope_bounds(self, upstream):
        x = self.x
        if x.case.op == "kernel_counts":
            size, error = upstream.abs(), ROUNDING * upstream.abs()
        else:
            size = (upstream[:, :, None] * x.weight[..., None]).abs() / self.lowest
            at_floor = (self.shifted - FLOOR).abs() <= self.count_error
            size = size * ((self.shifted > FLOOR) | at_floor)
            error = size * (at_floor + self.count_error / self.lowest + ROUNDING)
        size, error = size[..., None, :], error[..., None, :]
        # With h = exp(-z^2 / 2): |(z h)'| <= (1 + z^2) h, and |(z^2 h)'| <= (2 + z^2) |z| h.
        by_mu = self.tallest * (error * self.far + size * (1 + self.far**2) * self.dz) / x.sigma
        by_sigma = by_mu * self.far + self.tallest * size * self.far * self.dz / x.sigma
        return by_mu.sum(-1), {"mu": by_mu.sum((0, 1, 2, 3)), "sigma": by_sigma.sum((0, 1, 2, 3))}


def _per_document(x, per_pair):
    total = per_pair.new_zeros(len(x.d), *per_pair.shape[2:])
    return total.index_add(0, x.ids.flatten().clamp(min=0), per_pair.flatten(0, 1))


def _expected(x, fold):
    if x.case.op == "kernel_counts":
        return fold.counts, fold.count_error
    if x.case.op == "token_scores":
        return x.weight * fold.terms, x.weight.abs() * fold.term_error
    weight = x.weight[..., None] if x.case.is_kernel_op else x.weight
    scores, bound = (weight * fold.terms).sum(2), (weight.abs() * fold.term_error).sum(2)
    return (scores, bound) if x.case.is_kernel_op else (scores.masked_fill(x.empty, -1e9), bound)


def _gradient_bounds(x, fold, upstream):
    slope_error, bounds = fold.slope_bounds(upstream)
    q, d = x.q.abs(), x.d.abs()
    bounds["q"] = torch.einsum("ncij,ncjd->nid", slope_error, d[x.ids])
    bounds["d"] = _per_document(x, torch.einsum("ncij,nid->ncjd", slope_error, q))
    if x.cosine:  # a gradient g becomes (g - unit (unit . g)) / norm
        for name, unit, scale in (("q", q, x.q_scale), ("d", d, x.d_scale)):
            bounds[name] = (bounds[name] + unit * (unit * bounds[name]).sum(-1, True)) * scale
    if "q_weight" in x.leaves:
        spread = upstream if x.case.op == "token_scores" else upstream.unsqueeze(2)
        per_token = spread.abs() * 2 * fold.term_error
        bounds["q_weight"] = per_token.sum((1, 3) if x.case.is_kernel_op else 1) * x.share
    return bounds


def check(backend, case):
    """Runs the case on the backend, forward and backward."""
    inputs = Inputs(case, backend.device)
    x = Exact(inputs)

    def with_slots(result):
        return result.unsqueeze(1) if case.pairing == "pairwise" else result

    if case.is_kernel_op:
        fold = CountsFold(x)
    elif case.op == "smooth_maxsim":
        fold = SmoothFold(x)
    else:
        fold = MaxFold(x, *map(with_slots, backend.matches(**inputs.arguments("matches"))))
    expected, bound = _expected(x, fold)

    op = getattr(backend, case.op)
    with torch.no_grad():
        result = with_slots(op(**inputs.arguments()))
    assert result.dtype == (torch.float64 if set(case.dtypes) == {torch.float64} else torch.float32)
    assert_within("result", result, expected.detach(), bound.detach())

    trained = with_slots(op(**inputs.arguments()))
    assert torch.equal(trained, result), "the result changes when gradients are wanted"
    if not inputs.leaves:
        return
    upstream = torch.randn(result.shape)
    found = torch.autograd.grad(trained, list(inputs.leaves.values()), upstream.to(trained))
    wanted = torch.autograd.grad(expected, list(x.leaves.values()), upstream.double())
    with torch.no_grad():
        bounds = _gradient_bounds(x, fold, upstream.double())
    for (name, leaf), actual, exact in zip(inputs.leaves.items(), found, wanted, strict=True):
        assert actual.dtype == leaf.dtype
        limits = torch.finfo(leaf.dtype)
        stored = limits.eps * (exact.abs() + bounds[name] + limits.smallest_normal)
        # Where nothing contributes, a masked token above all, the gradient is exactly zero.
        assert_within(
            f"gradient of {name}", actual, exact, bounds[name] + stored * (bounds[name] > 0)
        )
