"""Numbers, however a spreadsheet has formatted them."""

import re
from decimal import Decimal

from portal.importer.options import BadRow, Unclear, Unsettled, quote

_MAX_CHARACTERS = 40
_SCIENTIFIC = re.compile(r"([0-9])(?:[.,]([0-9]+))?[eE]\+?([0-9]{1,2})")
_FULL_WIDTH = str.maketrans("０１２３４５６７８９，．", "0123456789,.")
_SPACERS = "'’ \u00a0\u202f\u2009"


def _pattern(mark: str, grouper: str) -> re.Pattern[str]:
    # The second form groups by lakh and crore.
    return re.compile(
        rf"(?P<whole>[0-9]+|[1-9][0-9]{{0,2}}(?P<a>[{grouper}{_SPACERS}])[0-9]{{3}}((?P=a)[0-9]{{3}})*"
        rf"|[1-9][0-9]?([{grouper}][0-9]{{2}})+[{grouper}][0-9]{{3}})([{mark}](?P<part>[0-9]*))?"
    )


_BY_MARK = {".": _pattern(".", ","), ",": _pattern(",", ".")}


class Numbers:
    """Learns the file's decimal mark from the values that allow only one."""

    def __init__(self, mark: str | None) -> None:
        self._patterns = {mark: _BY_MARK[mark]} if mark else _BY_MARK
        self._seen: set[str] = set()
        self._settled = False

    def settle(self) -> None:
        """Every value has been seen, so the evidence may now be used."""
        self._settled = True

    def read(self, text: str, field: str) -> int:
        if len(text) > _MAX_CHARACTERS:
            raise BadRow(f"{field} {quote(text)} is too long to be a count")
        if text.isascii() and text.isdigit():
            return int(text)
        value = self.read_decimal(text, field)
        if value is None or value != int(value):
            raise BadRow(f"{field} {quote(text)} is not a whole number of 0 or more")
        return int(value)

    def read_decimal(self, text: str, field: str) -> Decimal | None:
        """None if it is not a number of 0 or more."""
        if len(text) > _MAX_CHARACTERS:
            return None
        bare = text.translate(_FULL_WIDTH).strip().removeprefix("+")
        if match := _SCIENTIFIC.fullmatch(bare):
            if len(match[2] or "") < int(match[3]):
                raise Unclear(
                    f"{field} {quote(text)} may have been rounded by a spreadsheet: "
                    "format the column as a plain number and save it again"
                )
            readings = {Decimal(bare.replace(",", "."))}
        else:
            readings = self._readings(bare)
        if len(readings) > 1:
            mark, other = (".", ",") if "." in bare else (",", ".")
            raise Unsettled(
                f"{field} {quote(text)} is ambiguous: give --decimal-mark '{other}' if it means "
                f"{bare.replace(mark, '')}, or --decimal-mark '{mark}' if those are decimals"
            )
        return readings.pop() if readings else None

    def _readings(self, text: str) -> set[Decimal]:
        by_mark = {
            mark: Decimal(f"{re.sub('[^0-9]', '', match['whole'])}.{match['part'] or 0}")
            for mark, pattern in self._patterns.items()
            if (match := pattern.fullmatch(text))
        }
        if len(by_mark) == 1 and not self._settled:
            self._seen.update(by_mark)
        elif len(by_mark) > 1 and self._settled and len(self._seen) == 1:
            return {by_mark[mark] for mark in self._seen}
        return set(by_mark.values())
