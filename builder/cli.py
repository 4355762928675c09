"""The command line. Each command imports what it needs, so `check` starts fast and runs without torch."""

import argparse
import io
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import builder
from builder import options
from builder.text import printable
from sdk.calibration import COUNTED
from sdk.contract import INTERPOLATIONS, MAGNITUDES
from sdk.errors import GuardError

FAILED = 2  # 1 is kept for `check`, where it means flagged


def main(arguments: Sequence[str] | None = None) -> int:
    values = vars(_parser().parse_args(arguments))
    return run(lambda: values.pop("run")(**values))


def run(command: Callable[[], int | None]) -> int:
    """The command's exit status, with refusals printed as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no reason to stop
    try:
        return command() or 0
    except (GuardError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
    except ModuleNotFoundError as error:
        print(f"error: this command needs {error.name}. Install advguard[builder].", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python's own status for a crash is 1
        traceback.print_exc()
    return FAILED


def number(text: str) -> float:
    """0.03, 8/255 or 3%."""
    try:
        return float(Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except ZeroDivisionError as error:
        raise ValueError(text) from error


def numbers(text: str) -> tuple[float, ...]:
    return tuple(number(part) for part in text.split(","))


def pair(text: str) -> tuple[float, float]:
    low, high = numbers(text)
    return low, high


def size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().replace(",", "x").partition("x")
    return int(height), int(width or height)


def resize(text: str) -> int | tuple[int, int]:
    return int(text) if text.isdecimal() else size(text)


def words(text: str) -> list[str]:
    return [] if text == "none" else [word.strip() for word in text.split(",")]


def class_names(text: str) -> list[str]:
    """A list with commas, or a .txt file with one name a line."""
    if not text.lower().endswith(".txt"):
        return words(text)
    try:
        return [line.strip() for line in Path(text).read_text("utf-8-sig").splitlines() if line.strip()]
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("advguard", description="Build, test and run adversarial-example guards.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., Any], text: str, bundle: bool = True) -> Callable[..., Any]:
        sub = commands.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS)
        sub.set_defaults(run=run)
        if bundle:
            sub.add_argument("bundle", type=Path)
            sub.add_argument("--public-key", type=Path, help="open the bundle only if this key's owner signed it")
        return sub.add_argument

    counting = {"choices": COUNTED, "help": "what the promise counts: the right answers, or all clean images"}
    add = command("pack", _printing("pack"), "Train and calibrate a guard for a classifier.", bundle=False)
    add("--model", required=True, help="torchvision:NAME, timm:NAME, file.py:factory, module:factory, .pt or .pt2")
    add("--weights", type=Path, help="a checkpoint for the model")
    add("--weights-key", help="which set of weights, in a checkpoint with several")
    add("--train", help="images for the twin; without them the holdout is split")
    add("--holdout", required=True, help="images that the classifier never trained on: a folder or an .npz")
    add("--out", required=True, help="the bundle folder")
    add("--mean", type=numbers, help="the classifier's normalisation, as 0.485,0.456,0.406")
    add("--std", type=numbers)
    add("--size", type=size, help="SIDE or HEIGHTxWIDTH (default: the first image's)")
    add("--resize", type=resize, help="before the centre crop to --size: the shorter SIDE, or HEIGHTxWIDTH")
    add("--interpolation", choices=INTERPOLATIONS, help="of the resize (default bilinear, or a timm model's own)")
    add("--grey", choices=["before", "after"], help="turn colour files grey, before or after the resize")
    add("--bgr", action="store_true", help="the classifier takes blue first; your images stay RGB")
    add("--magnitude", choices=MAGNITUDES, help="how complex radar data becomes pixels (default linear)")
    add("--fit", choices=["crop", "resize"], help="for files of another size (default with --size: resize)")
    add("--range", type=pair, help="LOW,HIGH: the pixel values that the classifier sees as 0 and 1")
    add("--classes", type=class_names, help="names in the order of the outputs: a,b,c or a .txt file")
    add("--masks", type=Path, help="one image per sample, non-zero where an attacker can act")
    add("--false-alarm-rate", type=number, help="default 0.05")
    add("--false-alarms-of", **counting)
    add("--eps", type=number, help="the attack budget to prepare for (default 4/255 for photographs, else 8/255)")
    add("--fed", choices=options.FED_CHOICES, help="which network FED tunes (default twin)")
    add("--max-accuracy-drop", type=number, help="for --fed classifier (default 0.01)")
    add("--min-accuracy", type=number, help="the lowest plausible holdout accuracy")
    add("--transform", choices=options.TRANSFORMS, help="the twin's keyed transform (default none)")
    add("--no-harden", dest="harden", action="store_false", help="skip the twin's adversarial training")
    add("--pretrained-twin", help="what its trunks start from: timm:NAME, a file, two of those, or none")
    add("--twin-from", type=Path, help="a bundle whose twin to keep, for a retrained classifier")
    add("--families", type=words, help=f"attack families to learn (default {','.join(options.FAMILIES)})")
    add("--precisions", type=words, help="reduced precisions to try (default fp16,bf16,int8), or none")
    add("--effort", choices=list(options.EFFORTS))
    add("--key-file", type=Path, help="the twin's secret key (default: a random one)")
    add("--sign", type=Path, help="a private key from `keygen`")
    add("--seed", type=int)
    add("--device", help="auto, cpu or cuda")
    add("--work-dir", type=Path, help="keep finished stages here, for later packs too")

    add = command("demo", _demo, "Train, pack and attack a small classifier on embedded digits.", bundle=False)
    add("--out", type=Path, help="keep the bundle in this folder")

    add = command("evaluate", _printing("evaluate"), "Attack a bundle and write a report.")
    add("--data", required=True, help="images that neither the classifier nor the bundle was made from")
    add("--out", required=True, help="the report folder")
    add("--masks", type=Path, help="confine every attack to these regions")
    add("--rival", type=Path, help="a bundle packed with another key, for the attacker who lacks yours")
    add("--eps", type=numbers, help="budgets, as 2/255,8/255 (default: around the bundle's)")
    add("--images", type=int, help="how many images to attack")
    add("--attackers", type=words, help="some of classifier,no_key,queries,bundle (default: all)")
    add("--queries", type=int, help="the query budget of the attacker who can only call check; 0 skips them")
    add("--effort", choices=list(options.EFFORTS))
    add("--seed", type=int)
    add("--device", help="auto, cpu or cuda")

    add = command("check", _check, "Judge image files. Exit status: 0 all clean, 1 some flagged, 2 some not judged.")
    add("files", nargs="+", type=Path, help="images, or folders of them")
    add("--json", dest="style", action="store_const", const="json")
    add("--csv", dest="style", action="store_const", const="csv")
    add("--backend", help="auto, openvino, onnx, torch or torchscript")
    add("--precision", help="auto (the default), fp32, fp16, bf16 or int8")
    add("--device", help="auto, cpu or cuda")
    add("--false-alarm-rate", type=number)
    add("--false-alarms-of", **counting)

    add = command("calibrate", _printing("calibrate"), "Copy a bundle with new thresholds from clean field images.")
    add("--holdout", required=True, help="clean images that nothing was trained on; labels are not needed")
    add("--out", required=True)
    add("--false-alarm-rate", type=number, help="default: the bundle's")
    add("--false-alarms-of", **counting)
    add("--allow-weaker", action="store_true", help="go on even if the new threshold lets much more through")
    add("--sign", type=Path, help="a private key from `keygen`; the bundle is first verified with its public half")
    add("--trust-unsigned", action="store_true", help="sign even if the bundle has no signature to verify")
    add("--device", help="auto, cpu or cuda")

    add = command("inspect", _inspect, "Verify a bundle and describe it.")
    add("--json", dest="as_json", action="store_true", help="print the manifest")

    add = command("keygen", _keygen, "Make an Ed25519 pair for signing bundles.", bundle=False)
    add("path", type=Path, help="the private key; the public one goes to PATH.pub")
    return parser


def _printing(name: str) -> Callable[..., None]:
    return lambda **values: print(getattr(builder, name)(**values))


def _demo(**values: Any) -> None:
    from builder.commands.demo import demo

    demo(**values)


def _check(**values: Any) -> int:
    from builder.commands.check import scan

    return scan(**values)


def _inspect(bundle: Path, public_key: Path | None = None, as_json: bool = False) -> None:
    from builder.summary import Summary
    from sdk.bundle import Bundle

    manifest = Bundle.open(bundle, public_key).manifest
    print(json.dumps(json.loads(manifest.to_bytes()), indent=1) if as_json else Summary(manifest))


def _keygen(path: Path) -> None:
    from builder.keys import make_signing_keys

    print(f"Wrote {path} (keep it secret) and {make_signing_keys(path)}")
