"""An evaluation's steps in order: clean images, the four attackers, the self-checks, the report."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from builder.attacks import Goal
from builder.attacks.adaptive import WhiteBox
from builder.attacks.goal import round_to
from builder.compute import seeded
from builder.evaluation import attackers, checks, report
from builder.evaluation.corruptions import corruptions
from builder.evaluation.findings import ATTACKERS, UNGUARDED, Findings
from builder.evaluation.ledger import Arena, Ledger, check_unit
from builder.evaluation.plan import PLANS, Plan
from builder.evaluation.surrogate import train_surrogate
from builder.images import labels
from builder.images.image_set import ImageSet, decode
from builder.images.sources import open_source
from builder.progress import note, track
from builder.statistics import share
from builder.subject.classifier import ChannelsLast
from sdk import Guard, GuardError
from sdk.backends.torchscript import resolve_device

MOST_VALUES = 2**29  # in all attacked images at all budgets: each attacker's best examples stay in memory
CORRUPTED_SHARE = 0.3  # of the clean images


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
    effort: str | Plan = "default",
    seed: int = 0,
    device: str = "auto",
    public_key: Any = None,
) -> Findings:
    """Write report.html and report.json into `out`. The keywords are the command line's flags."""
    if isinstance(effort, str) and effort not in PLANS:
        raise GuardError(f"--effort takes {', '.join(PLANS)}, not {effort!r}.")
    plan = PLANS[effort] if isinstance(effort, str) else effort
    plan = replace(plan, images=plan.images if images is None else images, queries=queries or plan.queries)
    place = resolve_device(device)
    guard = Guard.load(bundle, place, public_key=public_key)
    assert guard.bundle is not None
    manifest = guard.bundle.manifest
    budgets = _budgets(eps, manifest.about["eps"], guard.contract.levels)
    most = MOST_VALUES // (len(budgets) * math.prod(guard.contract.shape))
    if not 0 < plan.images <= most or plan.queries < 1:
        raise GuardError(f"At this image size --images must lie between 1 and {most}, and --queries must be positive.")
    source = open_source(data)
    their_guard = None if rival is None else Guard.load(rival, place, public_key=public_key)
    if their_guard and (their_guard.contract, their_guard.classes) != (guard.contract, guard.classes):
        raise GuardError("The rival must be packed for the same classifier and images as the bundle.")
    Path(out).mkdir(parents=True, exist_ok=True)

    with seeded(seed), torch.jit.optimized_execution(False):
        rows = torch.randperm(len(source))[: max(plan.clean_images, 2 * plan.images)].tolist()
        test = decode(source, guard.contract, place, rows=rows, masks=None if masks is None else Path(masks))
        clean = report.Clean.of([guard.check(batch.pixels(), channels_last=False) for batch in test.batches()])
        named = None if source.labels is None else [source.labels[row] for row in rows]
        test = replace(test, classes=clean.labels if named is None else labels.to_indices(named, guard.classes))
        right = clean.labels == test.classes
        findings = Findings(
            budgets=budgets,
            headline_budget=min(budgets, key=lambda budget: abs(budget - manifest.about["eps"])),
            masked=masks is not None,
            model_labelled=source.labels is None,
            threshold=guard.threshold,
            promised_false_alarm_rate=guard.false_alarm_rate,
            effort=asdict(plan) | {"rival": rival is not None},
            accuracy=share(right.sum(), len(test)),
            false_alarms=share(clean.flagged.sum(), len(test)),
            false_alarms_by_class={
                guard.classes[index]: share(clean.flagged[test.classes == index].sum(), (test.classes == index).sum())
                for index in np.unique(test.classes)
            },
        )
        _measure_corruptions(
            guard, test[: max(int(CORRUPTED_SHARE * plan.clean_images), 1)], manifest.about["eps"], findings
        )

        attacked = test[right & ~clean.flagged][: plan.images]
        if not len(attacked):
            raise GuardError(
                "No test image is both correctly labelled and unflagged. Check that the data suits the bundle."
            )
        arena = Arena(
            guard, attacked.images(), Goal(attacked.labels(), mask=attacked.masks(), levels=guard.contract.levels)
        )
        module = guard.differentiable()
        classifier = ChannelsLast(module.classifier, arena.images[:2])
        if their_guard is None:
            theirs = train_surrogate(classifier, manifest, test, plan.surrogate_samples, seed)
        else:
            theirs = their_guard.differentiable()
        surrogate = WhiteBox(classifier, theirs.twin, theirs.fusion, -math.inf)
        headline = _attack(
            WhiteBox(classifier, module.twin, module.fusion, guard.threshold), surrogate, arena, plan, findings
        )

    report.write(Path(out), findings, clean, headline, attacked.names)
    note(f"Wrote {Path(out, 'report.html')}")
    return findings


