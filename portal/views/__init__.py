"""The pages."""

from portal.views import (
    account,
    admin,
    auth,
    documents,
    history,
    limits,
    overview,
    reference,
    reports,
    service,
    staff,
    stripe,
    team,
    topups,
)

BLUEPRINTS = [
    module.blueprint
    for module in (
        *(auth, account, service, stripe, reference),
        *(overview, history, documents, topups, limits, team),
        *(staff, reports, admin),
    )
]
