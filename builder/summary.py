"""What `pack` and `inspect` say about a bundle."""

from dataclasses import dataclass, field

import numpy as np

from sdk import calibration
from sdk.bundle import Manifest

WEAK_TWIN = 0.6  # of the classifier's accuracy


@dataclass(frozen=True)
class Summary:
    manifest: Manifest
    latency: dict[str, float] = field(default_factory=dict)  # milliseconds at batch 1 on a CPU

    def __str__(self) -> str:
        manifest, about, contract = self.manifest, self.manifest.about, self.manifest.input
        rows = [
            (
                "Input",
                f"{' x '.join(map(str, contract.shape))}, {contract.kind} in [{contract.low:g}, {contract.high:g}]",
            ),
            ("Other sizes", f"files: {contract.fit or 'refused'}; arrays: refused"),
            (
                "Classes",
                f"{len(manifest.classes)}: {', '.join(manifest.classes[:12])}{', ...' * (len(manifest.classes) > 12)}",
            ),
            ("Images", ", ".join(f"{count} {name}" for name, count in about["images"].items())),
            ("Duplicates left out", about["duplicates"]),
        ]
        if about["model_labelled"]:
            rows.append(
                ("Labels", f"{' and '.join(about['model_labelled'])} unlabelled: the classifier's labels stand in")
            )
        if "holdout" not in about["model_labelled"]:
            rows.append(("Classifier accuracy", f"{about['accuracy']:.1%} on the holdout"))
        if "fed_changed_labels" in about:
            rows.append(("Labels changed by FED", "{} of {}".format(*about["fed_changed_labels"])))
        origin = f"hardened at {255 * about['twin_eps']:.1f}/255"
        if about.get("pretrained_twin"):
            origin = f"from {about['pretrained_twin']}, neither hardened nor secret"
        elif about["twin_accuracy"] < WEAK_TWIN * about["accuracy"]:
            origin += "; that is weak, so give it more training images or effort, or try --pretrained-twin"
        rows.append(("Twin", f"{about['twin_accuracy']:.1%} accurate, {origin}"))
        for variant, scores in manifest.calibration.items():
            threshold = calibration.threshold(np.array(scores), manifest.false_alarm_rate)
            flagged = np.mean(np.array(scores) > threshold)
            rows.append((f"False alarms, {variant}", f"{flagged:.1%} of {len(scores)} at threshold {threshold:.3f}"))
        rows.append(("Promise", f"at most {100 * manifest.false_alarm_rate:g}% false alarms, with 95% confidence"))
        for kind, (caught, total) in about.get("caught", {}).items():
            rows.append((f"Caught, {kind}", f"{caught / total:.1%} of {total}" if total else "no attack succeeded"))
        rows += [(f"Left out: {name}", why) for name, why in about["left_out"].items()]
        rows += [(f"Latency, {name}", f"{milliseconds:.2f} ms") for name, milliseconds in self.latency.items()]
        return "\n".join(f"{name:<28} {value}" for name, value in rows)
