"""Judge image files with a packed bundle:  python examples/quick_start.py bundle/ one.png two.png"""

import sys

from sdk import Guard

guard = Guard.load(sys.argv[1])
verdict = guard.check(sys.argv[2:])
for path, label, reason in zip(sys.argv[2:], verdict.label, verdict.reason, strict=True):
    print(f"{path}: {guard.classes[label] if label >= 0 else 'no label'}. {reason.description}")
