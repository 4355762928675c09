"""CUDA graphs: one per batch bucket, captured at load, with the twin on a second stream."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BUCKETS = (1, 2, 4, 8, 16, 32)
WARM_UP_RUNS = 2


@dataclass(frozen=True)
class Recording:
    """Work that reads one fixed buffer and writes fixed buffers."""

    images: Tensor
    outputs: Sequence[Tensor]
    replay: Callable[[], object]


def run_in_buckets(recordings: dict[int, Recording], images: Tensor) -> list[Tensor]:
    """Run each piece in the smallest bucket that holds it. The rows past it are padding, and are dropped."""
    pieces = []
    for piece in images.split(max(recordings)):
        recording = recordings[min(size for size in recordings if size >= len(piece))]
        recording.images[: len(piece)].copy_(piece)
        recording.replay()
        pieces.append([output[: len(piece)].clone() for output in recording.outputs])
    return pieces[0] if len(pieces) == 1 else [torch.cat(column) for column in zip(*pieces, strict=True)]


class CudaGraphs:
    def __init__(
        self,
        classifier: Callable[[Tensor], Tensor],
        twin: Callable[[Tensor], Sequence[Tensor]],
        judge: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]],
        shape: tuple[int, int, int],
        device: torch.device,
    ) -> None:
        self._device, self._lock = device, threading.Lock()
        self._stream, twin_stream = torch.cuda.Stream(device), torch.cuda.Stream(device)

        def forward(images: Tensor) -> Sequence[Tensor]:
            twin_stream.wait_stream(self._stream)
            with torch.cuda.stream(twin_stream):
                seen = twin(images)
            logits = classifier(images)
            self._stream.wait_stream(twin_stream)
            return logits, *judge(logits, seen)

        self._recordings, pool = {}, torch.cuda.graph_pool_handle()  # only one graph runs at a time
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device), torch.cuda.stream(self._stream):
            for size in reversed(BUCKETS):
                images = torch.zeros(size, *shape, device=device)
                for _ in range(WARM_UP_RUNS):
                    forward(images)
                graph = torch.cuda.CUDAGraph()
                # thread_local lets the host program's other threads use CUDA during the capture.
                with torch.cuda.graph(graph, pool, stream=self._stream, capture_error_mode="thread_local"):
                    outputs = forward(images)
                self._recordings[size] = Recording(images, outputs, graph.replay)

    def run(self, images: Tensor) -> list[Tensor]:
        """All callers share one stream, which orders their use of the buffers without a host sync."""
        caller = torch.cuda.current_stream(self._device)
        with self._lock:
            self._stream.wait_stream(caller)
            with torch.cuda.stream(self._stream):
                outputs = run_in_buckets(self._recordings, images)
            caller.wait_stream(self._stream)
        for output in outputs:
            output.record_stream(caller)
        return outputs
