import json
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.numpy
from conftest import HAS_TORCHSCRIPT, KEY, command, reseal
from hypothesis import given
from hypothesis import strategies as st

from sdk import Guard, GuardError
from sdk.bundle import MAX_MANIFEST_BYTES, Bundle
from sdk.manifest import FORMAT_VERSION, Manifest

FILES = ["manifest.json", "twin.pt2", "weights.safetensors", "guard-fp32.onnx", "detector.onnx", "probes.safetensors"]
FILES += ["graph.pt"] * HAS_TORCHSCRIPT


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b".", len(content) // 2) + 1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [Path.unlink, flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-9])])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_named(bundle_copy, name, damage):
    damage(bundle_copy / name)
    with pytest.raises(GuardError, match=re.escape(name)):
        Guard.load(bundle_copy)


def test_a_file_swapped_after_loading_is_caught(bundle_copy):
    guard = Guard.load(bundle_copy, backend="onnx")
    flip_a_bit(bundle_copy / (name := "graph.pt" if HAS_TORCHSCRIPT else "twin.pt2"))
    with pytest.raises(GuardError, match=re.escape(name)):
        guard.differentiable()


def test_a_newer_format_and_a_huge_manifest_are_refused(bundle_copy):
    path = bundle_copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(GuardError, match="newer"):
        Guard.load(bundle_copy)
    path.write_bytes(b" " * (MAX_MANIFEST_BYTES + 1))
    with pytest.raises(GuardError, match="too large"):
        Guard.load(bundle_copy)


@pytest.mark.parametrize("name", ["../graph.pt", "/etc/hostname.txt", "a/b.pt", "..", "C:x.pt", "a\\b.pt"])
def test_names_cannot_leave_the_bundle(guard, name):
    manifest = replace(guard.bundle.manifest, files={name: {"sha256": "", "bytes": 1}})
    with pytest.raises(GuardError, match="inside the bundle"):
        Manifest.from_bytes(manifest.to_bytes())


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
)


@given(st.data())
def test_any_change_to_the_manifest_is_a_guard_error(guard, data):
    content = json.loads(guard.bundle.manifest.to_bytes())
    key = data.draw(st.sampled_from(sorted(content)))
    changed = content | {key: data.draw(JSON.filter(lambda value: value != content[key]))}
    for text in (json.dumps(changed).encode(), json.dumps(changed[key]).encode(), data.draw(st.binary())):
        with pytest.raises(GuardError, match=r"manifest\.json"):
            Manifest.from_bytes(text)


def test_probes_catch_a_runtime_that_computes_something_else(bundle_copy, guard):
    stored = safetensors.numpy.load_file(bundle_copy / "probes.safetensors")
    safetensors.numpy.save_file(
        stored | {"fp32.logits": stored["fp32.logits"] * 1.1}, bundle_copy / "probes.safetensors"
    )
    reseal(bundle_copy)
    with pytest.raises(GuardError, match="does not reproduce"):
        Guard.load(bundle_copy)


def test_signatures(tiny_pack, bundle, tmp_path, monkeypatch):
    for name in ("ours", "theirs"):
        assert command("keygen", tmp_path / name)[0] == 0
    assert (tmp_path / "ours").stat().st_mode & 0o077 == 0
    assert "never overwritten" in command("keygen", tmp_path / "ours")[2]
    _, signed = tiny_pack(sign=tmp_path / "ours")
    public = tmp_path / "ours.pub"
    for form in (public, str(public), public.read_bytes(), public.read_text()):
        assert len(Guard.load(signed, public_key=form).classes) == 10

    monkeypatch.setattr(Manifest, "from_bytes", lambda _: pytest.fail("parsed before the signature was checked"))
    with pytest.raises(GuardError, match="signature"):
        Guard.load(signed, public_key=tmp_path / "theirs.pub")
    with pytest.raises(GuardError, match="not signed"):
        Guard.load(bundle, public_key=public)
    with pytest.raises(GuardError, match="public key"):
        Guard.load(signed, public_key="")
    flip_a_bit(signed / "manifest.json")
    with pytest.raises(GuardError, match="signature"):
        Guard.load(signed, public_key=public)


def test_a_bundle_holds_no_key_no_path_and_no_users_image(bundle, splits):
    for path in bundle.glob("*.pt*"):
        with zipfile.ZipFile(path) as graph:
            stored = [entry for entry in graph.infolist() if "/data/" in entry.filename]
            assert sum(entry.file_size for entry in stored if not entry.filename.endswith(".json")) == 0
    content = b"".join(path.read_bytes() for path in bundle.iterdir())
    assert KEY.encode() not in content and str(Path(__file__).parents[2]).encode() not in content
    assert b"site-packages" not in content
    probes = safetensors.numpy.load_file(bundle / "probes.safetensors")["images"]
    assert not any((split[0].numpy() == probe).all((1, 2, 3)).any() for split in splits.values() for probe in probes)
    assert bundle.stat().st_mode & 0o077 == 0
    assert {path.name for path in bundle.iterdir()} == {"manifest.json", *Bundle.open(bundle).manifest.files}
