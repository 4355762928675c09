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


def contest(box: WhiteBox, surrogate: WhiteBox, arena: Arena, plan: Plan, findings: Findings) -> dict[str, Ledger]:
    """Fills in the findings, and returns each attacker's ledger at the headline budget."""
    arenas = dict.fromkeys(ATTACKERS, arena) | {"queries": arena[: plan.query_images if plan.queries else 0]}
    ledgers = {name: [Ledger(own, budget) for budget in findings.budgets] for name, own in arenas.items()}
    attackers.knows_classifier(box.classifier, ledgers["classifier"], beyond := Ledger(arena, 1.0))
    for ledger in track(ledgers["no_key"], "Attacker with an own twin"):
        attackers.has_own_twin(surrogate, ledger, plan)
    for ledger in track(ledgers["queries"] * bool(plan.queries), "Attacker with queries"):
        attackers.only_queries(ledger, plan.queries)
    leads = [attackers.holds_bundle(box, one, plan) for one in track(ledgers["bundle"], "Attacker with the bundle")]

    index, calibration = findings.budgets.index(findings.headline_budget), arena.guard.calibration
    headline = {name: by_budget[index] for name, by_budget in ledgers.items()}
    strongest, lead = headline["bundle"], leads[index]
    findings.rates = sorted(r for r in {*RATES, calibration.rate} if images_needed(r) <= len(calibration.counted))
    cuts = [threshold(calibration.counted, rate) for rate in findings.rates]
    cut_of_all = threshold(calibration.scores, calibration.rate)
    attackers.aims_at_other_thresholds(box, strongest, plan, lead, [*cuts, cut_of_all])

    def closest() -> Tensor:
        rows = strongest.open_rows()
        return rows[lead.bound[rows].argsort()[: plan.check_images]]

    note("Checking the evaluation itself")
    findings.checks = [
        checks.rises_with_budget(ledgers["bundle"]),
        checks.unbounded_always_wins(box, arena, plan),
        checks.never_weaker(strongest, [ledger for ledger in headline.values() if ledger is not strongest]),
        checks.more_steps_stop_helping(box, strongest, plan, closest()),
        checks.autoattack_finds_no_more(box, strongest, plan.steps, closest()),
    ]
    _share_examples(ledgers)
    _count(ledgers, headline, beyond, findings)
    findings.evasion_by_rate = {name: [_under(one, cut) for cut in cuts] for name, one in headline.items()}
    findings.evasion_counting_all = {name: _under(one, cut_of_all) for name, one in headline.items()}
    return headline


def _share_examples(ledgers: Ledgers) -> None:
    """An attacker can always use a smaller budget, and use less than they know."""
    for step in range(len(ledgers["bundle"])):
        for name, sources in (("no_key", ["classifier"]), ("bundle", ["no_key", "queries"])):
            for source in sources:
                ledgers[name][step].absorb("a weaker attacker's example", ledgers[source][step])
        for by_budget in ledgers.values():
            if step + 1 < len(by_budget):
                by_budget[step + 1].absorb("a smaller budget's example", by_budget[step])


def _count(ledgers: Ledgers, headline: dict[str, Ledger], beyond: Ledger, findings: Findings) -> None:
    findings.evasion[UNGUARDED] = [share_of(ledger.fooled) for ledger in ledgers["bundle"]]
    for name, by_budget in ledgers.items():
        findings.evasion[name] = [share_of(ledger.evaded) for ledger in by_budget]
        findings.wins_by_attack[name] = headline[name].wins
    won = beyond.fooled & False
    for ledger in ledgers["classifier"]:
        for kind in ATTACKS.values():
            won |= kind.in_papers and ledger.tried[kind.name][1]
        findings.evasion_by_papers_attacks.append(share_of(won))
    findings.evasion_by_any_attack = share_of(headline["classifier"].evaded | beyond.evaded)
    findings.within_budget, findings.beyond_budget = map(_outcomes, (headline["classifier"], beyond))


def _outcomes(ledger: Ledger) -> dict[str, Outcome]:
    tried = ((name, masks) for name, masks in ledger.tried.items() if name in ATTACKS)
    return {name: Outcome(share_of(fooled), share_of(~passed[fooled])) for name, (fooled, passed) in tried}


def _under(ledger: Ledger, cut: float) -> Share:
    return share_of(ledger.scores <= cut)
