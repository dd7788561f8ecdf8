"""The audit log's page."""

import re

from flask import Blueprint, render_template

from engine.core.paging import Page
from engine.tenants import tenants
from portal.accounts import audit_log
from portal.web.access import across_tenants, asked, for_staff, window

blueprint = Blueprint("audit", __name__, url_prefix="/staff")


def _in_words(detail: str) -> str:
    """Older records hold JSON or a Python dict, and the log cannot be rewritten."""
    if not re.search(r"""\{["']\w+["']: ?""", detail):
        return detail
    named = re.sub(r"""["'](\w+)["']: ?""", lambda key: key[1].replace("_", " ") + " ", detail)
    return re.sub(r"""[{}"']""", "", re.sub(r",(?! )", ", ", named))


@blueprint.get("/audit")
@for_staff("operator")
def page() -> str:
    tenant_id, actor, action = asked("of"), asked("actor"), asked("action")
    with across_tenants(read_only=True) as tx:
        tenant = tenants.find(tx, tenant_id) if tenant_id else None
        found = (
            Page([])
            if tenant_id and tenant is None
            else audit_log.page(
                tx, window(), tenant.key if tenant else None, actor and actor.lower(), action
            )
        )
        return render_template(
            "staff/audit.html",
            page=found,
            actions=audit_log.actions(tx),
            key_names=audit_log.key_names(tx, found.rows),
            tenants=tenants.by_keys(tx, {row.tenant_key for row in found.rows if row.tenant_key}),
            in_words=_in_words,
        )
