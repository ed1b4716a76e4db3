"""Working through many images a few at a time, so that temporary tensors stay small."""

_VALUES = 1 << 22


def batch_slices(count: int, image_values: int) -> list[slice]:
    step = max(1, _VALUES // image_values)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]
