"""From a folder of photographs and a checkpoint to the report.

    python examples/photographs.py photos/ checkpoint.safetensors out/ --model timm:resnet18

photos/ has one folder for each class, and holds photographs that the classifier never trained on: some hundreds.
Give its training images with --train. It writes out/bundle and out/report.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import random_split
from torchvision import datasets, transforms

import builder

parser = argparse.ArgumentParser()
parser.add_argument("photos", type=Path)
parser.add_argument("weights", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--model", default="timm:resnet18")
parser.add_argument("--train", type=Path, help="without them, the twin learns from a part of the holdout")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--effort", default="default")
given = parser.parse_args()

preprocess = transforms.Compose(  # put your own pipeline here
    [
        transforms.Resize(round(given.size * 256 / 224)),
        transforms.CenterCrop(given.size),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)
photos = datasets.ImageFolder(given.photos)
holdout, test = random_split(photos, [0.7, 0.3], torch.Generator().manual_seed(0))

bundle = given.out / "bundle"
data = {"train": given.train, "holdout": holdout, "classes": photos.classes, "preprocess": preprocess}
print(builder.pack(given.model, weights=given.weights, **data, out=bundle, effort=given.effort))
print(builder.evaluate(bundle, data=test, out=given.out / "report", effort="quick"))
