"""The networks that run beside the classifier."""
