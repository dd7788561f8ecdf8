"""Recent months, and closing them."""

from datetime import UTC, datetime

from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.invoicing import invoices

THIS = month_of((utcnow() - DAY).date())
LAST = previous_month(THIS)
SECOND, THIRD = previous_month(LAST), previous_month(previous_month(LAST))


def during(month, days=10):
    return datetime.combine(month, datetime.min.time(), UTC) + days * DAY


def close(site, tenant, month, now=None):
    return invoices.close(site.runtime.payments, tenant, month, now or utcnow())
