"""Float tensors to codes, and codes back to tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdmer.ops import _library
from tdmer.ops._batch import check_new
from tdmer.ops._checks import (
    as_integers,
    check_integer,
    check_number,
    check_positions,
    check_rank,
    check_sweeps,
    from_numpy,
)
from tdmer.ops._float_layout import (
    DEFAULT_CODE_SWEEPS,
    DEFAULT_SWEEPS,
    DEFAULT_TOLERANCE,
    FLOATS,
    MAX_SEED,
    check_tensor_shape,
)
from tdmer.ops._layout import (
    CLASS_COLUMNS,
    Decoder,
    ImageShape,
    Store,
    code_bytes,
    code_rank,
)

_NAMED_TENSORS = 5  # in one error message


def encode_float_cp(
    tensors: Any,
    rank: int,
    sweeps: int | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """uint8 (N, `float_code_bytes`) codes, and each tensor's float32 relative error after decoding.

    The arguments are those of `parafac`, but the start is random and the default limit is 100
    sweeps. float64 is first rounded to float32, so a value beyond that range counts as infinity.

    A tensor with NaN or infinity raises a ValueError that names it. Without `validate`, its code
    decodes to zeros and its error is NaN. The native kernels then wait for the device only to
    upload the start of a new shape, rank, number of sweeps or seed.
    """
    tensors = _at_most_float32(tensors)
    options = fit_options(DEFAULT_CODE_SWEEPS if sweeps is None else sweeps, tolerance, seed)
    codes, errors = _library.float_encode(tensors, check_rank(rank), *options)
    if validate:
        check_finite(errors)
    return codes, errors


def float_code_bytes(shape: ImageShape, rank: int) -> int:
    """All the bytes of one code: per component, a bfloat16 weight and three 8-bit columns."""
    return code_bytes(shape, rank)


def decode_float_cp(
    codes: Tensor,
    shape: ImageShape,
    index: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
) -> Tensor:
    """(N, *shape) tensors for all codes, or for the int64 positions `index` on the codes' device.

    `dtype` is float32, bfloat16 or float16. A position out of range gives zeros.
    """
    shape = check_tensor_shape(shape)
    if codes.dim() != 2 or codes.shape[1] % code_bytes(shape, 1) or not codes.shape[1]:
        raise ValueError(
            f"Codes of {shape} tensors have the shape (N, rank · {code_bytes(shape, 1)}), "
            f"not {tuple(codes.shape)}."
        )
    one_class = codes.new_zeros(1, CLASS_COLUMNS, dtype=torch.int64)
    store = Store(codes.flatten(), one_class, len(codes), shape, Decoder(code_rank(codes, shape)))
    index = torch.arange(len(codes), device=codes.device) if index is None else index
    return float_batch(store, index, None, dtype, channels_last, validate=False)[0]


def float_batch(
    store: Store,
    index: Any,
    new: tuple[Any, Any] | None = None,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    validate: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Tensors, labels and kinds, as `batch` gives for images but with no augmentation.

    The store's class table is that of `batch`. A raw exemplar takes `raw_float_bytes`, as
    contiguous float16, and a coded one `float_code_bytes` at `store.decoder.rank`. Positions from
    `store.stored` on address `new`, a pair of float tensors and labels. `dtype` is float32,
    bfloat16 or float16. Without `validate`, a position out of range gives zeros with label and
    kind -1, and nothing waits for the device.
    """
    new_tensors, new_labels = check_new(new, store, _at_most_float32, "tensors", torch.float32)
    index = as_integers(index, "index")
    if validate:
        check_positions(index, store.stored + len(new_tensors))
    tensors, labels, kinds = _library.float_batch(
        store.arena,
        store.classes,
        store.stored,
        store.decoder.rank,
        index.to(store.arena.device),
        new_tensors,
        new_labels,
        dtype,
        channels_last,
    )
    return tensors, labels, kinds


def as_floats(tensors: Any) -> Tensor:
    """A detached, dense float tensor with any shape and strides."""
    if not isinstance(tensors, Tensor | np.ndarray):
        raise TypeError(
            f"tensors must be a torch tensor or a NumPy array, not {type(tensors).__name__}. "
            "Stack them into one dense float (N, I, J, K) batch."
        )
    if "complex" in str(tensors.dtype):
        raise TypeError(
            f"tensors must be real, not {tensors.dtype}. Fit their magnitudes, or stack their real "
            "and imaginary parts along a new axis."
        )
    if tensors.dtype not in (FLOATS if isinstance(tensors, Tensor) else ("f2", "f4", "f8")):
        raise TypeError(
            f"tensors must be float32, float16, bfloat16 or float64, not {tensors.dtype}. "
            "Convert them with .float(), or astype('float32') in NumPy."
        )
    if isinstance(tensors, np.ndarray):
        if np.ma.is_masked(tensors):
            raise ValueError("Codes cannot leave out masked values. Fill them in with .filled().")
        return from_numpy(np.asarray(tensors))
    check_dense(tensors)
    return tensors.detach()


def check_dense(tensors: Tensor | np.ndarray) -> None:
    if isinstance(tensors, Tensor) and tensors.layout != torch.strided:
        raise TypeError("tensors must be dense, not sparse. Convert them with .to_dense().")


def as_float_tensors(tensors: Any) -> Tensor:
    """A detached float (N, I, J, K) tensor with any strides. No layout is guessed or refused."""
    tensors = as_floats(tensors)
    if tensors.ndim != 4:
        raise ValueError(
            f"tensors must have the shape (N, I, J, K), not {tuple(tensors.shape)}."
            + " Use tensors[None] for a single tensor." * (tensors.ndim == 3)
        )
    check_tensor_shape(tensors.shape[1:])
    return tensors


def check_finite(errors: Tensor, first: int = 0, remedy: str = "Replace such values.") -> None:
    """Raise for the tensors whose error is NaN, numbered from `first`. It waits for the device."""
    if bad := (errors.isnan().nonzero().flatten() + first).tolist():
        raise ValueError(f"{name_tensors(bad, 'holds', 'hold')} NaN or infinity. {remedy}")


def name_tensors(numbers: list[int], singular: str, plural: str) -> str:
    """The subject of a message about these tensors of a batch, with the verb that suits it."""
    named, unnamed = ", ".join(map(str, numbers[:_NAMED_TENSORS])), len(numbers) - _NAMED_TENSORS
    rest = f" and {unnamed:,} more" if unnamed > 0 else ""
    return f"Tensor {named} {singular}" if len(numbers) == 1 else f"Tensors {named}{rest} {plural}"


def fit_options(sweeps: Any, tolerance: Any, seed: Any) -> tuple[int, float, int]:
    return (
        DEFAULT_SWEEPS if sweeps is None else check_sweeps(sweeps),
        DEFAULT_TOLERANCE if tolerance is None else check_number(tolerance, "tolerance", 0, 1),
        check_integer(seed, "seed", 0, MAX_SEED),
    )


def _at_most_float32(tensors: Any) -> Tensor:
    floats = as_float_tensors(tensors)
    return floats.float() if floats.dtype == torch.float64 else floats
