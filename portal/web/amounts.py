"""How pages write amounts of money."""

from decimal import Decimal
from functools import cache

from babel.numbers import get_currency_symbol
from markupsafe import Markup

from engine.money import UNIT, Currency, Nanos, plain


class Notation:
    """One currency's way. Its methods are the templates' filters, of which a page calls hundreds."""

    def __init__(self, currency: Currency) -> None:
        symbol = get_currency_symbol(currency.code, "en_US")
        self._symbol = symbol + ("\N{NO-BREAK SPACE}" if symbol[-1].isalpha() else "")
        # The smallest coin.
        self._cent = currency.step
        self._decimals = 0 if currency.step == UNIT else 2

    def money(self, nanos: Nanos, signed: bool = False) -> Markup:
        """A total or a balance: to the cent, unless it is less than one. Exact on hover."""
        return self._html(self._rounded(nanos), nanos, signed)

    def charge(self, nanos: Nanos, signed: bool = False) -> Markup:
        """One call's charge. Most are a few cents, so up to ten of those it keeps four digits."""
        return self._html(self._rounded(nanos, 10), nanos, signed)

    def exact(self, nanos: Nanos, signed: bool = False) -> Markup:
        """Every digit, for a detail page."""
        return self._html(nanos, nanos, signed)

    def money_text(self, nanos: Nanos) -> str:
        return self.exact_text(self._rounded(nanos))

    def exact_text(self, nanos: Nanos, signed: bool = False) -> str:
        whole, fraction = divmod(abs(nanos), UNIT)
        sign = "−" if nanos < 0 else "+" if signed and nanos else ""
        return self._digits(sign, whole, f"{fraction:09}")

    def tick_text(self, nanos: Nanos, step: Nanos) -> str:
        """A mark on a chart's axis. Whole steps need no cents."""
        text = self.exact_text(nanos)
        return text.partition(".")[0] if step % UNIT == 0 or not nanos else text

    def price(self, value: Decimal | int) -> str:
        whole, _, fraction = plain(value).lstrip("-").partition(".")
        return self._digits("−" if value < 0 else "", int(whole), fraction)

    def _digits(self, sign: str, whole: int, fraction: str) -> str:
        """With thousands separators, and at least the usual decimals."""
        fraction = fraction.rstrip("0").ljust(self._decimals, "0")
        return f"{sign}{self._symbol}{whole:,}{'.' if fraction else ''}{fraction}"

    def _rounded(self, nanos: Nanos, detailed_below_cents: int = 1) -> Nanos:
        """To the cent; or, below the given size, to the first four digits that matter."""
        size, step = abs(nanos), self._cent
        if size < detailed_below_cents * step:
            step = min(step, 10 ** max(len(str(size)) - 4, 0))
        rounded = (size + step // 2) // step * step
        return rounded if nanos >= 0 else -rounded

    def _html(self, shown: Nanos, nanos: Nanos, signed: bool) -> Markup:
        hover = "" if shown == nanos else f' title="Exactly {self.exact_text(nanos, signed)}"'
        return Markup(f'<span class="money"{hover}>{self.exact_text(shown, signed)}</span>')


notation = cache(Notation)


def roughly(nanos: Nanos) -> Nanos:
    """For a rate, which is no one's money: to the cent, or to two figures below that."""
    return round(nanos, -min(7, max(len(str(nanos)) - 2, 0)))
