"""Unsigned LEB128: seven bits a byte, lowest first, with the top bit set on all but the last."""

_MAX_BYTES = 5


def write_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + write_varint(value >> 7)


def read_varint(data: bytes, start: int = 0) -> tuple[int, int]:
    """The value at `start`, and the position after it."""
    value = 0
    for place, byte in enumerate(data[start : start + _MAX_BYTES]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise ValueError("a length does not end")
