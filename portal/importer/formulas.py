"""Keeps text from running as a spreadsheet formula, in a way that can be undone exactly."""

import re

# Text that already starts with apostrophes gains one too, or undoing would eat one of its own.
_RISKY = re.compile(r"['\s]*[=+\-@＝＋－＠]")


def defuse(cell: str) -> str:
    return f"'{cell}" if _RISKY.match(cell) else cell


def restore(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _RISKY.match(cell) else cell
