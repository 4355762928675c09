"""The four attackers against the guard, the self-checks, and the count of what got through.

Each image counts once in every share, so the intervals are over source images.
"""

from torch import Tensor

from builder.attacks import ATTACKS
from builder.attacks.adaptive import WhiteBox
from builder.evaluation import attackers, checks
from builder.evaluation.findings import ATTACKERS, UNGUARDED, Findings, Outcome
from builder.evaluation.ledger import Arena, Ledger
from builder.evaluation.plan import Plan
from builder.progress import note, track
from builder.statistics import Share, share_of
from sdk.calibration import images_needed, threshold

RATES = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2)

Ledgers = dict[str, list[Ledger]]  # by attacker, one per budget


def contest(
    box: WhiteBox, surrogate: WhiteBox | None, arena: Arena, plan: Plan, findings: Findings
) -> dict[str, Ledger]:
    """Fills in the findings, and returns each attacker's ledger at the headline budget.

    An attacker that the plan leaves out gets no images.
    """
    sizes = dict.fromkeys(ATTACKERS, len(arena)) | {"queries": plan.query_images * bool(plan.queries)}
    arenas = {name: arena[: size * (name in plan.attackers)] for name, size in sizes.items()}
    ledgers = {name: [Ledger(own, budget) for budget in findings.budgets] for name, own in arenas.items()}
    index, calibration = findings.budgets.index(findings.headline_budget), arena.guard.calibration
    headline = {name: by_budget[index] for name, by_budget in ledgers.items()}
    findings.rates = sorted(r for r in {*RATES, calibration.rate} if images_needed(r) <= len(calibration.counted))
    cuts = [threshold(calibration.counted, rate) for rate in findings.rates]
    cut_of_all = threshold(calibration.scores, calibration.rate)

    beyond = Ledger(arenas["classifier"], 1.0)
    if len(arenas["classifier"]):
        attackers.knows_classifier(box.classifier, ledgers["classifier"], beyond)
    if surrogate is not None:
        for ledger in track(ledgers["no_key"], "Attacker with an own twin"):
            attackers.has_own_twin(surrogate, ledger, plan)
    if len(arenas["queries"]):
        for ledger in ledgers["queries"]:
            attackers.only_queries(ledger, plan.queries)
    if len(arenas["bundle"]):
        leads = [attackers.holds_bundle(box, one, plan) for one in track(ledgers["bundle"], "Attacker with the bundle")]
        attackers.aims_at_other_thresholds(box, headline["bundle"], plan, leads[index], [*cuts, cut_of_all])
        findings.checks = _check(box, ledgers["bundle"], headline, leads[index].bound, plan)

    _share_examples(ledgers)
    _count(ledgers, headline, beyond, findings)
    findings.evasion_by_rate = {name: [_under(one, cut) for cut in cuts] for name, one in headline.items()}
    findings.evasion_counting_all = {name: _under(one, cut_of_all) for name, one in headline.items()}
    return headline


def _check(
    box: WhiteBox, by_budget: list[Ledger], headline: dict[str, Ledger], bound: Tensor, plan: Plan
) -> list[checks.Check]:
    """`bound` is each image's lowest score with dictated logits, which tells the images that came closest."""
    note("Checking the evaluation itself")
    strongest = headline["bundle"]

    def closest() -> Tensor:
        rows = strongest.open_rows()
        return rows[bound[rows].argsort()[: plan.check_images]]

    return [
        checks.rises_with_budget(by_budget),
        checks.unbounded_always_wins(box, strongest.arena, plan),
        checks.never_weaker(strongest, [one for one in headline.values() if one is not strongest and len(one.arena)]),
        checks.more_steps_stop_helping(box, strongest, plan, closest()),
        checks.autoattack_finds_no_more(box, strongest, plan.steps, closest()),
    ]


def _share_examples(ledgers: Ledgers) -> None:
    """An attacker can always use a smaller budget, and use less than they know."""
    for step in range(len(ledgers["bundle"])):
        for name, sources in (("no_key", ["classifier"]), ("bundle", ["classifier", "no_key", "queries"])):
            for source in sources:
                ledgers[name][step].absorb("a weaker attacker's example", ledgers[source][step])
        for by_budget in ledgers.values():
            if step + 1 < len(by_budget):
                by_budget[step + 1].absorb("a smaller budget's example", by_budget[step])


def _count(ledgers: Ledgers, headline: dict[str, Ledger], beyond: Ledger, findings: Findings) -> None:
    findings.evasion[UNGUARDED] = [share_of(ledger.fooled) for ledger in ledgers["classifier"]]
    for name, by_budget in ledgers.items():
        findings.evasion[name] = [share_of(ledger.evaded) for ledger in by_budget]
        findings.wins_by_attack[name] = headline[name].wins
    won = beyond.fooled & False
    for ledger in ledgers["classifier"]:
        for name, (_, passed) in ledger.tried.items():
            won |= name in ATTACKS and ATTACKS[name].in_papers and passed
        findings.evasion_by_papers_attacks.append(share_of(won))
    findings.evasion_by_any_attack = share_of(headline["classifier"].evaded | beyond.evaded)
    findings.within_budget, findings.beyond_budget = map(_outcomes, (headline["classifier"], beyond))


def _outcomes(ledger: Ledger) -> dict[str, Outcome]:
    tried = ((name, masks) for name, masks in ledger.tried.items() if name in ATTACKS)
    return {name: Outcome(share_of(fooled), share_of(~passed[fooled])) for name, (fooled, passed) in tried}


def _under(ledger: Ledger, cut: float) -> Share:
    return share_of(ledger.scores <= cut)
