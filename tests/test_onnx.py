"""A model on the reference reaches ONNX, with any batch size and length."""

import pytest
import torch

import lateops

onnxruntime = pytest.importorskip("onnxruntime")


class Scorer(torch.nn.Module):
    def forward(self, q, d, q_mask, d_mask):
        sides, signs = (q, d, q_mask, d_mask), {"q_sign": q[..., 0], "d_sign": d[..., 0]}
        return (
            lateops.maxsim(*sides, backend="reference"),
            lateops.reference.signed_maxsim(*sides, **signs, normalize=True, reduce="mean"),
            lateops.reference.smooth_maxsim(*sides),
            lateops.reference.kernel_pool(*sides, shift=1.0),
        )


def batch(queries, documents, q_length, d_length):
    q, d = torch.randn(queries, q_length, 16), torch.randn(documents, d_length, 16)
    d_mask = torch.rand(documents, d_length) < 0.7
    d_mask[0] = False
    return q, d, torch.rand(queries, q_length) < 0.8, d_mask


def test_the_reference_runs_on_onnxruntime_at_other_sizes():
    torch.manual_seed(0)
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        Scorer().eval(), batch(3, 4, 5, 9), dynamic_shapes=[axes] * 4, verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for sizes in ((1, 7, 12, 30), (6, 2, 3, 4)):
        inputs = batch(*sizes)
        feed = {slot.name: t.numpy() for slot, t in zip(session.get_inputs(), inputs, strict=True)}
        found = tuple(map(torch.from_numpy, session.run(None, feed)))
        torch.testing.assert_close(found, Scorer()(*inputs), rtol=1e-5, atol=1e-4)
