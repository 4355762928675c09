from dataclasses import replace

from builder.judgement import judgement
from builder.summary import Summary


def test_the_summary_ends_with_what_is_stopped_and_what_is_not(guard):
    high, low = guard.threshold + 1, guard.threshold - 1
    scores = {"PGD": [high] * 30, "PGD through JPEG": [low] * 4 + [high] * 16, "CW": [high] * 2, "patch": [low]}
    about = replace(guard.bundle.manifest.about, attack_scores=scores, twin_eps=0.0, twin_accuracy=0.2)
    manifest = replace(guard.bundle.manifest, about=about)
    text = "\n".join(judgement(manifest))
    assert str(Summary(manifest)).endswith(text)
    assert "these attacks: PGD. It caught 30 of 30." in text
    assert "against: PGD through JPEG (4 of 20 passed), patch (1 of 1 passed)." in text
    assert "to judge: CW." in text and "does not stop an attacker who holds" in text and "--pretrained-twin" in text


def test_the_trial_holds_the_disguised_attacks(guard):
    assert {"smooth PGD", "PGD under noise", "PGD through JPEG"} <= guard.bundle.manifest.about.attack_scores.keys()
