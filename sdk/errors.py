"""The one exception that advguard raises."""


class GuardError(Exception):
    """A refusal. The message names the cause and the fix."""
