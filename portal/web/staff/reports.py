"""Reconciliation's findings."""

from flask import Blueprint, render_template

from engine.audit import continuous, reconcile
from engine.tenants import tenants
from portal.web.access import across_tenants, asked, for_staff, window
from portal.web.listing import numbered_from
from portal.worker import scheduler

blueprint = Blueprint("reports", __name__, url_prefix="/staff")


@blueprint.get("/reconciliation")
@for_staff()
def reconciliation() -> str:
    with across_tenants(read_only=True) as tx:
        runs, faults = reconcile.runs(tx, window(12)), continuous.faults(tx, 50)
        shown = reconcile.run(tx, asked("run"))
        return render_template(
            "staff/reconciliation.html",
            runs=runs,
            run_id=reconcile.run_id,
            shown=shown,
            drifts=numbered_from(shown.drifts if shown else [], 50),
            due_at=scheduler.next_run(tx, "reconcile"),
            verified=continuous.standing(tx),
            faults=faults,
            tenants=tenants.by_keys(tx, [mark.tenant_key for mark in faults]),
        )
