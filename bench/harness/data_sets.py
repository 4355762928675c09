"""How each benchmark's classifier takes its images, and the usual attack budget on them."""

from dataclasses import dataclass

from sdk.contract import Contract

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class DataSet:
    contract: Contract
    normalisation: tuple[tuple[float, ...], tuple[float, ...]]
    class_count: int
    eps: float = 8 / 255


DATA_SETS = {
    "mstar": DataSet(Contract(1, 128, 128, "crop"), ((0.0,), (1.0,)), 10),
    "cifar10": DataSet(Contract(3, 32, 32), IMAGENET, 10),
    "flowers": DataSet(Contract(3, 224, 224, "crop", resize=256), IMAGENET, 5, 4 / 255),
    "imagenet": DataSet(Contract(3, 224, 224, "crop", resize=235, interpolation="bicubic"), IMAGENET, 1000, 4 / 255),
}
PHOTOGRAPHS = {"flowers": "timm:resnet18", "imagenet": "timm:resnet50.a1_in1k"}  # with their classifiers
