"""Recent months, and closing them."""

from datetime import UTC, datetime

from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.invoicing import closing, invoices

THIS = month_of((utcnow() - DAY).date())
LAST = previous_month(THIS)
SECOND, THIRD = previous_month(LAST), previous_month(previous_month(LAST))


def during(month, days=10):
    return datetime.combine(month, datetime.min.time(), UTC) + days * DAY


def close(site, tenant, month, now=None):
    """The month's invoice, or None if none was issued."""
    issued = closing.close(site.runtime.payments, tenant, month, now or utcnow())
    return issued[-1] if issued else None


def listed(site, tenant):
    return site.api.all(f"/v1/tenants/{tenant.id}/invoices")


def postpaid(site, **options):
    return site.tenant(postpaid=True, **{"email": "billing@example.com"} | options)


def standing(site, tenant):
    """Of the tenant's latest invoice."""
    with site.staff() as tx:
        return invoices.standings(tx, tenant.key, utcnow())[-1]
