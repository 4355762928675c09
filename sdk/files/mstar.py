"""Raw MSTAR chips: a Phoenix header in ASCII, then big-endian float32 magnitudes and as many phases."""

import re

import numpy as np

from sdk.errors import GuardError
from sdk.files.raster import SEVERAL_IMAGES, Raster, check_size

HEADER_END = b"[EndofPhoenixHeader]"


def read_mstar(content: bytes) -> Raster:
    """As complex values without their phase, which the magnitude does not need."""
    header = content[: max(content.find(HEADER_END), 0)].decode("latin-1")
    fields = {name: int(value) for name, value in re.findall(r"(?m)^\s{0,9}(\w+) *= *(\d+)", header)}
    if missing := {"PhoenixHeaderLength", "NumberOfRows", "NumberOfColumns"} - fields.keys():
        raise GuardError(f"its Phoenix header is cut short, or lacks {min(missing)}.")
    rows, columns = fields["NumberOfRows"], fields["NumberOfColumns"]
    check_size(rows * columns)
    start = fields["PhoenixHeaderLength"] + fields.get("native_header_length", 0)
    end = start + 2 * 4 * rows * columns
    if len(content) < end:
        raise GuardError(
            f"it has {len(content):,} bytes, where a chip of {rows} x {columns} float32 magnitudes and phases takes "
            f"{end:,}. It is truncated, or a full scene of 16-bit values."
        )
    if HEADER_END in content[end:]:
        raise GuardError(SEVERAL_IMAGES)
    return Raster(np.frombuffer(content, ">f4", rows * columns, start).reshape(rows, columns, 1).astype(np.complex64))
