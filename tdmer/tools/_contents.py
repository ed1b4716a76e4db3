"""What a saved file holds, in one form for codes, memories and checkpoints, and a sheet of it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
from PIL import Image, ImageOps
from torch import Tensor

from tdmer.codecs import METADATA_KEY, Codes, Record, open_record, wrong_kind
from tdmer.memory import ReplayMemory, class_bytes
from tdmer.tools._compress import describe_codec
from tdmer.tools._output import ToolError, printable, save_figure

_CPU = torch.device("cpu")


class ClassRow(NamedTuple):
    label: int | None  # None for all the images of codes without labels
    raw: Tensor  # the positions of a memory's raw exemplars
    coded: Tensor  # those of the other images
    nbytes: int


@dataclass(frozen=True)
class Contents:
    path: Path
    kind: str
    format: int
    store: Codes | ReplayMemory | None  # None for the checkpoint of a run without a memory
    classes: list[ClassRow]
    class_names: Sequence[str] | None  # by label
    run: dict[str, Any] | None  # a checkpoint's fields

    def decode(self, position: int) -> Tensor:
        """One uint8 (C, H, W) image."""
        assert self.store is not None
        try:
            if isinstance(self.store, Codes):
                return self.store.decode([position])[0]
            return self.store.batch([position])[0][0]
        except (ValueError, ImportError) as error:
            raise ToolError(f"cannot decode image {position} of {self.path}: {error}") from error


def read_contents(
    path: Path, name_labels: Callable[[dict[str, Any]], Sequence[str]] | None = None
) -> Contents:
    """`name_labels` finds the class names in a checkpoint's fields."""
    try:
        with open_record(path) as record:
            kind = record.fields.get("kind", "")
            store = _open_store(record)
        with safetensors.safe_open(path, framework="pt") as file:
            number = json.loads(file.metadata()[METADATA_KEY])["format"]
    except OSError as error:
        raise ToolError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, ImportError) as error:
        raise ToolError(str(error)) from error
    if isinstance(store, Codes):
        return Contents(path, kind, number, store, _code_classes(store), store.class_names, None)
    run = record.fields if kind == "checkpoint" else None
    names = name_labels(run) if run and name_labels else None
    return Contents(
        path, kind, number, store, _memory_classes(store) if store is not None else [], names, run
    )


def _open_store(record: Record) -> Codes | ReplayMemory | None:
    fields, tensors = record
    kind = fields.get("kind")
    if kind == Codes.record_kind:
        return Codes.from_record(record, _CPU)
    if kind == ReplayMemory.record_kind:
        return ReplayMemory.from_record(record, _CPU)
    if kind != "checkpoint":
        raise wrong_kind(kind, "codes, a memory or a checkpoint")
    if fields.get("memory") is None:
        return None
    own = {
        name.removeprefix("memory."): x for name, x in tensors.items() if name.startswith("memory.")
    }
    return ReplayMemory.from_record(Record(fields["memory"], own), _CPU)


def _code_classes(codes: Codes) -> list[ClassRow]:
    positions, packed = torch.arange(len(codes)), codes.packed
    if codes.labels is None:
        return [ClassRow(None, positions[:0], positions, codes.nbytes)]
    sizes = packed.sizes() + (0 if packed.ends is None else packed.ends.element_size())
    labels, counts = codes.labels.unique(return_counts=True)
    members = codes.labels.argsort(stable=True).split(counts.tolist())
    return [
        ClassRow(label, positions[:0], own, int(sizes[own].sum()))
        for label, own in zip(labels.tolist(), members, strict=True)
    ]


def _memory_classes(memory: ReplayMemory) -> list[ClassRow]:
    rows, start = [], 0
    for (label, (raw, coded)), nbytes in zip(
        memory.counts().items(), class_bytes(memory), strict=True
    ):
        own = torch.arange(start, start + raw + coded)
        rows.append(ClassRow(label, own[:raw], own[raw:], nbytes))
        start += raw + coded
    return rows


# A contact sheet of a file's images.


DEFAULT_IMAGES, MOST_IMAGES = 60, 400
_COLUMNS, _FEWEST_COLUMNS = 10, 5
_TILE, _GAP, _LINE, _HEADING, _DPI = 128, 14, 14, 62, 100  # in pixels
_CAPTION_LETTERS = 19
_COLOURS = {"raw": "#1565c0", "coded": "#d9480f"}


class Pick(NamedTuple):
    position: int
    label: int | None
    kind: str  # raw or coded


class Tile(NamedTuple):
    pixels: Tensor
    lines: Sequence[str]  # of its caption
    frame: str | None = None  # a colour


