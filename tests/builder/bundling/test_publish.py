import json
from pathlib import Path

import pytest

from builder.bundling.publish import publishing
from sdk import Guard, GuardError


def test_a_users_files_are_never_replaced(tiny_pack, bundle_copy):
    (bundle_copy / "notes.txt").write_text("mine")
    with pytest.raises(GuardError, match=r"notes\.txt"):
        tiny_pack(out=bundle_copy)
    with pytest.raises(GuardError, match="Cannot write"):
        tiny_pack(out=bundle_copy / "notes.txt" / "bundle")
    assert (bundle_copy / "notes.txt").read_text() == "mine"


def test_another_tools_manifest_makes_no_bundle(tmp_path):
    (tmp_path / "run.csv").write_text("a week of measurements")
    (tmp_path / "manifest.json").write_text(json.dumps({"calibration": {}, "files": {"run.csv": {}}}))
    with pytest.raises(GuardError, match="not part of a bundle"), publishing(tmp_path):
        pass
    assert (tmp_path / "run.csv").exists()


def test_a_second_writer_is_refused_and_disturbs_nothing(tmp_path):
    with publishing(tmp_path / "out") as staging:
        (staging / "first").touch()
        with pytest.raises(GuardError, match="Another command"), publishing(tmp_path / "out"):
            pass
    assert [path.relative_to(tmp_path).as_posix() for path in sorted(tmp_path.rglob("*"))] == ["out", "out/first"]


def test_the_old_bundle_opens_between_the_two_renames(bundle_copy, guard, monkeypatch):
    rename, thresholds = Path.rename, []

    def watched(source, target):
        rename(source, target)
        if not bundle_copy.exists():
            thresholds.append(Guard.load(bundle_copy, backend="onnx").threshold)

    monkeypatch.setattr(Path, "rename", watched)
    with publishing(bundle_copy):
        pass
    assert thresholds == [guard.threshold]
