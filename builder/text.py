"""Users' text, made safe to print."""


def printable(text: str) -> str:
    """A name cannot steer the terminal or forge a row."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
