"""How a message shows an object that a user passed."""

_LONGEST = 60


def brief(given: object) -> str:
    """Its `repr` if that is one short line. Longer text is cut, and anything else is called by its type.

    >>> print(brief([1, 2]), brief(list(range(99))), brief("a" * 99)[-6:])
    [1, 2] this list aa...'
    """
    if isinstance(given, str):
        return repr(given if len(given) <= _LONGEST else f"{given[:_LONGEST]}...")
    text = repr(given)
    return text if len(text) <= _LONGEST and text.isprintable() else f"this {type(given).__name__}"
