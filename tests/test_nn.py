"""The layers."""

import pytest
import torch
from torch.testing import assert_close

import lateops
from lateops import nn

LAYERS = {
    "MaxSim": lambda: nn.MaxSim(normalize=True, reduce="mean"),
    "KernelPooling": lambda: nn.KernelPooling(torch.rand(3), torch.rand(3) + 0.1),
    "learned": lambda: nn.KernelPooling(torch.rand(3), torch.rand(3) + 0.1, learnable=True),
    "KNRM": nn.KNRM,
    "ConvKNRM": lambda: nn.ConvKNRM(8, 16),
    "Projection": lambda: nn.Projection(8, 3, shared=False),
}


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(2, 4, 8), torch.randn(3, 6, 8)


@pytest.mark.parametrize("name", LAYERS)
def test_state_dicts_round_trip(name, batch):
    first, second = LAYERS[name](), LAYERS[name]()
    second.load_state_dict(first.state_dict())
    assert_close(second(*batch), first(*batch), rtol=0, atol=0)


def test_layers_pass_on_their_options(batch):
    assert_close(LAYERS["MaxSim"]()(*batch), lateops.maxsim(*batch, normalize=True, reduce="mean"))
    head = nn.SignHead(8)
    signs = {"q_sign": head(batch[0]), "d_sign": head(batch[1])}
    assert_close(nn.SignedMaxSim()(*batch, **signs), lateops.signed_maxsim(*batch, **signs))
    assert_close(signs["q_sign"], torch.ones(2, 4), rtol=0, atol=0.02)


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("cast", ["half", "bfloat16"])
def test_sixteen_bit_models_keep_their_kernels(batch, cast, learnable):
    model = nn.KNRM(nn.KernelPooling(learnable=learnable))
    before = {name: t.clone() for name, t in model.pooling.state_dict().items()}
    assert getattr(model, cast)().linear.weight.itemsize == 2
    assert_close(dict(model.pooling.state_dict()), before, rtol=0, atol=0)
    assert model(*(getattr(t, cast)() for t in batch)).dtype == torch.float32
    assert model.to("meta", torch.float16).pooling.mu.is_meta


def test_a_learned_width_may_pass_through_zero(batch):
    pooling = nn.KernelPooling([0.0, 0.5], [0.1, 0.2], learnable=True)
    pooling.sigma.data = torch.tensor([-0.1, 0.0])
    assert_close(
        pooling(*batch)[..., 0], lateops.kernel_pool(*batch, mu=[0.0], sigma=[0.1])[..., 0]
    )


def test_knrm_is_its_formula(batch):
    model = nn.KNRM()
    assert_close(
        model(*batch), torch.tanh(model.linear(0.01 * lateops.kernel_pool(*batch)))[..., 0]
    )


@pytest.mark.parametrize("left", [0, 3])
def test_conv_knrm_does_not_see_padding(batch, left):
    model, pad = nn.ConvKNRM(8, 16), torch.nn.functional.pad
    padded = [pad(t, (0, 0, left, 2), value=torch.nan).requires_grad_() for t in batch]
    scores = model(*padded, *(~t[..., 0].isnan() for t in padded))
    assert_close(scores, model(*batch), rtol=1e-4, atol=1e-4)
    scores.sum().backward()
    assert all(p.grad.isfinite().all() for p in [*model.parameters(), *padded])
    assert model(batch[0], batch[1].expand(2, -1, -1, -1)).shape == (2, 3)


def test_projections_feed_the_ops(batch):
    shared, (q, d) = nn.Projection(8, 3), batch
    assert len(shared.weight) == 1
    assert_close(
        lateops.maxsim(*shared(q, lateops.pack(d))),
        lateops.maxsim(q @ shared.weight[0].T, d @ shared.weight[0].T),
    )
