import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from conftest import write_folder
from selenium import webdriver
from selenium.webdriver.common.by import By

import builder
from builder.attacks import Goal
from builder.attacks.adaptive import WhiteBox
from builder.compute import seeded
from builder.evaluation import checks
from builder.evaluation.ledger import Arena, Ledger
from builder.evaluation.plan import Plan
from sdk import GuardError
from sdk.backends.torch import unprofiled
from sdk.bundle import Bundle

PLAN = Plan(images=24, clean_images=150, transfer_steps=15, queries=60, check_images=3, surrogate_samples=2000)
MARKUP = "<img src=x onerror=\"document.title='run'\">$\\frac"


@pytest.fixture(scope="module")
def evaluated(bundle, splits, tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("evaluation"), [f"{digit} {MARKUP}" for digit in range(10)]
    renamed = shutil.copytree(bundle, folder / "bundle")
    (renamed / "manifest.json").write_bytes(replace(Bundle.open(bundle).manifest, classes=names).to_bytes())
    data = write_folder(folder / "data", *splits["test"], names)
    found = builder.evaluate(
        renamed, data=data, out=folder, effort=PLAN, eps=[4 / 255, 24 / 255, 64 / 255], device="cpu"
    )
    return found, folder


def test_the_evaluation_passes_its_own_checks(evaluated):
    found, folder = evaluated
    *others, more_steps, autoattack = found.checks
    assert len(others) == 3 and [check for check in (*others, autoattack) if not check.passed] == []
    assert int(more_steps.detail.split()[4]) <= 1  # one borderline image of 24 can turn on a CPU's rounding
    wins = {name: [share.count for share in shares] for name, shares in found.evasion.items()}
    assert wins["bundle"][0] < wins["bundle"][2] and wins["classifier"][1] < wins["unguarded"][1]
    assert json.loads((folder / "report.json").read_text())["evasion"]["bundle"][2]["count"] == wins["bundle"][2]


def test_the_referee_enforces_the_budget_and_the_mask(guard, splits):
    images, labels = splits["test"][0][:20] / 255, splits["test"][1][:20]
    others, mask = images.roll(1, 0), torch.ones_like(images, dtype=torch.bool)
    mask[::2, :, 6:9] = False
    tight, loose = (Ledger(Arena(guard, images, Goal(labels, mask=mask)), eps) for eps in (1 / 255, 1.0))
    tight.offer("another image", others)
    assert loose.offer("another image", others) > 0
    assert (tight.examples - images).abs().max() < 1.01 / 255
    assert torch.equal(loose.examples[~mask], images[~mask])
    verdict = guard.check(loose.examples)
    assert torch.equal(loose.evaded, (verdict.label != labels) & ~verdict.flagged)


def test_a_rival_with_the_same_key_is_as_good_as_the_bundle(bundle, test_folder, tmp_path):
    plan = replace(PLAN, images=8, steps=15, check_images=1)
    found = builder.evaluate(
        bundle,
        data=test_folder,
        rival=bundle,
        out=tmp_path,
        effort=plan,
        eps=0.4,
        queries=0,
        attackers=["no_key", "queries", "bundle"],
        device="cpu",
    )
    assert found.headline("queries").total == found.headline("classifier").total == 0
    assert found.headline("no_key").count >= found.headline("bundle").count - 1 >= 4


def test_a_budget_in_pixel_levels_is_refused(bundle, test_folder, tmp_path):
    with pytest.raises(GuardError, match="8/255"):
        builder.evaluate(bundle, data=test_folder, out=tmp_path, eps=8)


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and chromedriver")
def test_the_page_in_a_browser(evaluated):
    found, folder = evaluated
    options = webdriver.ChromeOptions()
    flags = "headless disable-gpu disable-quic no-first-run disable-sync"
    flags += " disable-background-networking disable-component-update"
    for flag in flags.split() + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.set_window_size(500, 800)
        browser.get((folder / "report.html").as_uri())
        assert browser.title == "advguard evaluation"
        assert str(found.headline("bundle")) in browser.find_element(By.ID, "summary").text
        assert MARKUP in browser.find_element(By.ID, "classes").text
        assert MARKUP in browser.find_element(By.TAG_NAME, "figcaption").text
        images = browser.execute_script("return [...document.images].map(i => [i.src.slice(0, 5), i.naturalWidth > 0])")
        assert len(images) > 4 and all(image == ["data:", True] for image in images)
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        assert browser.get_log("browser") == []


def test_the_report_tells_the_price_the_gain_and_each_attack(evaluated):
    found, folder = evaluated
    assert found.right_answers_lost.total == found.accuracy.count
    assert found.accuracy_of_passed.count == found.accuracy.count - found.right_answers_lost.count
    assert {"PGD under noise", "PGD through JPEG", "smooth PGD"} <= found.within_budget.keys()
    assert {"scatterers", "sticker", "made from noise"} <= found.beyond_budget.keys()
    assert found.beyond_budget["made from noise"].caught.value == found.unfamiliar_flagged["Blank frames"].value == 1
    curve = [share.count for share in found.evasion_by_rate["bundle"]]
    assert curve == sorted(curve, reverse=True) and curve[0] > curve[-1]
    assert curve[found.rates.index(0.05)] == found.headline("bundle").count
    assert all((folder / name).stat().st_mode & 0o077 == 0 for name in ("report.html", "report.json"))


@pytest.fixture
def arena(guard, splits):
    images, labels = (part[:30] for part in splits["test"])
    verdict = guard.check(images)
    return Arena(guard, images / 255, Goal(labels))[((verdict.label == labels) & ~verdict.flagged).nonzero()[:6, 0]]


def test_each_self_check_fails_on_an_attacker_who_gives_up_early(arena, guard):
    parts = guard.differentiable().parts
    box, rows = WhiteBox(parts.classifier, parts, guard.threshold), torch.arange(3)
    with seeded(0), unprofiled():
        assert (
            checks.more_steps_stop_helping(box, won := Ledger(arena, 0.4), replace(PLAN, steps=20), rows).passed
            is False
        )
        assert checks.autoattack_finds_no_more(box, Ledger(arena, 0.6), 60, rows).passed is False
        assert checks.unbounded_always_wins(box, arena, replace(PLAN, steps=1)).passed is False
    assert checks.never_weaker(Ledger(arena, 0.4), [won]).passed is False
    assert checks.rises_with_budget([won, Ledger(arena, 0.5)]).passed is False
    assert checks.rises_with_budget([Ledger(arena, 0.1), won]).passed is True


def test_no_self_check_passes_on_nothing(arena):
    ledger, none = Ledger(arena, 0.1), torch.arange(0)
    assert checks.more_steps_stop_helping(None, ledger, PLAN, none).passed is None
    assert checks.autoattack_finds_no_more(None, ledger, 1, none).passed is None
    assert checks.rises_with_budget([ledger]).passed is checks.rises_with_budget([ledger, ledger]).passed is None