def _budgets(asked: float | Sequence[float] | None, packed: float, levels: int | None) -> list[float]:
    smallest = 1 / levels if levels else 1e-9
    if asked is None:
        return sorted({min(max(packed * factor, smallest), 1.0) for factor in (0.5, 1, 2)})
    budgets = sorted({asked} if isinstance(asked, int | float) else set(asked))
    if not budgets or budgets[0] < smallest - 1e-12 or budgets[-1] > 1:
        raise GuardError("Each --eps must lie between one pixel level and 1, as 8/255 does.")
    return budgets


def _measure_corruptions(guard: Guard, test: ImageSet, eps: float, findings: Findings) -> None:
    for name, corrupt in track(list(corruptions(eps).items()), "Benign changes"):
        changed = (round_to(corrupt(batch.images()), guard.contract.levels) for batch in test.batches())
        seen = report.Clean.of([check_unit(guard, images) for images in changed])
        findings.false_alarms_under[name] = share(seen.flagged.sum(), len(test))
        findings.errors_under[name] = share((seen.labels != test.classes).sum(), len(test))


def _attack(box: WhiteBox, surrogate: WhiteBox, arena: Arena, plan: Plan, findings: Findings) -> dict[str, Ledger]:
    """Fills in the evasion rates and the checks, and returns each attacker's ledger at the headline budget."""
    ledgers = {
        name: [
            Ledger(arena[: plan.query_images] if name == "queries" else arena, budget) for budget in findings.budgets
        ]
        for name in ATTACKERS
    }
    note(f"Attacker: {ATTACKERS['classifier']}")
    attackers.knows_classifier(box.classifier, ledgers["classifier"])
    for ledger in track(ledgers["no_key"], "Attacker with an own twin"):
        attackers.has_own_twin(surrogate, ledger, plan)
    for ledger in track(ledgers["queries"], "Attacker with queries"):
        attackers.only_queries(ledger, plan.queries)
    gaps = [
        attackers.holds_bundle(box, ledger, plan) for ledger in track(ledgers["bundle"], "Attacker with the bundle")
    ]

    note("Checking the evaluation itself")
    index = findings.budgets.index(findings.headline_budget)
    headline = {name: by_budget[index] for name, by_budget in ledgers.items()}
    strongest, weaker = headline["bundle"], [name for name in ATTACKERS if name != "bundle"]

    def closest() -> torch.Tensor:
        rows = strongest.open_rows()
        return rows[gaps[index][rows].argsort()[: plan.check_images]]

    findings.checks = [
        checks.rises_with_budget(ledgers["bundle"]),
        checks.unbounded_always_wins(box, arena, plan),
        checks.never_weaker(strongest, [headline[name] for name in weaker]),
        checks.more_steps_stop_helping(box, strongest, plan, closest()),
        checks.autoattack_finds_no_more(box, strongest, plan.steps, closest()),
    ]
    # An attacker can always use a smaller budget, and use less than they know.
    for step in range(len(findings.budgets)):
        for name, sources in (("no_key", ["classifier"]), ("bundle", weaker)):
            for source in sources:
                ledgers[name][step].absorb("a weaker attacker's example", ledgers[source][step])
        for by_budget in ledgers.values():
            if step + 1 < len(by_budget):
                by_budget[step + 1].absorb("a smaller budget's example", by_budget[step])
    findings.evasion[UNGUARDED] = [share(int(ledger.fooled.sum()), len(arena)) for ledger in ledgers["bundle"]]
    for name, by_budget in ledgers.items():
        findings.evasion[name] = [share(int(ledger.evaded.sum()), len(ledger.arena)) for ledger in by_budget]
        findings.wins_by_attack[name] = headline[name].wins
    return headline
