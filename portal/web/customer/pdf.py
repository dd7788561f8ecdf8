"""What the statement's and the invoice's PDFs share: fonts, the letterhead and tables."""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import font_roboto
import fontpkg
import noto_cjk_sans_jp_regular
from fpdf import FPDF, FontFace
from PIL import Image

from engine.core.deployment import Deployment
from portal.accounts.branding import Brand, readable

INK, MUTED, RULE = "#14171f", "#5a6272", "#dfe2e8"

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
        self.pdf.multi_cell(0, size * 0.5, text, align="L", new_x="LMARGIN", new_y="NEXT")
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
        headings, widths, aligned = zip(*columns, strict=True)
        self.pdf.set_font(self._font, "", 9)
        self.pdf.set_text_color(INK)
        with self.pdf.table(
            col_widths=widths,
            text_align=aligned,
            borders_layout="HORIZONTAL_LINES",
            headings_style=FontFace(color=MUTED),
            line_height=4.5,
            padding=(2, 1),
        ) as table:
            for cells in (headings, *rows):
                table.row(cells)
            for number, (label, amount) in enumerate(sums, 1):
                row = table.row(style=FontFace(emphasis="B" if number == len(sums) else None))
                row.cell(label, colspan=len(columns) - 1)
                row.cell(amount, align="R")
        self.pdf.ln(8)

    def output(self) -> bytes:
        return bytes(self.pdf.output())
