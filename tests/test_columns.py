"""Arrow, data frame and `datasets` columns, from the real libraries."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import lateops
from lateops._input.sides import read_side

pa, pq, pd, pl, datasets = map(
    pytest.importorskip, ("pyarrow", "pyarrow.parquet", "pandas", "polars", "datasets")
)

RANDOM = np.random.default_rng(0)
Q = RANDOM.standard_normal((2, 5, 8), np.float32)
ITEMS = [RANDOM.standard_normal((n, 8), np.float32) for n in (3, 0, 7, 1, 0, 4, 2)]
ROWS = [None if n == 4 else item.tolist() for n, item in enumerate(ITEMS)]
FIXED, FREE = pa.list_(pa.list_(pa.float32(), 8)), pa.list_(pa.list_(pa.float32()))
LARGE = pa.large_list(pa.large_list(pa.float64()))


def table(kind=FREE):
    return pa.table({"tokens": pa.chunked_array([ROWS[:2], [], ROWS[2:]], kind)})


def parquet(folder):
    pq.write_table(table(), folder / "d.parquet", row_group_size=3)
    return folder / "d.parquet"


def null_with_rows():
    """A null item may still span rows."""
    whole = pa.array([[[9.0] * 8] if rows is None else rows for rows in ROWS], FIXED)
    nulls = pa.array([rows is None for rows in ROWS])
    return pa.ListArray.from_arrays(whole.offsets, whole.values, mask=nulls)


def shuffled():
    data = datasets.Dataset(pa.table({"tokens": pa.array(ROWS[::-1], FREE)}))
    return data.select(range(6, -1, -1))["tokens"]


def array_2d():
    features = datasets.Features({"tokens": datasets.Array2D((None, 8), "float32")})
    return datasets.Dataset.from_dict({"tokens": ITEMS}, features)["tokens"]


IN_PLACE = {
    "fixed": lambda _: pa.array(ROWS, FIXED),
    "free": lambda _: pa.array(ROWS, FREE),
    "large": lambda _: pa.array(ROWS, LARGE),
    "sliced": lambda _: pa.array(ROWS[:3] + ROWS + ROWS, FIXED)[3:10],
    "sliced chunks": lambda _: pa.chunked_array([ROWS[:3] + ROWS[:3], ROWS[3:] * 2], FREE)[3:10],
    "null with rows": lambda _: null_with_rows(),
    "parquet": lambda folder: pq.read_table(parquet(folder))["tokens"],
    "pandas on Arrow": lambda _: table(FIXED).to_pandas(types_mapper=pd.ArrowDtype)["tokens"],
    "polars": lambda folder: pl.read_parquet(parquet(folder))["tokens"],
    "polars arrays": lambda _: pl.from_arrow(table(FIXED), rechunk=False)["tokens"],
    "datasets": lambda _: datasets.Dataset(table())["tokens"],
    "datasets, shuffled": lambda _: shuffled(),
    "datasets, Array2D": lambda _: array_2d(),
}
OF_OBJECTS = {
    "pandas": lambda _: pd.Series(ITEMS, index=range(70, 0, -10)),
    "pandas from parquet": lambda folder: pd.read_parquet(parquet(folder))["tokens"],
}


@pytest.mark.parametrize("form", [*IN_PLACE, *OF_OBJECTS])
def test_every_function_takes_a_column(form, tmp_path):
    column = (IN_PLACE | OF_OBJECTS)[form](tmp_path)
    expected = lateops.maxsim(Q, ITEMS)
    assert torch.equal(lateops.maxsim(Q, column), expected)
    torch.testing.assert_close(lateops.reference.maxsim(Q, column), expected)
    torch.testing.assert_close(lateops.maxsim(column, Q), lateops.maxsim(ITEMS, Q))
    ids = [[6, -1, 4], [2, 2, 0]]
    picked = lateops.maxsim(Q, column, candidates=ids)
    assert torch.equal(picked, lateops.maxsim(Q, lateops.pack(ITEMS), candidates=ids))
    assert torch.equal(lateops.pack(column).values.float(), lateops.pack(ITEMS).values)
    best = lateops.topk(Q, ITEMS, 3).ids
    assert torch.equal(lateops.topk(Q, column, 3).ids, best)
    assert torch.equal(lateops.Corpus(column).topk(Q, 3).ids, best)
    q = torch.tensor(Q, requires_grad=True)
    gradients = [torch.autograd.grad(lateops.maxsim(q, d).sum(), q)[0] for d in (column, ITEMS)]
    assert torch.equal(*gradients)


def test_it_is_read_on_its_own_buffer():
    column = pa.array(ROWS, FIXED)[2:]
    first = column.values.values.buffers()[1].address
    assert read_side("d", column)[0].rows.addresses[0] == first + 3 * 8 * 4


def test_masks_signs_and_candidates_as_columns():
    signs = [RANDOM.standard_normal(len(item), np.float32) for item in ITEMS]
    masks, ids = [each > -0.5 for each in signs], [5, 0, 2]
    options = {"q_sign": np.ones(5), "d_sign": signs, "d_mask": masks, "candidates": ids}
    expected = lateops.signed_maxsim(Q[0], ITEMS, **options)
    columns = {name: pa.array(list(value)) for name, value in options.items()}
    assert torch.equal(lateops.signed_maxsim(Q[0], table()["tokens"], **columns), expected)


def test_other_codecs_and_equal_lengths():
    codes = RANDOM.integers(0, 128, (3, 4, 8))
    for dtype, kind in (("float16", pa.float16()), ("int8", pa.int8()), ("uint8", pa.uint8())):
        wrap = lateops.Bits if dtype == "uint8" else lambda tokens: tokens
        array = codes.astype(dtype)
        tokens = pa.FixedSizeListArray.from_arrays(pa.array(array.ravel(), kind), 8)
        column = pa.FixedSizeListArray.from_arrays(tokens, 4)[1:]
        scores = [lateops.maxsim(wrap(array), wrap(d)) for d in (column, array[1:])]
        assert torch.equal(*scores)


def test_columns_without_tokens():
    assert lateops.maxsim(Q, pa.chunked_array([], FREE)).shape == (2, 0)
    assert lateops.maxsim(Q, pa.array([None, []], FREE)).tolist() == [[-1e9] * 2] * 2


@pytest.mark.parametrize(
    "message, rows",
    [
        ("one D, got \\[1, 8\\]", [[[0.0] * 8, [0.0]]]),
        ("null token or number", [[[0.0] * 8, None]]),
        ("null token or number", [[[0.0] * 7 + [None]]]),
        ("lists of token rows", [[0.0] * 8]),
        ("lists of token rows", ["text"]),
    ],
)
def test_bad_columns(message, rows):
    with pytest.raises((ValueError, TypeError), match=message):
        lateops.maxsim(Q, pa.array(rows))


def test_lateops_imports_none_of_them():
    libraries = "{'pyarrow', 'pandas', 'polars', 'datasets'}"
    code = f"import sys, lateops; sys.exit(bool({libraries} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
