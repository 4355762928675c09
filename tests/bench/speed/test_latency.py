import json
import xml.etree.ElementTree

from bench import cli


def test_latency_reports_every_column(bundle, tmp_path):
    arguments = [
        "latency",
        str(bundle),
        "--batches",
        "2",
        "--backends",
        "onnx",
        "--seconds",
        "0.02",
        "--out",
        str(tmp_path),
    ]
    assert cli.main(arguments) == 0
    rows = {row["name"]: row for row in json.loads((tmp_path / "latency.json").read_text())["rows"]}
    assert {"bare, traced", "guard, onnx fp32", "bare, onnx fp32"} <= set(rows)
    assert {"p50_ms", "p99_ms", "speed_up", "overhead_percent", "peak_mib"} <= set(rows["guard, onnx fp32"])
    assert xml.etree.ElementTree.parse(tmp_path / "latency.svg").getroot().tag.endswith("svg")
