"""`python -m bench monitoring`: the monitor on clean images, and then on the same images shifted."""

from pathlib import Path

import torch

from builder.compute import seeded
from builder.evaluation import corruptions
from builder.images import augment, decode, open_source
from builder.judging import check_unit
from sdk import Guard, Monitor

BATCH = 16


def monitoring(bundle: Path, data: Path, shifted: int) -> None:
    guard = Guard.load(bundle)
    assert guard.bundle is not None
    with seeded(0):
        images = decode(open_source(data), guard.contract, torch.device("cpu"))
        images = images.sample(len(images))
        print("| Stream | Images | Flagged | First alert |\n| --- | --- | --- | --- |")
        for name, change in corruptions(guard.bundle.manifest.about.eps).items():
            monitor, first = Monitor(guard), "none"
            for batch in images[: None if name == "None" else shifted].batches(BATCH):
                if alerts := monitor.update(
                    check_unit(guard, augment.round_to(change(batch.images()), guard.contract.levels))
                ):
                    first = f"{alerts[0].kind}, at image {alerts[0].at_image}"
                    break
            print(f"| {name.replace('None', 'Clean')} | {monitor.images} | {monitor.flag_rate:.1%} | {first} |")
