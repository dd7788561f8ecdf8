"""A monthly statement as a PDF."""

import io

import font_roboto
from fpdf import FPDF

from engine.core.deployment import Deployment
from engine.core.models.tenants import Tenant
from engine.core.periods import day_of
from engine.money import format_amount
from engine.reporting.ledger import Statement
from portal.accounts.branding import Brand, readable

_INK, _MUTED, _RULE = "#161a23", "#5a6272", "#dfe2e8"
_KINDS = {
    "topup": "Top-up",
    "refund": "Refund",
    "dispute": "Dispute",
    "reinstatement": "Reinstatement",
}


def render(
    statement: Statement, final: bool, tenant: Tenant, brand: Brand, deployment: Deployment
) -> bytes:
    pdf, font, names = FPDF(), "helvetica", (brand.name, tenant.name)
    if max(map(ord, "".join(names))) > 255:
        # Embedding a font takes ten times as long as the rest, so only such names pay for it.
        pdf.add_font(font := "roboto", "", font_roboto.font_files["Roboto"])
        pdf.add_font(font, "B", font_roboto.font_files["RobotoBold"])
    pdf.set_title(f"Statement {statement.month:%Y-%m}")
    pdf.set_margins(22, 22)
    pdf.set_draw_color(_RULE)
    pdf.add_page()

    def write(text: str, size: int = 10, colour: str = _INK, style: str = "", gap: int = 0) -> None:
        pdf.set_font(font, style, size)
        pdf.set_text_color(colour)
        pdf.multi_cell(0, size * 0.5, text, align="L", new_x="LMARGIN", new_y="NEXT")
        pdf.ln(gap)

    def row(label: str, nanos: int, style: str = "") -> None:
        pdf.set_font(font, style, 10)
        pdf.set_text_color(_INK)
        pdf.cell(pdf.epw * 0.7, 9, label, border="B")
        pdf.cell(0, 9, format_amount(nanos), border="B", align="R", new_x="LMARGIN", new_y="NEXT")

    if brand.logo:
        pdf.image(io.BytesIO(brand.logo), w=60, h=12, keep_aspect_ratio=True)
        pdf.ln(3)
    write(brand.name, 12, readable(brand.colour, on_dark=False), "B", gap=8)
    write(
        f"Statement for {statement.month:%B %Y}" + ("" if final else ", so far"),
        20,
        style="B",
        gap=2,
    )
    write(f"{tenant.name} ({tenant.id})", 11, gap=1)
    write(
        f"Amounts in {deployment.currency.code}, by when they were posted in {tenant.timezone}.",
        9,
        _MUTED,
    )
    if deployment.sandbox:
        write("Sandbox: this is play money.", 9, _MUTED)
    pdf.ln(6)

    moved = statement.movement
    row("Opening balance", moved.opening)
    row(f"Top-ups ({moved.counts['topup']:,})", moved.topups)
    row(f"Usage ({moved.counts['usage']:,})", -moved.usage)
    row("Refunds and disputes, less reinstatements", -moved.reversals)
    row("Closing balance", moved.closing, "B")
    pdf.ln(10)
    if statement.payments:
        write("Payments", 12, style="B", gap=1)
        for entry in statement.payments:
            posted = day_of(entry.posted_at, tenant.zone)
            row(f"{posted}    {_KINDS[entry.kind]}    {entry.topup_id}", entry.amount)
        pdf.ln(10)

    write(f"Ledger digest, up to entry {moved.last_seq}", 12, style="B", gap=2)
    pdf.set_font("courier", "", 10)
    pdf.cell(0, 6, statement.digest, new_x="LMARGIN", new_y="NEXT")
    write(
        "Keep this copy. If any entry up to here is ever changed, the ledger no longer gives "
        "this digest.",
        9,
        _MUTED,
    )
    return bytes(pdf.output())
