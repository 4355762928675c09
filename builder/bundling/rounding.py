"""Rounds a graph's convolution weights to int8's grid so that the errors cancel, before the graph is quantised."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.nn import functional as F

LEVELS = 64  # on either side of 0: seven bits, as onnxruntime's `reduce_range` has them
DAMPING = 0.01  # of the inputs' mean power
WIDEST = 1024  # inputs whose errors can make up for each other
BLOCK = 64
PATCHES = 512  # from each image


def round_weights(model: onnx.ModelProto, images: np.ndarray) -> None:
    """In place, by GPTQ (Frantar et al., 2022): each weight's error is passed on to those of correlated inputs."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type == "Conv" and node.input[1] in weights]
    layers = [node for node in layers if len(weights[node.input[1]].dims) == 4 and _attribute(node, "group", 1) == 1]
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    names = list(dict.fromkeys(node.input[0] for node in layers if node.input[0] != "images"))
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])

    moments: dict[int, list[Tensor]] = {}
    generator = torch.Generator().manual_seed(0)
    for batch in np.array_split(images, min(max(len(images) // 4, images.size // 2**20, 1), len(images))):
        seen = dict(zip(names, session.run(names, {"images": batch}), strict=False)) | {"images": batch}
        for index, node in enumerate(layers):
            kernel = weights[node.input[1]].dims[2:]
            maps = F.pad(torch.from_numpy(seen[node.input[0]]), [side // 2 for side in kernel[::-1] for _ in "lr"])
            patches = F.unfold(maps, tuple(kernel), stride=_attribute(node, "strides", 1)).transpose(1, 2).flatten(0, 1)
            patches = patches[torch.randperm(len(patches), generator=generator)[: PATCHES * len(batch)]]
            found = [part.T @ part for part in patches.split(WIDEST, 1)]
            moments[index] = [a + b for a, b in zip(moments[index], found, strict=True)] if index in moments else found

    for index, node in enumerate(layers):
        stored = weights[node.input[1]]
        rows = torch.tensor(numpy_helper.to_array(stored)).flatten(1)
        step = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / LEVELS
        parts = zip((rows / step).split(WIDEST, 1), moments.pop(index), strict=True)
        rounded = torch.cat([_rounded(*part) for part in parts], 1) * step
        stored.CopyFrom(numpy_helper.from_array(rounded.reshape(*stored.dims).numpy(), stored.name))


def _rounded(rows: Tensor, moments: Tensor) -> Tensor:
    """To whole numbers. Each row's largest stays, so that the quantiser finds the same grid."""
    moments = moments.double() + (DAMPING * moments.diag().mean() + 1e-12) * torch.eye(len(moments))
    carry = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(moments)), upper=True).float()
    carry, columns, given = carry / carry.diag()[:, None], rows.T.clone(memory_format=torch.contiguous_format), rows.T
    is_largest = given.abs() > LEVELS - 1e-3
    for start in range(0, len(columns), BLOCK):
        end = min(start + BLOCK, len(columns))
        errors = torch.empty_like(columns[start:end])
        for at in range(start, end):
            whole = torch.where(is_largest[at], given[at], columns[at]).round().clamp(-LEVELS, LEVELS)
            errors[at - start], columns[at] = columns[at] - whole, whole
            columns[at + 1 : end].addr_(carry[at, at + 1 : end], errors[at - start], alpha=-1)
        columns[end:].addmm_(carry[start:end, end:].T, errors, alpha=-1)
    return columns.T


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((onnx.helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)
