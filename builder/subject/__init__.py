"""The user's classifier: loading it, and the checks before any training."""
