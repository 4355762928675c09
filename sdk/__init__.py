"""advguard's runtime: `Guard.load("bundle/").check(x)`."""

from sdk.errors import GuardError
from sdk.guard import Guard
from sdk.monitor import Monitor
from sdk.verdict import Reason, Verdict

__all__ = ["Guard", "GuardError", "Monitor", "Reason", "Verdict"]
