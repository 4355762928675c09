"""MSTAR from download to report.

    git clone --depth 1 https://github.com/waterdisappear/Data-Bias-in-MSTAR   # CC BY-NC 4.0
    python examples/mstar.py TRAIN TEST mstar/

TRAIN and TEST are that repository's two folders for the standard operating condition (SOC).
It lays out mstar/data, trains a ResNet-34, packs it into mstar/bundle and writes mstar/report.
"""

import argparse
import shutil
from pathlib import Path

import torch

import builder
from bench import networks
from builder.images import decode_labelled, open_source
from sdk.contract import Contract
from sdk.files import list_images

parser = argparse.ArgumentParser()
parser.add_argument("train", type=Path, help="the 17 degree chips, in class folders")
parser.add_argument("test", type=Path, help="the 15 degree chips; a fifth of them become the holdout")
parser.add_argument("out", type=Path)
parser.add_argument("--architecture", default="resnet34")
parser.add_argument("--size", type=int, default=128)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--effort", default="default")
given = parser.parse_args()

folders = {split: given.out / "data" / split for split in ("train", "holdout", "test")}
shutil.copytree(given.train, folders["train"])
for index, path in enumerate(list_images(given.test)):
    target = folders["test" if index % 5 else "holdout"] / path.relative_to(given.test)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, target)

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
chips = decode_labelled(open_source(folders["train"]), Contract(1, given.size, given.size, "crop"), device)
model = networks.build(given.architecture, channels=1).to(device)
networks.train(model, chips, given.epochs)
torch.save(model.state_dict(), given.out / "classifier.pt")

bundle = given.out / "bundle"
sizing = {"size": given.size, "fit": "crop"}
print(
    builder.pack(model, train=folders["train"], holdout=folders["holdout"], out=bundle, effort=given.effort, **sizing)
)
print(builder.evaluate(bundle, data=folders["test"], out=given.out / "report", effort=given.effort))
