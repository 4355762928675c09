"""A file's format, told by its content, and where its first image ends."""

import re

HEADER_BYTES = 64
SIGNATURES = {
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "GIF": rb"GIF8[79]a",
    "HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "JPEG": rb"\xff\xd8\xff",
    "MSTAR": rb"\s*\[PhoenixHeaderVer",
    "NPY": rb"\x93NUMPY",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "PPM": rb"P[1-6f]\s+[#\d]",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WEBP": rb"RIFF....WEBP",
}
FORMAT_NAMES = "AVIF, BMP, GIF, HEIC, JPEG, PNG, PNM, TIFF, WebP, .npy and raw MSTAR"
SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".npy"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}


def format_of(header: bytes) -> str | None:
    return next((name for name, pattern in SIGNATURES.items() if re.match(pattern, header, re.DOTALL)), None)


def has_second_image(content: bytes, name: str) -> bool:
    """Whether another file is joined on, as in a motion JPEG stream. Decoders stop at the end of the first."""
    if name == "GIF":
        return re.search(rb"\0;GIF8[79]a", content) is not None
    end = _end_of_image(content, name)
    following = content[end:]
    return end > 0 and any(format_of(rest[:HEADER_BYTES]) for rest in (following, following.lstrip(b"\0\r\n")))


def _end_of_image(content: bytes, name: str) -> int:
    end = 0
    if name == "BMP":
        end = int.from_bytes(content[2:6], "little")
    elif name == "WEBP":
        end = 8 + int.from_bytes(content[4:8], "little")
    elif name == "PNG":
        end = content.find(b"\0\0\0\0IEND\xaeB`\x82") + 12
    elif name == "JPEG":
        end = 2
        while content[end : end + 1] == b"\xff" and content[end + 1 : end + 2] != b"\xda":  # past the thumbnails
            end += 2 + int.from_bytes(content[end + 2 : end + 4], "big")
        end = content.find(b"\xff\xd9", end) + 2
    elif name in ("AVIF", "HEIC"):
        while (size := int.from_bytes(content[end : end + 4], "big")) >= 8:
            end += size
            if content[end + 4 : end + 8] == b"ftyp":
                break
    return end
