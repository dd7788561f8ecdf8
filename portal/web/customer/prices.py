"""What a tenant pays for each model and meter."""

from flask import Blueprint, render_template

from engine.core.periods import utcnow
from engine.pricing import offers, rate_cards
from engine.pricing.rates import is_token
from engine.reporting import model_names
from engine.usage.counts import LABELS, MAIN
from portal.context import price_book
from portal.web.access import Access, asked, for_tenant
from portal.web.listing import numbered_from

blueprint = Blueprint("prices", __name__, url_prefix="/t/<tenant>")


@blueprint.get("/prices")
@for_tenant()
def page(access: Access) -> str:
    now, text = utcnow(), (asked("q") or "")[:600]
    with access.read() as tx:
        book, card = price_book(tx), rate_cards.of_tenant(tx, access.key)
        if text:
            names = numbered_from(offers.search(tx, book, text, now), 25)
        else:
            names = numbered_from(model_names.used(tx, book, access.tenant), 25)
        return render_template(
            "tenant/prices.html",
            page=names,
            offers=offers.models(tx, book, card, names.rows, now),
            meters=numbered_from(offers.meters(tx, book, card, now), 25, "meters_page"),
            least=card.minimum,
            main=MAIN,
            labels=LABELS,
            is_token=is_token,
        )
