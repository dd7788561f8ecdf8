"""The links that lie over a chart's bars, each with its tooltip.

They have some 2,000 parts, for which a template takes longer than it does for the rest of a page.
"""

from itertools import cycle

from markupsafe import Markup, escape

from portal.context import runtime
from portal.web import amounts
from portal.web.charts import Chart
from portal.web.formats import days_to


def draw(chart: Chart, by: str, series: list[tuple[str, int]], rows_url: str) -> Markup:
    """`series` has each one's name and colour. A bar leads to `rows_url` with its dates added."""
    money = amounts.notation(runtime().deployment.currency).money_text
    address = str(escape(rows_url + ("&" if "?" in rows_url else "?")))
    openings = [f'<i class="s{colour}"><span>{escape(name)}</span>' for name, colour in series]
    # An event counts under each of its tags, so several tags have no total.
    has_total = by != "tag" or len(series) == 1
    rows, lanes = cycle(("odd", "even")), []
    for number, bar in enumerate(chart.bars, 1):
        start, label, lines = bar.start, "", ""
        if by == "month":
            query, title = f"month={start:%Y-%m}", f"{start:%B %Y}"
        else:
            query, title = f"from={start}&amp;to={bar.end}", days_to(start, bar.end)
        if bar.labelled:
            text = f"{start:%b %Y}" if chart.unit == "month" else f"{start.day} {start:%b}"
            label = f'<span class="x {next(rows)}">{text}</span>'
        if by != "day":
            parts = zip(openings, bar.amounts, strict=True)
            lines = "".join([f"{opening}{money(part)}</i>" for opening, part in parts if part])
        total = money(sum(bar.amounts)) if has_total else ""
        side = " late" if number > len(chart.bars) / 2 else ""
        lanes.append(
            f'<a class="lane{side}" href="{address}{query}" tabindex="-1">{label}'
            f'<span class="tip"><b><span>{title}</span>{total}</b>{lines}</span></a>'
        )
    return Markup("\n".join(lanes))
