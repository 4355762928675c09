"""The user's classifier: loading it, and the checks before any training."""

from builder.subject.checkpoints import load_weights
from builder.subject.classifier import ChannelsLast, Classifier
from builder.subject.models import load_model

__all__ = ["ChannelsLast", "Classifier", "load_model", "load_weights"]
