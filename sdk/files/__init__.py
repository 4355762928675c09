"""Image files and PIL images, decoded and fitted the same way for `pack` and `check`."""

from sdk.files.listing import list_images
from sdk.files.reading import read_image

__all__ = ["list_images", "read_image"]
