"""ColBERT's embeddings of real texts through the kernels as compiled for sm_90, against the oracle.

make test-compiled COMPILED_TESTS="tests/test_real_input.py -rP --collection=FOLDER"
"""

from unittest import mock

import pytest
import torch
from support import oracle
from support.cases import Case, Inputs
from torch.nn.utils.rnn import pad_sequence

BACKENDS = ("compiled",)


@pytest.fixture(scope="module")
def embeddings(request):
    folder = request.config.getoption("--collection")
    if folder is None:
        pytest.skip("it needs --collection=FOLDER")
    from beir_folder import read_collection
    from colbert_embeddings import embed

    texts = read_collection(folder)
    return embed(list(texts.queries.values()), list(texts.documents.values()))


def spread(items, count):
    return items[:: max(len(items) // count, 1)][:count]


def inputs_of(op, queries, documents):
    """The items in bfloat16, packed."""
    case = Case(
        op,
        queries=len(queries),
        slots=len(documents),
        q_length=max(map(len, queries)),
        d_length=max(map(len, documents)),
        dim=queries[0].shape[1],
        dtype=torch.bfloat16,
        masks="none",
        q_form="packed",
        d_form="packed",
        weighted=False,
        kernels=0,
        temperature=0.05,
    )
    inputs = Inputs(case)
    for side, items in ((inputs.q, queries), (inputs.d, documents)):
        side.lengths = torch.tensor(list(map(len, items)))
        side.values = pad_sequence(items, batch_first=True).to(case.dtype).requires_grad_()
        side.mask = torch.arange(side.values.shape[1]) < side.lengths[:, None]
    return inputs


@pytest.mark.parametrize(
    "op, queries, documents",
    [("maxsim", 5, 300), ("smooth_maxsim", 2, 100), ("kernel_pool", 2, 100)],
)
def test_real_embeddings_stay_within_the_bound(backend, embeddings, op, queries, documents):
    from support import compiled

    inputs = inputs_of(op, *map(spread, embeddings, (queries, documents)))
    with (
        compiled.executed(races="off") as session,  # that check takes only small launches
        mock.patch.object(oracle, "Inputs", return_value=inputs),
        mock.patch.object(oracle, "assert_within", wraps=oracle.assert_within) as checks,
    ):
        oracle.check(backend, inputs.case)
    shares = {}
    for (name, actual, expected, bound), _ in checks.call_args_list:
        errors = (actual.detach().double() - expected).abs()
        shares[name] = float((errors / bound).nan_to_num().max())
        print(f"{op}, {name}: the largest error is {shares[name]:.3f} of its bound")
    assert session.launches >= 4 and {"result", "gradient of q", "gradient of d"} <= shares.keys()
