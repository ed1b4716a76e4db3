"""Which pixels CIM keeps: those in a box, and one for each cell of a grid that shows outside it."""

import torch
from torch import Tensor

from tdmer.ops import ImageShape


def box_layout(boxes: Tensor, shape: ImageShape, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """For N boxes: which candidates are kept, and each pixel's place among the kept ones.

    The candidates are the H·W pixels and then the grid's cells, each in row order. The results are
    bool (N, candidates) and int64 (N, H·W).
    """
    inside = _inside(boxes, shape)
    cells = _nearest(shape[1:], grid, boxes.device)
    showing = boxes.new_zeros(len(boxes), grid[0] * grid[1]).index_add_(1, cells, (~inside).long())
    kept = torch.cat([inside, showing > 0], dim=1)
    box_places, cell_places = (kept.cumsum(1) - 1).tensor_split([len(cells)], dim=1)
    return kept, torch.where(inside, box_places, cell_places[:, cells])


def candidate_pixels(shape: ImageShape, grid: tuple[int, int], device: torch.device) -> Tensor:
    """The pixel that gives each candidate its value."""
    pixels = torch.arange(shape[1] * shape[2], device=device)
    return torch.cat([pixels, _nearest(grid, shape[1:], device)])


def source_pixels(boxes: Tensor, shape: ImageShape, grid: tuple[int, int]) -> Tensor:
    """int64 (N, H·W): the pixel whose value each pixel has after decoding."""
    own, of_cells = candidate_pixels(shape, grid, boxes.device).tensor_split([shape[1] * shape[2]])
    return own.where(_inside(boxes, shape), of_cells[_nearest(shape[1:], grid, boxes.device)])


def _inside(boxes: Tensor, shape: ImageShape) -> Tensor:
    top, left, height, width = boxes.T[..., None]
    rows, columns = (torch.arange(side, device=boxes.device) for side in shape[1:])
    in_rows = (top <= rows) & (rows < top + height)
    in_columns = (left <= columns) & (columns < left + width)
    return (in_rows[:, :, None] & in_columns[:, None]).flatten(1)


def _nearest(size: tuple[int, int], other: tuple[int, int], device: torch.device) -> Tensor:
    """For each cell of a grid, the cell of the other grid that holds its centre."""
    rows, columns = (
        (2 * torch.arange(count, device=device) + 1) * other_count // (2 * count)
        for count, other_count in zip(size, other, strict=True)
    )
    return (rows[:, None] * other[1] + columns).flatten()
