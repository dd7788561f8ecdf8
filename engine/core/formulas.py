"""Keeps text from running as a spreadsheet formula, in a way that can be undone exactly."""

import string

_SIGNS = "=+-@＝＋－＠"
# Text that already starts with apostrophes gains one too, or undoing would eat one of its own.
_SKIPPED = "'" + "".join(filter(str.isspace, map(chr, range(0x3001))))


def _is_risky(cell: str) -> bool:
    return cell.lstrip(_SKIPPED).startswith(tuple(_SIGNS))


def defuse(cell: str) -> str:
    return f"'{cell}" if _is_risky(cell) else cell


def restore(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_risky(cell) else cell


def is_risky_sql(cell: str) -> str:
    """The same test in SQL, for the exports that PostgreSQL writes."""
    skipped, signs = _SKIPPED.replace("'", "''"), ", ".join(f"'{sign}'" for sign in _SIGNS)
    # Most cells start with a digit or a letter, and that is far quicker to see.
    plain = ", ".join(str(ord(each)) for each in string.ascii_letters + string.digits)
    return f"(ascii({cell}) NOT IN ({plain}) AND left(ltrim({cell}, '{skipped}'), 1) IN ({signs}))"
