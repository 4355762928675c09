"""From a trained guard to a bundle on disk."""

import sdk.backends.onnx  # noqa: F401  (it turns onnxruntime's telemetry off, so it must be the first to import it)
