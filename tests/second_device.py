"""A second device without a GPU: its tensors compute on the CPU, and refuse to mix with the CPU's own, as CUDA's do.

It changes torch for the whole process, so `test_cuda.py` runs this file by itself.
"""

import sys
from pathlib import Path

import timm
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from builder.bundling import export
from builder.networks.fusion import FEATURES, Fusion
from builder.networks.twin import Trunk, Twin
from builder.subject import Classifier, load_model
from builder.subject.placement import place
from sdk import backends
from sdk.backends import graphs
from sdk.backends import torch as backends_torch
from sdk.backends.live import frozen_copy

OTHER, CPU, aten = torch.device("privateuseone", 0), torch.device("cpu"), torch.ops.aten


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=OTHER, **layout)
        self.untyped_storage().values = inner
        return self

    @property
    def inner(self):
        """By way of the storage, as `torch.jit.load` points tensors at storages without dispatching."""
        return self.untyped_storage().values.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return SecondDevice().__torch_dispatch__(func, types, args, kwargs)


class SecondDevice(TorchDispatchMode):
    syncs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_there = any(isinstance(tensor, Elsewhere) for tensor in tensors)
        is_mixed = is_there and any(tensor.ndim and not isinstance(tensor, Elsewhere) for tensor in tensors)
        if is_mixed and func not in (
            aten.copy_.default,
            aten.index.Tensor,
            aten._has_compatible_shallow_copy_type.default,
        ):
            raise RuntimeError(f"{func} got tensors on two devices")
        goes_there = is_there if kwargs.get("device") is None else kwargs["device"].type == OTHER.type
        SecondDevice.syncs += is_there and (func is aten._local_scalar_dense.default or not goes_there)
        kwargs |= {"device": CPU} if "device" in kwargs else {}
        plain = tree_map_only(Elsewhere, lambda tensor: tensor.inner, (args, kwargs))
        result = func(*plain[0], **plain[1])
        if args and isinstance(args[0], torch.Tensor) and result is plain[0][0] and func._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, Elsewhere, result) if goes_there else result


class Awkward(nn.Module):
    """A plain tensor attribute, a tensor made on the input's device, and arithmetic on sizes."""

    def __init__(self):
        super().__init__()
        self.offset, self.linear = torch.rand(3, 1, 1), nn.Linear(3, 4)

    def forward(self, x):
        x = (x - self.offset) * torch.arange(x.shape[3], device=x.device)
        return self.linear(x.reshape(x.shape[0], 3, x.shape[2] // 2, -1).mean((2, 3)))


class Folder:
    """Enough of a bundle for `load_parts`."""

    def __init__(self, path, files):
        self.path, self.files, self.manifest = path, files, self

    def read(self, name):
        return (self.path / name).read_bytes()


@torch.no_grad()
def runs_there(load, images, expected, may_sync=False):
    with SecondDevice(), backends_torch.unprofiled():
        module, moved = load(), images.to(OTHER)
        SecondDevice.syncs = 0
        found = module(moved)
        assert may_sync or not SecondDevice.syncs, "it waits for the device, so no CUDA graph could capture it"
        found = found if isinstance(found, torch.Tensor) else found[0]
        assert found.device == OTHER and torch.allclose(found.cpu(), expected, atol=1e-4)
    return module


def main(folder):
    images, has_script = torch.rand(2, 3, 32, 32), backends.is_installed("torchscript")
    awkward = frozen_copy(Awkward())
    torch.export.save(torch.export.export(awkward, (images,)), folder / "model.pt2")
    if has_script:
        torch.jit.save(torch.jit.freeze(torch.jit.trace(awkward, images)), folder / "frozen.pt")
    models = [awkward, *(load_model(str(path), None) for path in folder.iterdir())]

    bundles, small = [], {"embed_dim": 16, "num_classes": 4, "img_size": 32}
    swin = timm.create_model("swin_tiny_patch4_window7_224", depths=(2,), num_heads=(1,), window_size=4, **small)
    xcit = timm.create_model("xcit_nano_12_p16_224", depth=1, cls_attn_layers=1, **small)
    for index, network in enumerate((xcit, swin)):
        twin, fusion = (
            Twin((3, 32, 32), Trunk((3, 32, 32), 4, 16, b"", "none")),
            Fusion([torch.ones(len(FEATURES) + 1)]),
        )
        parts = frozen_copy(graphs.Parts(Classifier(network), twin, fusion))
        writers = [(export.write_torchscript, ["graph.pt"])] * has_script + [(export.write_exported, [])] * (index == 0)
        for write, files in writers:
            (path := folder / f"{index}{write.__name__}").mkdir()
            export.write_weights(write(parts, images, path), path)
            bundles.append((Folder(path, files), parts(images)[0]))

    _setup_privateuseone_for_python_backend()
    for model in models:
        expected = model(images)
        moved = runs_there(lambda model=model: place(frozen_copy(model), OTHER), images, expected, may_sync=True)
        if model is awkward:
            with SecondDevice():
                assert torch.equal(place(moved, CPU)(images), expected)
    for bundle, expected in bundles:

        def load(bundle=bundle):
            parts = graphs.load_parts(bundle, OTHER)
            return graphs.Parts(*map(backends_torch._freeze, parts.children())) if bundle.files else parts

        runs_there(load, images, expected)
    print(f"{len(models)} models and {len(bundles)} graphs ran")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