def pick_images(classes: Sequence[ClassRow], limit: int) -> list[Pick]:
    """Up to `limit` images, shared equally among evenly spread classes and their two kinds."""
    filled = [row for row in classes if len(row.raw) + len(row.coded)]
    kinds = 1 + any(len(row.raw) and len(row.coded) for row in filled)
    if sum(bool(len(row.raw)) + bool(len(row.coded)) for row in filled) > limit:
        filled = [filled[place] for place in _spread(len(filled), max(1, limit // kinds))]
    groups = [
        (positions, row.label, kind)
        for row in filled
        for kind, positions in (("raw", row.raw), ("coded", row.coded))
    ]
    turns = sorted(
        (turn, number)
        for number, (positions, _, _) in enumerate(groups)
        for turn in range(min(len(positions), limit))
    )
    shares = np.bincount([number for _, number in turns[:limit]], minlength=len(groups))
    return [
        Pick(int(positions[place]), label, kind)
        for (positions, label, kind), share in zip(groups, shares, strict=True)
        for place in _spread(len(positions), share)
    ]


def draw_sheet(contents: Contents, limit: int, path: Path) -> int:
    """Write a PNG of a file that has images. Returns how many it shows."""
    is_memory = not isinstance(contents.store, Codes)
    tiles = [
        Tile(
            contents.decode(pick.position),
            (_caption(contents, pick), f"#{pick.position}" + f", {pick.kind}" * is_memory),
            _COLOURS[pick.kind] if is_memory else None,
        )
        for pick in pick_images(contents.classes, limit)
    ]
    draw_tiles(contents.path.name, _summary(contents, len(tiles)), tiles, path)
    return len(tiles)


def draw_tiles(title: str, summary: str, tiles: Sequence[Tile], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.patches import Rectangle
    from matplotlib.transforms import IdentityTransform

    pitch = _TILE + _LINE * max((len(tile.lines) for tile in tiles), default=0) + 6 + _GAP
    width = _GAP + min(_COLUMNS, max(len(tiles), _FEWEST_COLUMNS)) * (_TILE + _GAP)
    height = _HEADING + -(-len(tiles) // _COLUMNS) * pitch
    figure, in_pixels = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI), IdentityTransform()

    def write(x: int, y: int, text: str, size: float, colour: str = "black") -> None:
        figure.text(
            x, y, printable(text), size=size, color=colour, transform=in_pixels, parse_math=False
        )

    write(_GAP, height - 26, _shortened(title, width // 12), 13)
    write(_GAP, height - 47, summary, 9)
    for number, (pixels, lines, colour) in enumerate(tiles):
        row, column = divmod(number, _COLUMNS)
        x, y = _GAP + column * (_TILE + _GAP), height - _HEADING - row * pitch - _TILE
        figure.figimage(_thumbnail(pixels), x, y, origin="upper")
        if colour:
            corner, side = (x - 2, y - 2), _TILE + 4
            frame = Rectangle(corner, side, side, fill=False, color=colour, linewidth=2)
            frame.set_transform(in_pixels)
            figure.add_artist(frame)
        for place, line in enumerate(lines):
            ink = (colour or "#555555") if place else "black"
            write(x, y - 17 - place * _LINE, _shortened(line, _CAPTION_LETTERS), 8, ink)
    save_figure(figure, path)


def _spread(length: int, count: int) -> list[int]:
    return [place * length // count for place in range(count)]


def _summary(contents: Contents, shown: int) -> str:
    store = contents.store
    assert store is not None and store.image_shape is not None
    channels, height, width = store.image_shape
    view = (
        "" if channels in (1, 3) else "; channel 0" if channels < 3 else "; channels 0 to 2 as RGB"
    )
    return (
        f"{shown:,} of {len(store):,} images of {channels}×{height}×{width}; "
        f"{describe_codec(store.codec)}{view}"
    )


def _caption(contents: Contents, pick: Pick) -> str:
    if pick.label is not None:
        names = contents.class_names
        return f"class {pick.label}" if names is None else names[pick.label]
    files = contents.store.file_names if isinstance(contents.store, Codes) else None
    return "" if files is None else files[pick.position]


def _shortened(text: str, letters: int) -> str:
    text, half = printable(text), (letters - 1) // 2
    return text if len(text) <= letters else f"{text[:half]}…{text[-half:]}"


def _thumbnail(pixels: Tensor) -> np.ndarray:
    """RGB at the tile's size. Enlarging repeats pixels, so that it hides no artefact."""
    colours = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    image = Image.fromarray(colours.permute(1, 2, 0).contiguous().numpy())
    longest = max(image.size)
    size = (max(1, image.width * _TILE // longest), max(1, image.height * _TILE // longest))
    method = Image.Resampling.NEAREST if longest <= _TILE else Image.Resampling.LANCZOS
    return np.asarray(ImageOps.pad(image.resize(size, method), (_TILE, _TILE), color="white"))
