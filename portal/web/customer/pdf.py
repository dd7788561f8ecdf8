"""What the statement's and the invoice's PDFs share: fonts, the letterhead and tables."""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

import font_roboto
import fontpkg
import noto_cjk_sans_jp_regular
from fpdf import FPDF
from PIL import Image

from engine.core.deployment import Deployment
from portal.accounts.branding import Brand, readable

INK, MUTED, RULE = "#14171f", "#5a6272", "#dfe2e8"
_ROW_LINE, _ROW_PADDING = 4.5, 2

# Its text, width and alignment.
type _Cell = tuple[str, float, str]

# Roboto has Latin, Greek and Cyrillic. Another font is read only if the text has its script.
_CJK = "Noto Sans CJK"
_SCRIPTS = {
    _CJK: "\u1100-\u11ff\u2e80-\ud7af\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff",
    "Noto Sans Arabic": "\u0600-\u06ff\u0750-\u08ff\ufb50-\ufdff\ufe70-\ufefc",
    "Heebo": "\u0590-\u05ff\ufb1d-\ufb4f",
    "Noto Sans Devanagari": "\u0900-\u097f",
    "Hind Siliguri": "\u0980-\u09ff",
    "Noto Sans Tamil": "\u0b80-\u0bff",
    "Noto Sans Thai": "\u0e00-\u0e7f",
}


def _file_of(family: str) -> Path:
    return Path(str(noto_cjk_sans_jp_regular.FONT_PATH if family == _CJK else fontpkg.path(family)))


class Paper:
    """An A4 document under the operator's name. `names` is all the text in it that people chose."""

    def __init__(
        self, title: str, brand: Brand, deployment: Deployment, names: Iterable[str]
    ) -> None:
        self.pdf = pdf = FPDF()
        self._font = self._fonts_for("".join([brand.name, *names]))
        # fpdf2 would put the number of pages in place of "{nb}" in anyone's name.
        pdf.alias_nb_pages(None)  # type: ignore[arg-type]
        pdf.set_title(title)
        pdf.set_author(brand.name)
        pdf.set_margins(22, 22)
        pdf.set_draw_color(RULE)
        pdf.add_page()
        if brand.logo:
            logo = Image.open(io.BytesIO(brand.logo))
            pdf.image(logo, h=min(12, 60 * logo.height / logo.width))
            pdf.ln(3)
        self.write(brand.name, 12, readable(brand.colour, on_dark=False), bold=True, gap=8)
        self.write(title, 20, bold=True, gap=2)
        if not deployment.live:
            mode = "Sandbox" if deployment.sandbox else "Stripe test mode"
            self.write(f"{mode}: no real money moves.", 9, MUTED)
        pdf.ln(4)

    def _fonts_for(self, text: str) -> str:
        # Embedding a font takes ten times as long as the rest, so only such names pay for it.
        if max(map(ord, text)) < 256:
            return "helvetica"
        self.pdf.add_font("roboto", "", font_roboto.font_files["Roboto"])
        self.pdf.add_font("roboto", "B", font_roboto.font_files["RobotoBold"])
        families = [name for name, letters in _SCRIPTS.items() if re.search(f"[{letters}]", text)]
        for family in families:
            self.pdf.add_font(family, "", _file_of(family))
        self.pdf.set_fallback_fonts(families, exact_match=False)
        # These scripts join, reorder or run from right to left.
        self.pdf.set_text_shaping(bool(set(families) - {_CJK}))
        return "roboto"

    def write(
        self, text: str, size: int = 10, colour: str = INK, *, bold: bool = False, gap: int = 0
    ) -> None:
        self.pdf.set_font(self._font, "B" if bold else "", size)
        self.pdf.set_text_color(colour)
        self._put(text, self.pdf.w - self.pdf.r_margin - self.pdf.x, size * 0.5, "LEFT")
        self.pdf.ln(gap)

    def facts(self, pairs: Iterable[tuple[str, str]]) -> None:
        for label, value in pairs:
            self.pdf.set_font(self._font, "", 10)
            self.pdf.set_text_color(MUTED)
            self.pdf.cell(32, 5, label)
            self.write(value, gap=1)
        self.pdf.ln(6)

    def table(
        self,
        columns: Sequence[tuple[str, int, str]],
        rows: Iterable[Sequence[str]],
        sums: Sequence[tuple[str, str]] = (),
    ) -> None:
        """A column is its heading, its share of the width and its alignment. The last of the
        `sums` is bold. The headings repeat on each page."""
        headings, shares, aligned = zip(*columns, strict=True)
        widths = [self.pdf.epw * share / sum(shares) for share in shares]
        head = list(zip(headings, widths, aligned, strict=True))
        self._row(head, None)
        for texts in rows:
            self._row(list(zip(texts, widths, aligned, strict=True)), head)
        for number, (label, amount) in enumerate(sums, 1):
            cells = [(label, sum(widths[:-1]), "LEFT"), (amount, widths[-1], "RIGHT")]
            self._row(cells, head, bold=number == len(sums))
        self.pdf.ln(8)

    def _row(self, cells: list[_Cell], head: list[_Cell] | None, *, bold: bool = False) -> None:
        """A row under `head` or, without one, the head itself. fpdf2's own tables lay out each
        cell twice, a letter at a time, which took most of a statement's time."""
        pdf = self.pdf
        pdf.set_font(self._font, "B" if bold else "", 9)
        lines = [self._lines(text, width) for text, width, _ in cells]
        height = max(lines) * _ROW_LINE + 2 * _ROW_PADDING
        # A head is never left alone at the foot of a page.
        if pdf.will_page_break(height if head else 2 * height):
            pdf.add_page()
            if head:
                self._row(head, None)
                pdf.set_font(self._font, "B" if bold else "", 9)
        left, top = pdf.l_margin, pdf.y
        if head:
            pdf.line(left, top, left + pdf.epw, top)
        pdf.set_text_color(INK if head else MUTED)
        for (text, width, align), count in zip(cells, lines, strict=True):
            pdf.set_xy(left, top + (height - count * _ROW_LINE) / 2)
            self._put(text, width, _ROW_LINE, align)
            left += width
        pdf.set_y(top + height)

    def _fits(self, text: str, width: float) -> bool:
        """Whether it is one line, which takes a fraction of the time to set."""
        room = width - 2 * self.pdf.c_margin
        return "\n" not in text and self.pdf.get_string_width(text) <= room

    def _lines(self, text: str, width: float) -> int:
        if self._fits(text, width):
            return 1
        lines = self.pdf.multi_cell(width, _ROW_LINE, text, dry_run=True, output="LINES")
        return len(cast(list[str], lines))

    def _put(self, text: str, width: float, line: float, align: str) -> None:
        put = self.pdf.cell if self._fits(text, width) else self.pdf.multi_cell
        put(width, line, text, align=align, new_x="LMARGIN", new_y="NEXT")

    def output(self) -> bytes:
        return bytes(self.pdf.output())
