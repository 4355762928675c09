"""The user's data: its forms, its labels, its splits, and benign changes to it."""

from builder.images import augment
from builder.images.image_set import ImageSet, decode, decode_labelled
from builder.images.sources import open_source

__all__ = ["ImageSet", "augment", "decode", "decode_labelled", "open_source"]
