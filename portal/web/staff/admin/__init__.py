"""The operator's settings, one module for each subject. Nothing here moves money."""

from portal.web.staff.admin import branding, keys, prices, staff, tenants, webhooks
from portal.web.staff.admin.blueprint import blueprint

__all__ = ["blueprint", "branding", "keys", "prices", "staff", "tenants", "webhooks"]
