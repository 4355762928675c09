"""The benchmarks' command line. `latency` needs only the SDK's dependencies."""

import argparse
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path

from builder.cli import run, words

NETWORKS: tuple[str, ...] = (
    "mstar-resnet34",
    "mstar-densenet121",
    "mstar-vgg16",
    "cifar10-resnet56",
    "cifar10-resnet18",
    "cifar10-resnet10",
)
NETWORKS += ("flowers-resnet18", "imagenet-resnet50")
PARTS = (
    "guard",
    "baselines",
    "fed",
    "lambda",
    "sizes",
    "others",
    "sources",
    "precision",
    "unfamiliar",
    "unseen",
    "ablation",
    "twin-paper",
)
HOMES = {
    "detection": "bench.detection.run",
    "papers": "bench.papers.run",
    "latency": "bench.speed.latency",
    "gpu": "bench.speed.gpu",
    "monitoring": "bench.detection.monitoring",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench")
    commands = parser.add_subparsers(required=True, dest="command")

    def experiment(name: str, text: str, networks: Sequence[str]) -> Callable[..., object]:
        add = commands.add_parser(name, help=text).add_argument
        add("network", choices=networks)
        add("--data", type=Path, required=True, help="holds train, holdout and test, as folders or .npz files")
        add("--weights", type=Path, help="the classifier's; without them it is trained")
        add("--train-epochs", type=int, default=30, help="for a classifier without --weights")
        add("--fed-epochs", type=float, default=30, help="the learning rate is the paper's times 30 over this")
        add("--key-file", type=Path, help="default: a random key, kept in the cache")
        add("--cache", type=Path, default=Path(".cache"))
        add("--out", type=Path, default=Path(".cache/results"))
        add("--device", default="auto")
        return add

    add = experiment("detection", "The guard beside both papers' methods and the peers.", NETWORKS)
    add("--parts", type=words, help=f"of {','.join(PARTS)} (default: all that apply)")
    add("--images", type=int, default=500, help="test images attacked in each cell")
    add("--benign", type=int, help="clean test images, each also used with noise (default: all)")
    add("--fed-per-cell", action="store_true", help="one FED for each attack and region, not each attack")
    add("--ablation-share", type=float, default=1, help="of the default training, for retrained twins, or 0")
    add("--unrelated", type=Path, nargs="*", default=[], help="images of other things, for the part `unfamiliar`")
    add("--bundle", type=Path, help="measure this bundle of the same classifier, in place of a default pack")

    add = experiment("papers", "Each paper's own experiment, beside its published tables.", NETWORKS[:6])
    add("--cells", type=words, help='on MSTAR, such as "FGSM global,BIM R2" (default: all)')
    methods = (
        "on MSTAR: success,baselines,fed,pack, and changes to FED, which + joins: bounds,examples,noise,statistics,rate"
    )
    add("--methods", type=words, default=["baselines", "fed"], help=methods)
    add("--images", type=int, default=5000, help="the most test images attacked, times 3 for FGSM and BIM on MSTAR")

    add = commands.add_parser("latency", help="Time a bundle on this machine, beside the bare model.").add_argument
    add("bundle", type=Path)
    add("--data", type=Path, help="real images, as a folder or an .npz; noise would send every image through fp32")
    add("--batches", type=lambda text: [int(size) for size in words(text)], default=[1, 32])
    add("--device", default="cpu", help="cpu or cuda")
    add("--backends", type=words, help="default: all that are installed")
    add("--model", help="a SPEC, to time the eager classifier; without it the baseline is the bundle's traced one")
    add("--weights", type=Path)
    add("--peers", action="store_true", help="also time pytorch-ood and ART; needs --model")
    add("--seconds", type=float, default=2, help="spent on each row")
    add("--out", type=Path, help="a folder for latency.json, .md and .svg")

    add = commands.add_parser("gpu", help="The CUDA tests, a pack and the latency table, offline.").add_argument
    add("--bundle", type=Path, help="time this one, where the builder cannot be installed")
    add("--data", type=Path, help="real images for --bundle")
    add("--device", default="cuda")
    add("--out", type=Path, default=Path(".cache/gpu"))

    add = commands.add_parser("monitoring", help="The monitor on clean and then on shifted images.").add_argument
    add("bundle", type=Path)
    add("--data", type=Path, required=True)
    add("--shifted", type=int, default=600, help="the most images in each shifted stream")

    values = vars(parser.parse_args(arguments))
    name = values.pop("command")
    return run(lambda: getattr(importlib.import_module(HOMES[name]), name)(**values))
