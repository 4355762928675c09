"""The networks that run beside the classifier."""

from builder.networks.fusion import FEATURES
from builder.networks.keyed import BlockShuffle
from builder.networks.twin import Twin

__all__ = ["FEATURES", "BlockShuffle", "Twin"]
