"""The summary's last lines: in plain words, what a guard stops and what it does not."""

from collections.abc import Iterator

from builder.statistics import share
from sdk.manifest import Manifest

FEW_EXAMPLES = 10
STOPS = 0.9  # of an attack's examples
WEAK_TWIN = 0.6  # of the classifier's accuracy


def trial_counts(manifest: Manifest) -> dict[str, list[int]]:
    return manifest.caught(manifest.calibration_for("fp32").threshold) or manifest.about.caught or {}


def judgement(manifest: Manifest) -> Iterator[str]:
    about, counts = manifest.about, trial_counts(manifest)
    missed = [kind for kind, (count, total) in counts.items() if count < STOPS * total]
    unjudged = [kind for kind, (_, total) in counts.items() if total < FEW_EXAMPLES and kind not in missed]
    stopped = [kind for kind in counts if kind not in missed + unjudged]
    yield f"Judgement, from a short trial at {255 * about.eps:.3g}/255 by an attacker who knows only the classifier:"
    if stopped:
        pooled = share(*map(sum, zip(*(counts[kind] for kind in stopped), strict=True)))
        yield f"- It stops most of these attacks: {', '.join(stopped)}. It caught {pooled.count} of {pooled.total}."
    if missed:
        passed = (f"{kind} ({counts[kind][1] - counts[kind][0]} of {counts[kind][1]} passed)" for kind in missed)
        yield f"- Do not rely on it against: {', '.join(passed)}."
    if unjudged or not counts:
        yield f"- Too few attacks succeeded to judge: {', '.join(unjudged) or 'all kinds'}."
    if about.twin_accuracy < WEAK_TWIN * (about.accuracy or 0):
        advice = "" if about.pretrained_twin else ", or try --pretrained-twin"
        yield f"- The twin is weak. Give it more training images or effort{advice}."
    if about.twin_eps:
        yield "- An attacker who holds this bundle is hindered, not stopped. Keep it private."
    else:
        yield "- It does not stop an attacker who holds this bundle or rebuilds its twin: no trunk is hardened."
    yield "- `builder evaluate` runs stronger attackers on test images. Run it before you rely on the guard."
