"""The PDFs of invoices and statements."""

import io
import unicodedata

import pytest
from pypdf import PdfReader

from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.invoicing import closing, collection
from portal.accounts.branding import Brand
from portal.web.customer.pdf import Paper
from tests.harness import event, turn
from tests.pages import link


def text_of(reply):
    assert reply.headers["Content-Type"] == "application/pdf"
    pages = PdfReader(io.BytesIO(reply.content)).pages
    return " ".join(" ".join(page.extract_text() for page in pages).split())


@pytest.mark.slow
def test_an_invoices_pdf_has_its_issuer_customer_units_and_prices(site):
    tenant = site.tenant(name="Northwind Legal", postpaid=True, email="ap@example.com")
    month = previous_month(month_of((utcnow() - DAY).date()))
    then = {"occurred_at": f"{month}T12:00:00Z"}
    site.billing.debit(
        [event(tenant, 1234, **then), *(turn(tenant, c, **then) for c in ("1", "0.005"))]
    )
    closing.close(site.runtime.payments, tenant, month, utcnow())
    collection.send_due(site.stripe_account)
    viewer = site.browser("viewer", tenant)
    page = viewer.get(link(viewer.get(f"/t/{tenant.id}/invoices"), f"{month:%B %Y}"))

    text = text_of(viewer.get(link(page, "Download PDF")))

    for expected in (
        "Issued by",
        "Customer Northwind Legal",
        "Due on",
        f"page {month:%b %Y} 1,234 0.01 12.34",
        f"penny {month:%b %Y} 2 turns 0.5025 mean 1.005",
        "Usage in all 13.345 Carried forward -0.005 Invoiced 13.34 Left to pay 13.34",
    ):
        assert expected in text


@pytest.mark.parametrize(
    "name",
    [
        "Čapek Ωμέγα Жук",
        "株式会社ルーメン 北京 한국",
        "Acme {nb} **Ltd**",
        "شركة النور",
        "חברת אור",
        "भारत வணிகம் বাংলা ไทย",
    ],
)
def test_a_pdf_has_every_letter_of_a_name_in_any_common_script(site, name):
    tenant = site.tenant(name=name)

    text = text_of(
        site.browser("viewer", tenant).get(f"/t/{tenant.id}/statements/{utcnow():%Y-%m}.pdf")
    )

    # Shaping reorders letters, so only their presence can be compared.
    assert set(name) <= set(unicodedata.normalize("NFKC", text))


def test_a_long_table_keeps_every_word_on_the_paper_and_its_headings_on_each_page(site):
    rows = [(f"row{n} " + "word " * n, f"{n}.00") for n in range(60)]
    paper = Paper("Long", Brand(), site.runtime.deployment, [])

    paper.table([("Model", 1, "LEFT"), ("Amount", 2, "RIGHT")], rows, [("Total", "9.99")])

    pages = [page.extract_text().split() for page in PdfReader(io.BytesIO(paper.output())).pages]
    assert len(pages) > 2
    assert all(words[:2] == ["Model", "Amount"] for words in pages[1:])
    # No row is split between two pages.
    assert all(words[-1].endswith((".00", ".99")) for words in pages)
    body = [word for words in pages for word in words[words.index("Amount") + 1 :]]
    assert body == [*" ".join(cell for row in rows for cell in row).split(), "Total", "9.99"]
