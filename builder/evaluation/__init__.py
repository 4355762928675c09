"""`builder evaluate`: attacks a bundle at its shipped threshold, and reports what got through."""

from builder.evaluation.changes import UNFAMILIAR, corruptions
from builder.evaluation.run import evaluate

__all__ = ["UNFAMILIAR", "corruptions", "evaluate"]
