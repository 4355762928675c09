"""An evaluation's steps in order: clean images, the four attackers, the self-checks, the report."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from builder.attacks import Goal
from builder.attacks.adaptive import WhiteBox
from builder.compute import seeded
from builder.evaluation import report
from builder.evaluation.changes import UNFAMILIAR, corruptions
from builder.evaluation.contest import contest
from builder.evaluation.findings import ATTACKERS, Findings
from builder.evaluation.ledger import Arena
from builder.evaluation.plan import LARGE_IMAGE, PLANS, QUICK_WHEN_LARGE, Plan
from builder.evaluation.surrogate import train_surrogate
from builder.images import labels
from builder.images.augment import round_to
from builder.images.image_set import ImageSet, decode
from builder.images.sources import open_source
from builder.judging import Judged, judge
from builder.progress import note, track
from builder.statistics import share_of
from builder.subject.classifier import ChannelsLast
from sdk import Guard, GuardError
from sdk.backends.torch import resolve_device, unprofiled

MOST_VALUES = 2**29  # in all attacked images at all budgets: each attacker's best examples stay in memory
CORRUPTED_SHARE = 0.3  # of the clean images
UNFAMILIAR_IMAGES = 200


def evaluate(
    bundle: str | os.PathLike[str],
    *,
    data: Any,
    out: str | os.PathLike[str],
    masks: str | os.PathLike[str] | None = None,
    rival: str | os.PathLike[str] | None = None,
    eps: float | Sequence[float] | None = None,
    images: int | None = None,
    queries: int | None = None,
    attackers: Sequence[str] | None = None,
    effort: str | Plan = "default",
    seed: int = 0,
    device: str = "auto",
    public_key: Any = None,
) -> Findings:
    """Write report.html and report.json into `out`. The keywords are the command line's flags."""
    if isinstance(effort, str) and effort not in PLANS:
        raise GuardError(f"--effort takes {', '.join(PLANS)}, not {effort!r}.")
    plan = PLANS[effort] if isinstance(effort, str) else effort
    asked = {
        name: value
        for name, value in (("images", images), ("queries", queries), ("attackers", attackers))
        if value is not None
    }
    if attackers is not None and (not attackers or set(attackers) - ATTACKERS.keys()):
        raise GuardError(f"--attackers takes one or more of {', '.join(ATTACKERS)}.")
    place = resolve_device(device)
    guard = Guard.load(bundle, place, public_key=public_key, threads=torch.get_num_threads()).pin_first_pass()
    assert guard.bundle is not None
    manifest = guard.bundle.manifest
    is_large = effort == "quick" and math.prod(guard.contract.shape) > LARGE_IMAGE
    plan = replace(plan, **(QUICK_WHEN_LARGE if is_large else {}) | asked)  # type: ignore[arg-type]
    budgets = _budgets(eps, [factor * manifest.about.eps for factor in plan.budgets], guard.contract.levels)
    most = MOST_VALUES // (len(budgets) * math.prod(guard.contract.shape))
    if not 0 < plan.images <= most or plan.queries < 0:
        raise GuardError(f"At this image size --images must lie between 1 and {most}, and --queries be 0 or more.")
    source, parts = open_source(data), guard.differentiable().parts
    their_guard = None if rival is None else Guard.load(rival, place, public_key=public_key)
    if their_guard and (their_guard.contract, their_guard.classes) != (guard.contract, guard.classes):
        raise GuardError("The rival must be packed for the same classifier and images as the bundle.")
    Path(out).mkdir(0o700, parents=True, exist_ok=True)

    with seeded(seed), unprofiled():
        rows = torch.randperm(len(source))[: max(plan.clean_images, 2 * plan.images)].tolist()
        test = decode(source, guard.contract, place, rows=rows, masks=None if masks is None else Path(masks))
        clean = judge(guard, test.unit_batches())
        named = None if source.labels is None else [source.labels[row] for row in rows]
        test = replace(test, classes=clean.label if named is None else labels.to_indices(named, guard.classes))
        right = clean.label == test.classes
        findings = Findings(
            budgets=budgets,
            headline_budget=min(budgets, key=lambda budget: abs(budget - manifest.about.eps)),
            masked=masks is not None,
            model_labelled=source.labels is None,
            threshold=guard.threshold,
            promised_false_alarm_rate=guard.false_alarm_rate,
            effort=asdict(plan) | {"rival": rival is not None},
            false_alarms_of=guard.false_alarms_of,
            accuracy=share_of(right),
            false_alarms=share_of(clean.flagged),
            right_answers_lost=share_of(clean.flagged[right]),
            accuracy_of_passed=share_of(right[~clean.flagged]),
            false_alarms_by_class={
                guard.classes[index]: share_of(clean.flagged[test.classes == index])
                for index in np.unique(test.classes)
            },
        )
        _measure_corruptions(
            guard, test[: max(int(CORRUPTED_SHARE * plan.clean_images), 1)], manifest.about.eps, findings
        )

        attacked = test[right & ~clean.flagged][: plan.images]
        if not len(attacked):
            raise GuardError(
                "No test image is both correctly labelled and unflagged. Check that the data suits the bundle."
            )
        arena = Arena(
            guard, attacked.images(), Goal(attacked.labels(), mask=attacked.masks(), levels=guard.contract.levels)
        )
        classifier = ChannelsLast(parts.classifier, arena.images[:2])
        surrogate = None
        if "no_key" in plan.attackers:
            if their_guard is None:
                theirs = train_surrogate(classifier, manifest, test, plan.surrogate_samples, seed)
            else:
                theirs = their_guard.differentiable().parts
            surrogate = WhiteBox(classifier, theirs, -math.inf)
        headline = contest(WhiteBox(classifier, parts, guard.threshold), surrogate, arena, plan, findings)

    report.write(Path(out), findings, clean, headline, attacked.names)
    note(f"Wrote {Path(out, 'report.html')}")
    return findings


def _budgets(asked: float | Sequence[float] | None, usual: list[float], levels: int | None) -> list[float]:
    smallest = 1 / levels if levels else 1e-9
    if asked is None:
        return sorted({min(max(budget, smallest), 1.0) for budget in usual})
    budgets = sorted({asked} if isinstance(asked, int | float) else set(asked))
    if not budgets or budgets[0] < smallest - 1e-12 or budgets[-1] > 1:
        raise GuardError("Each --eps must lie between one pixel level and 1, as 8/255 does.")
    return budgets


def _measure_corruptions(guard: Guard, test: ImageSet, eps: float, findings: Findings) -> None:
    def changed(change: Callable[[Tensor], Tensor]) -> Judged:
        return judge(guard, (round_to(change(images), guard.contract.levels) for images in test.unit_batches()))

    for name, corrupt in track(list(corruptions(eps).items()), "Benign changes"):
        right = (seen := changed(corrupt)).label == test.classes
        findings.false_alarms_under[name] = share_of(seen.flagged)
        findings.right_answers_lost_under[name] = share_of(seen.flagged[right])
        findings.errors_under[name] = share_of(~right)
    test = test[:UNFAMILIAR_IMAGES]
    findings.unfamiliar_flagged = {name: share_of(changed(make).flagged) for name, make in UNFAMILIAR.items()}
