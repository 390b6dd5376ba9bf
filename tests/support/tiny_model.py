"""A BERT small enough to train in a test, and a few texts for it."""

import torch
import transformers

TOPICS = [
    "radio waves",
    "magnetic cores",
    "transistor circuits",
    "the upper atmosphere",
    "solar noise",
    "filters",
]
QUERIES = [f"what about {topic}" for topic in TOPICS]
DOCUMENTS = [f"a study of {topic}, " + "with results " * n + "." for n, topic in enumerate(TOPICS)]


def save_tiny_bert(folder):
    words = sorted({word.strip(",") for text in QUERIES + DOCUMENTS for word in text.split()})
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "[unused0]",
        "[unused1]",
        ",",
        *words,
    ]
    transformers.BertTokenizer(
        vocab={word: n for n, word in enumerate(vocabulary)}
    ).save_pretrained(folder)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    torch.manual_seed(0)
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(vocabulary), **sizes)
    ).save_pretrained(folder)
    return str(folder)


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
