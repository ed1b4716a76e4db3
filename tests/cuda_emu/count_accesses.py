"""Print an op's bank conflicts and uncoalesced accesses, in all and at its worst lines.

python -m tests.cuda_emu.count_accesses OP [--side 32] [--rank 12] ...
"""

import argparse
import functools
from collections.abc import Callable

import torch

from tdmer.ops import _sparse_format as f
from tdmer.ops._backend import Backend
from tdmer.ops._layout import Batch, BatchInputs, Decoder, SparseDecoded, Store
from tests.cuda_emu import accesses, comparisons, sparse_comparisons
from tests.cuda_emu.comparisons import Case
from tests.cuda_emu.emulator import LARGEST_SHARED_BYTES


def _codes(case: Case) -> torch.Tensor:
    return comparisons.twin_encode(case._replace(sweeps=1))[0]


def _quantize(backend: Backend, case: Case) -> None:
    backend.quantize(comparisons.twin_fit(case), case.shape, torch.empty_like(_codes(case)))


def _reconstruct(backend: Backend, case: Case) -> None:
    comparisons.decode(backend, case, _codes(case))


def _draw(backend: Backend, store: Store, resized: bool) -> None:
    """Every image of the store as float32, flipped, from a padded or an enlarged crop."""
    channels, height, width = store.shape
    box = [height // 8, width // 8, height * 3 // 4, width * 3 // 4]
    crop = [*(box if resized else [-2, 3, height, width]), 1]
    positions = torch.arange(store.stored)
    no_images = torch.empty(0, *store.shape, dtype=torch.uint8)
    crops = torch.tensor([crop] * store.stored, dtype=torch.int32)
    scale, bias = [1.0] * channels, [0.0] * channels
    inputs = BatchInputs(store, positions, no_images, positions[:0], crops, None, scale, bias)
    pixels = torch.empty(store.stored, height, width, channels).permute(0, 3, 1, 2)
    backend.batch(inputs, Batch(pixels, positions.clone(), positions.to(torch.int8)))


def _batch(backend: Backend, case: Case, resized: bool = False, raw: bool = False) -> None:
    arena = (comparisons.photos(case) if raw else _codes(case)).flatten()
    classes = torch.tensor([[0, 0, case.count if raw else 0, 0, 0, 0]])
    _draw(backend, Store(arena, classes, case.count, case.shape, Decoder(case.rank)), resized)


def _sparse_encode(backend: Backend, case: Case) -> None:
    sparse = sparse_comparisons.Case(case.shape, case.count)
    lengths = torch.empty(case.count, f.stream_count(case.shape), dtype=torch.int32)
    slots = torch.empty(*lengths.shape, f.stream_capacity(case.shape), dtype=torch.uint8)
    backend.sparse_encode(sparse_comparisons.images_of(sparse), sparse.inverse_step, slots, lengths)


def _sparse_decode(backend: Backend, case: Case) -> None:
    sparse = sparse_comparisons.Case(case.shape, case.count)
    images = torch.empty(case.count, *case.shape, dtype=torch.uint8)
    no_levels = torch.empty(0, dtype=torch.int32)
    out = SparseDecoded(images, torch.zeros(case.count, dtype=torch.bool), no_levels)
    backend.sparse_decode(sparse_comparisons.codes_of(sparse), sparse.inverse_step, out)


def _sparse_batch(backend: Backend, case: Case, resized: bool = False) -> None:
    sparse = sparse_comparisons.Case(case.shape, case.count)
    data, _, stops = sparse_comparisons.codes_of(sparse)
    arena = torch.cat([stops.int().view(torch.uint8), data])
    classes = torch.tensor([[0, 0, 0, 0, 0, 4 * case.count]])
    decoder = Decoder(inverse_step=sparse.inverse_step)
    _draw(backend, Store(arena, classes, case.count, case.shape, decoder), resized)


OPS: dict[str, Callable[[Backend, Case], object]] = {
    "cp_als": comparisons.fit,
    "encode": comparisons.encode,
    "quantize": _quantize,
    "reconstruct": _reconstruct,
    "batch": _batch,
    "batch_resized": functools.partial(_batch, resized=True),
    "batch_raw": functools.partial(_batch, raw=True),
    "sparse_encode": _sparse_encode,
    "sparse_decode": _sparse_decode,
    "sparse_batch": _sparse_batch,
    "sparse_batch_resized": functools.partial(_sparse_batch, resized=True),
}


def count(op: str, case: Case, **settings: int | str) -> list[accesses.Line]:
    """Run one of OPS under the emulator's settings. SparseTucker ignores the rank and sweeps."""
    device = accesses.load()
    device.take_lines()
    with device.configured(**settings):
        OPS[op](accesses.backend(), case)
    return device.take_lines()


def format_report(lines: list[accesses.Line], shown: int) -> str:
    rows = [f"{'':44}{'Accesses':>10}{'Cost':>10}{'Excess':>10}"]
    for space, unit in (("shared", "passes"), ("global", "sectors")):
        named = [(f"{space} memory, in {unit}", accesses.total(lines, space))]
        worst = [line for line in lines if line.space == space][:shown]
        named += [(f"  {x.site} {x.kind}, {x.lane_bytes} B", x) for x in worst]
        rows += [f"{name:44}{x.accesses:10,}{x.cost:10,}{x.excess:10,}" for name, x in named]
    return "\n".join(rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("op", choices=OPS)
    defaults = {"side": 32, "rank": 12, "images": 1, "sweeps": 2, "lines": 8}
    for name, default in {**defaults, "shared-bytes": LARGEST_SHARED_BYTES}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    given = parser.parse_args(arguments)
    case = Case((3, given.side, given.side), given.rank, given.images, given.sweeps)
    print(format_report(count(given.op, case, shared_bytes=given.shared_bytes), given.lines))


if __name__ == "__main__":
    main()
