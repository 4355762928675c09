"""PBM, PGM and PPM. Pillow stretches their values, cuts colour to 8 bits and ignores further images."""

import io
import re

import numpy as np

from sdk.errors import GuardError
from sdk.files.pictures import from_pillow, open_picture
from sdk.files.raster import SEVERAL_IMAGES, Raster, check_size

COMMENT = rb"#[^\r\n]*[\r\n]"
FIELD = rb"(?:\s|" + COMMENT + rb")+([-+.\de]+)"


def read_netpbm(content: bytes, channels: int | None, file_rules: int) -> Raster:
    variant = chr(content[1])
    header = re.match(rb"P." + FIELD * (2 if variant in "14" else 3) + rb"\s", content)
    if header is None:
        raise GuardError("its PNM header is damaged.")
    shape = int(header[2]), int(header[1]), 3 if variant in "36" else 1
    check_size(count := shape[0] * shape[1] * shape[2])
    white = int(header[3]) if variant in "2356" else None
    dtype = np.dtype(">u2" if white and white > 255 else "f4" if variant == "f" else "u1")
    body = content[header.end() :]
    if variant in "123":
        body = re.sub(COMMENT, b" ", body)
        has_more = b"P" in body
    else:
        length = shape[0] * ((shape[1] + 7) // 8) if variant == "4" else count * dtype.itemsize
        if header[0].endswith(b"\r") and body.startswith(b"\n") and len(body) > length:  # a header from Windows
            body = body[1:]
            content = header[0] + body if file_rules > 1 else content
        has_more = bool(body[length:].strip(b"\0\t\r\n "))
    if has_more:
        raise GuardError(SEVERAL_IMAGES)
    if white is None or white == 255 or file_rules == 1:
        return from_pillow(open_picture(io.BytesIO(content), "PPM"), channels)
    values = np.fromstring(body, np.int64, sep=" ") if variant in "23" else np.frombuffer(body, dtype, count)
    if not 0 < white < 65536 or values.min() < 0 or values.max() > white:
        raise GuardError(f"its values do not lie between 0 and its stated maximum, {white}.")
    return Raster(values.reshape(shape).astype(dtype.type), None if white == 65535 else white)
