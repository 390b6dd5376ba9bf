"""Finds the Arrow chunks behind a column of pyarrow, pandas, Polars or `datasets`.

None of those libraries is imported: a column is known by its methods.
"""

from typing import Any, NamedTuple

import numpy as np


class Column(NamedTuple):
    chunks: list[Any]  # Arrow arrays
    order: np.ndarray | None = None  # the rows that a shuffled or filtered data set keeps


def is_column(value: Any) -> bool:
    library = type(value).__module__.partition(".")[0]
    kind = type(value).__name__
    is_one_column = kind in ("Series", "Column") or kind.endswith("Array")
    return is_one_column and library in ("pyarrow", "pandas", "polars", "datasets")


def arrow_column(value: Any) -> Column | None:
    """None for a column that holds Python objects, or computes its rows."""
    if hasattr(value, "column_name"):
        return _of_dataset(value.source, value.column_name)
    if hasattr(value, "get_chunks"):  # Polars, whose to_arrow would first join the chunks
        is_arrow = not value.dtype.is_object()
        return Column([chunk.to_arrow() for chunk in value.get_chunks()]) if is_arrow else None
    if hasattr(getattr(value, "dtype", None), "pyarrow_dtype"):  # pandas
        value = getattr(value, "array", value).__arrow_array__()
    if hasattr(value, "chunks"):
        return Column(value.chunks or [value.combine_chunks()])
    return Column([value]) if hasattr(value, "buffers") else None


def _of_dataset(dataset: Any, name: str) -> Column | None:
    if not hasattr(dataset, "data") or dataset.format["type"] == "custom":
        return None
    # Its public ways to a shuffled column copy every row.
    order = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
    column = dataset.data.column(name)
    return Column(column.chunks or [column.combine_chunks()], order)


def as_array(value: Any) -> Any:
    """The column as a NumPy array or a list, with an object for each item that is itself a list."""
    column = arrow_column(value)
    if column is None:
        return value.to_numpy() if hasattr(value, "to_numpy") else list(value)
    chunks = [getattr(chunk, "storage", chunk) for chunk in column.chunks]
    array = np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])
    return array if column.order is None else array[column.order]
