"""Holds an adapter to its host over some training steps."""

import torch


def assert_trains_alike(make_model, host_loss, our_loss):
    """Three steps of each loss, a function of the model, give the same losses and gradients."""
    histories = []
    for loss_of in (host_loss, our_loss):
        torch.manual_seed(0)
        model, history = make_model().eval(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            gradient = torch.cat(
                [p.grad.flatten() for p in model.parameters() if p.grad is not None]
            )
            assert gradient.any()
            history.append((loss.detach(), gradient))
            optimizer.step()
        histories.append(history)
    for (loss, gradient), (our_value, our_gradient) in zip(*histories, strict=True):
        torch.testing.assert_close(our_value, loss, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(our_gradient, gradient, rtol=0, atol=1e-3 * gradient.abs().max())
