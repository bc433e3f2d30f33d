"""Products with a fixed matrix, which is stored sparsely if it comes from a convolution."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

_DENSE_FROM = 0.4
"""From this share of nonzero entries on, we measured dense products to be faster on a CPU."""


class _SparseRows(NamedTuple):
    starts: Tensor
    columns: Tensor
    values: Tensor

    def __matmul__(self, other: Tensor) -> Tensor:
        # This is several times faster than the product of a sparse tensor.
        return nn.functional.embedding_bag(
            self.columns, other, self.starts, mode="sum", per_sample_weights=self.values
        )


class Matrix:
    """A float64 matrix, whose products have the precision of the other factor."""

    def __init__(self, entries: Tensor) -> None:
        """Take a sparse tensor in the COO layout."""
        self._entries = entries.coalesce()
        self._forms: dict[tuple[torch.dtype, bool], Tensor | _SparseRows] = {}

    def times(self, other: Tensor) -> Tensor:
        return self._form(other.dtype, is_transposed=False) @ other

    def transposed_times(self, other: Tensor) -> Tensor:
        return self._form(other.dtype, is_transposed=True) @ other

    def _form(self, dtype: torch.dtype, *, is_transposed: bool) -> Tensor | _SparseRows:
        if (dtype, is_transposed) not in self._forms:
            self._forms[dtype, is_transposed] = self._convert(dtype, is_transposed=is_transposed)
        return self._forms[dtype, is_transposed]

    def _convert(self, dtype: torch.dtype, *, is_transposed: bool) -> Tensor | _SparseRows:
        entries = self._entries
        (rows, columns), values = entries.indices(), entries.values().to(dtype)
        if len(values) >= _DENSE_FROM * entries.shape.numel():
            if is_transposed:
                return torch.as_tensor(self._form(dtype, is_transposed=False)).T
            return entries.to_dense().to(dtype)
        if is_transposed:
            order = columns.argsort(stable=True)
            rows, columns, values = columns[order], rows[order], values[order]
        row_numbers = torch.arange(entries.shape[is_transposed], device=rows.device)
        return _SparseRows(torch.searchsorted(rows, row_numbers).int(), columns.int(), values)
