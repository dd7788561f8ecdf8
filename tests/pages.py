"""Reading pages and downloads as a person sees them."""

import csv
import html
import io
import re
from decimal import Decimal


def words(reply):
    """The page's main text, on one line."""
    main = reply.text[reply.text.index("<main") :]
    spaced = re.sub(r"</?(a|span|strong|time|code)\b[^>]*>", "", main)
    text = " ".join(html.unescape(re.sub(r"<[^>]+>", " ", spaced)).split())
    # Jinja drops the line break after a tag, and so the space between sentences that it chooses.
    run_together = re.findall(r"\w+[a-z]\.(?:A|[A-Z][a-z]+) ", text)
    assert not run_together, run_together
    return text


def table(reply, label):
    """The rows of the table with this label, as the text of each cell."""
    found = re.search(
        rf'aria-label="{label}[^"]*" tabindex.*?<tbody>(.*?)</tbody>', reply.text, re.S
    )
    rows = re.findall(r"<tr.*?</tr>", found[1], re.S) if found else []
    cells = [re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row, re.S) for row in rows]
    return [
        [" ".join(html.unescape(re.sub(r"<[^>]+>", "", cell)).split()) for cell in row]
        for row in cells
    ]


def link(reply, text):
    """The address of the first link with these words."""
    for address, inner in re.findall(r'<a [^>]*?href="([^"]+)"[^>]*>(.*?)</a>', reply.text, re.S):
        if html.unescape(re.sub(r"<[^>]+>", "", inner)).strip() == text:
            return html.unescape(address)
    return None


def amounts_on(page):
    """Each amount exactly: as it is shown or, where that is rounded, as it is on hover."""
    found = re.findall(r'class="money"(?: title="Exactly ([^"]+)")?>([^<]+)<', page)
    return [
        Decimal(re.sub("[$,+]", "", hover or shown).replace("−", "-")) for hover, shown in found
    ]


def total_on(page):
    return amounts_on(page.partition('id="total"')[2])[0]


def rows_of(reply):
    assert reply.content.startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(reply.content.decode("utf-8-sig"), newline="")))


def opened(browser, page, action):
    """The values that a browser would send from the page's form, untouched."""
    text = browser.get(page).text
    form = re.search(rf'<form method="post" action="{re.escape(action)}".*?</form>', text, re.S)[0]
    inputs = re.findall(r'<input[^>]* name="([^"]+)"[^>]* value="([^"]*)"', form)
    chosen = re.findall(r'<select[^>]* name="([^"]+)".*?value="([^"]*)" selected', form, re.S)
    return {name: html.unescape(value) for name, value in inputs + chosen}
