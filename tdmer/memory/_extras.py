"""Named tensors that go with each exemplar, packed into one row of bytes."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.codecs import RESTORE, UPGRADE, check_names
from tdmer.ops import check_integer

_MAX_DESCRIPTION = 2048  # characters of JSON, so that a file's header stays under 4 KiB


class Extra(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # for one exemplar

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype}, shape {self.shape} per image)"


@dataclass(frozen=True)
class Schema:
    """The extras that each row holds, sorted by name."""

    extras: tuple[Extra, ...] = ()

    @cached_property
    def nbytes(self) -> int:
        return sum(extra.nbytes for extra in self.extras)

    def __str__(self) -> str:
        return "the extras " + " and ".join(map(str, self.extras)) if self.extras else "no extras"

    def columns(self, part: "Schema") -> Tensor:
        """The byte positions that the extras of `part` occupy in a row."""
        if not set(part.extras) <= set(self.extras):
            raise ValueError(
                f"The memory holds {self}, but was given {part}. Keep the names, dtypes and shapes "
                "that the first add had."
            )
        spans = (range(*span) for extra, *span in self._spans() if extra in part.extras)
        return torch.tensor([place for span in spans for place in span], dtype=torch.int64)

    def unpack(self, rows: Tensor) -> dict[str, Tensor]:
        tensors = {}
        for (name, dtype, shape), start, stop in self._spans():
            tensors[name] = rows.new_empty((len(rows), *shape), dtype=dtype)
            _bytes_of(tensors[name], stop - start).copy_(rows[:, start:stop])
        return tensors

    def describe(self) -> dict[str, Any]:
        return {
            name: {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}
            for name, dtype, shape in self.extras
        }

    def _spans(self) -> Iterator[tuple[Extra, int, int]]:
        start = 0
        for extra in self.extras:
            yield extra, start, start + extra.nbytes
            start += extra.nbytes


NO_EXTRAS = Schema()


def pack_extras(extras: Any, count: int, device: torch.device) -> tuple[Schema, Tensor | None]:
    """The schema of a user's tensors for `count` images, and their uint8 rows if there are any."""
    if not isinstance(extras, Mapping | None) or not all(isinstance(k, str) for k in extras or ()):
        raise TypeError('extras must be a dict of tensors by name, such as {"logits": logits}.')
    if not extras:
        return NO_EXTRAS, None
    tensors = {name: _as_tensor(name, extras[name], count) for name in sorted(extras)}
    schema = Schema(tuple(Extra(name, x.dtype, tuple(x.shape[1:])) for name, x in tensors.items()))
    if len(json.dumps(schema.describe())) > _MAX_DESCRIPTION:
        raise ValueError(
            f"The names and shapes of the extras are past the limit of {_MAX_DESCRIPTION:,} "
            "characters. Shorten the names, or stack several tensors into one."
        )
    parts = [
        _bytes_of(x.new_empty(x.shape).copy_(x), extra.nbytes).to(device)
        for extra, x in zip(schema.extras, tensors.values(), strict=True)
    ]
    return schema, torch.cat(parts, dim=1)


def parse_schema(description: Any) -> Schema:
    """The inverse of `Schema.describe`."""
    if not isinstance(description, dict) or not description:
        raise ValueError(f"its extras are not described. {RESTORE}")
    extras = []
    for name, fields in sorted(description.items()):
        check_names(fields, ("dtype", "shape"), "fields of an extra")
        dtype = vars(torch).get(fields["dtype"])
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"its extra {name!r} has the dtype {fields['dtype']!r}. {UPGRADE}")
        shape = tuple(check_integer(size, "an extra's size", 1) for size in fields["shape"])
        extras.append(Extra(name, dtype, shape))
    return Schema(tuple(extras))


def _as_tensor(name: str, value: Any, count: int) -> Tensor:
    if not isinstance(value, Tensor):
        array = np.array(value)  # a copy, as torch takes no read-only or reversed array
        if array.dtype.kind not in "biufc":
            raise TypeError(f"The extra {name!r} must hold numbers, not {array.dtype} values.")
        value = torch.from_numpy(array)
    if value.layout != torch.strided or value.is_quantized:
        raise TypeError(f"The extra {name!r} is sparse or quantised. Pass a plain tensor.")
    if value.ndim == 0 or len(value) != count or 0 in value.shape[1:]:
        raise ValueError(
            f"The extra {name!r} must have the shape ({count}, ...), not {tuple(value.shape)}. "
            "Give at least one value for each image."
        )
    return value.detach()


def _bytes_of(contiguous: Tensor, row_bytes: int) -> Tensor:
    return contiguous.view(-1).view(torch.uint8).view(len(contiguous), row_bytes)
