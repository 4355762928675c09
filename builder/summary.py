"""What `pack`, `calibrate` and `inspect` say about a bundle."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from builder.judgement import FEW_EXAMPLES, judgement, trial_counts
from builder.statistics import share
from builder.text import printable
from sdk.bundle import EXPORTED, TORCHSCRIPT, guard_onnx
from sdk.manifest import Manifest

GRAPHS = {"TorchScript": TORCHSCRIPT, "torch.export": EXPORTED["classifier"], "ONNX": guard_onnx("fp32")}
COUNTED = {"correct": "the classifier's right answers", "all": "all clean images"}

Rows = Iterator[tuple[str, object]]


@dataclass(frozen=True)
class Summary:
    manifest: Manifest
    latency: dict[str, float] = field(default_factory=dict)  # milliseconds at batch 1 on a CPU
    before: Manifest | None = None  # the bundle that this one was calibrated from

    def __str__(self) -> str:
        rows = [*self._contents(), *self._twin(), *self._promise(), *self._caught()]
        rows += [(f"Left out: {name}", why) for name, why in self.manifest.about.left_out.items()]
        rows += [(f"Latency, {name}", f"{milliseconds:.2f} ms") for name, milliseconds in self.latency.items()]
        lines = [*(f"{name:<28} {value}" for name, value in rows), "", *judgement(self.manifest)]
        return "\n".join(map(printable, lines))

    def _contents(self) -> Rows:
        manifest, about, contract = self.manifest, self.manifest.about, self.manifest.input
        yield (
            "Input",
            f"{' x '.join(map(str, contract.shape))}, {contract.kind} in [{contract.low:g}, {contract.high:g}]",
        )
        fit = f"{contract.interpolation} resize to {contract.resize}, then crop" if contract.resize else contract.fit
        yield "Other sizes", f"files: {fit or 'refused'}; arrays: refused"
        yield (
            "Classes",
            f"{len(manifest.classes)}: {', '.join(manifest.classes[:12])}{', ...' * (len(manifest.classes) > 12)}",
        )
        yield "Graphs", ", ".join(name for name, file in GRAPHS.items() if file in manifest.files)
        yield "Images", ", ".join(f"{count} {name}" for name, count in about.images.items())
        yield "Duplicates left out", about.duplicates
        if about.model_labelled:
            yield "Labels", f"{' and '.join(about.model_labelled)} unlabelled: the classifier's labels stand in"
        if about.accuracy is not None and "holdout" not in about.model_labelled:
            yield "Classifier accuracy", f"{about.accuracy:.1%} on the holdout"
        if about.fed_changed_labels:
            yield "Labels changed by FED", "{} of {}".format(*about.fed_changed_labels)

    def _twin(self) -> Rows:
        about = self.manifest.about
        hardening = f"hardened at {255 * about.twin_eps:.1f}/255"
        if about.pretrained_twin:
            tuning = "fine-tuned" if about.twin_is_tuned else "not fine-tuned, so not secret"
            names, sides = about.pretrained_twin.split(","), about.twin_sides or []
            origins = [f"from {name} at {side} pixels" for name, side in zip(names, sides, strict=False)] or names
            yield "Twin", f"{about.twin_accuracy:.1%} accurate, {origins[0]}, {tuning}"
            if about.hardened_accuracy is not None:
                yield "Its second trunk", f"{about.hardened_accuracy:.1%} accurate, {origins[-1]}, {hardening}"
        else:
            view = f", on the central {about.twin_view:.0%} of each side" if (about.twin_view or 1) < 1 else ""
            yield "Twin", f"{about.twin_accuracy:.1%} accurate, {hardening}{view}"
        if about.twin_choice:
            yield "Why this twin", about.twin_choice

    def _promise(self) -> Rows:
        manifest = self.manifest
        counted = COUNTED[manifest.false_alarms_of]
        yield "Promise", f"at most {100 * manifest.false_alarm_rate:g}% false alarms on {counted}, with 95% confidence"
        for variant in manifest.calibration:
            was = ""
            if self.before and variant in self.before.calibration:
                was = f" (it was {self.before.calibration_for(variant).threshold:.3f})"
            yield f"Threshold, {variant}", f"{manifest.calibration_for(variant).threshold:.3f}{was}"
        for variant, bands in manifest.bands.items():
            yield f"First pass, {variant}", f"{bands.reruns:.0%} of the holdout runs again in fp32"
        found = manifest.calibration_for("fp32")
        flagged = share((found.scores > found.threshold).sum(), len(found.scores))
        yield "All images flagged", flagged.counted
        if found.correct is not None:
            lost = share((found.correct > found.threshold).sum(), len(found.correct))
            passing = flagged.total - flagged.count
            yield "Right answers lost", lost.counted
            yield "Accuracy of what passes", share(min(lost.total - lost.count, passing), passing).counted

    def _caught(self) -> Rows:
        for kind, (count, total) in trial_counts(self.manifest).items():
            text = share(count, total).counted + "; too few to judge by" * (total < FEW_EXAMPLES)
            yield f"Caught, {kind}", text if total else "no attack succeeded"
