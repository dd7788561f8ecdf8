"""The pages."""

from portal.web import reference, service, stripe
from portal.web.auth import account, auth, sso
from portal.web.customer import (
    corrections,
    documents,
    history,
    limits,
    overview,
    prices,
    team,
    topups,
)
from portal.web.staff import admin, audit, finance, reports, staff

BLUEPRINTS = [
    module.blueprint
    for module in (
        *(auth, sso, account, service, stripe, reference),
        *(overview, history, corrections, documents, topups, prices, limits, team),
        *(staff, finance, reports, audit, admin),
    )
]
