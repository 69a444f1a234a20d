"""Showing text that came from users or from models."""


def printable(text: str) -> str:
    """Spell out control and invisible characters, which could move or hide other text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
