"""The two commands that credit wallets without a payment: `move-in` and `correct`."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from engine.errors import Invalid
from portal.cli import imports, session
lazy from engine.core.validation import check_name
lazy from engine.money import parse_decimal
lazy from engine.owner_credit import covered_topups
lazy from engine.owner_credit.corrections import Order
lazy from engine.stripe_api.account import check_key
lazy from portal.actions.owner_credit import Owner
lazy from portal.importer import tenant_file
lazy from portal.importer.options import Options

ADMIN_KEY = "TURNLEDGER_STRIPE_ADMIN_KEY"
_FAULTS_SHOWN = 100

_apply = click.option("--apply", is_flag=True, help="Do it. Without this, nothing is changed.")
_DAY = click.DateTime(["%Y-%m-%d", "%Y/%m/%d"])


@contextmanager
def _owner(*, apply: bool) -> Iterator[Owner]:
    """A dry run only reads Stripe, which the service's own key can do."""
    with session.acting() as actor:
        runtime, key = actor.runtime, os.environ.get(ADMIN_KEY, "").strip()
        if not runtime.deployment.sandbox and (apply or key):
            check_key(key, runtime.deployment, ADMIN_KEY)
            runtime.settings = replace(runtime.settings, stripe_key=key)
        with covered_topups.alone(runtime.settings.url("owner")) as database:
            if apply:
                covered_topups.check_key(runtime.stripe_account)
            yield Owner(actor, database, runtime.stripe_account)


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


@click.command("move-in")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@_apply
@click.option("--map", "maps", multiple=True, metavar="COLUMN=FIELD", help="Repeats.")
@click.option("--ignore", "ignored", multiple=True, metavar="COLUMN", help="Repeats.")
@click.option("--decimal-mark", type=click.Choice([".", ","]), help="How to read 1.234.")
@click.option("--encoding", default="utf-8-sig", help="If not UTF-8: cp1252, utf-16 and so on.")
def move_in(file: Path, apply: bool, maps: tuple[str, ...], **reading: Any) -> None:
    """Create tenants, adopt their Stripe customers and open their balances.

    The columns are id and name, and optionally email, timezone, billing, rate_card,
    stripe_customer and balance. Running it again is safe.
    """
    with _owner(apply=apply) as owner:
        currency, options = owner.account.currency, Options(mapped=imports.pairs(maps), **reading)
        arrivals, faults = tenant_file.read(file, options, currency)
        waiting = []
        with session.progress("Rows checked", len(arrivals)) as advance:
            for checked in owner.check_arrivals(arrivals):
                if checked.fault:
                    faults.append((checked.subject.line, checked.fault))
                elif not checked.result:
                    waiting.append(checked.subject)
                advance(1)
        for line, fault in sorted(faults)[:_FAULTS_SHOWN]:
            click.echo(f"line {line}: {''.join(filter(str.isprintable, fault))}", err=True)
        if faults:
            raise Invalid(f"{_count(len(faults), 'row')} to mend. Nothing was changed.")

        failed = {}
        with session.progress("Tenants", len(waiting)) as advance:
            for done in owner.move_in(waiting) if apply else ():
                if done.fault:
                    failed[done.subject.id] = done.fault
                advance(1)
    moved = [each for each in waiting if each.id not in failed]
    for each in moved:
        adopts = f", with the customer {each.stripe_customer}" if each.stripe_customer else ""
        click.echo(
            f"{each.id}: {'postpaid' if each.postpaid else currency.say(each.balance)}{adopts}"
        )
    total, there = currency.say(sum(each.balance for each in moved)), len(arrivals) - len(waiting)
    verb = "Moved in" if apply else "Would move in"
    click.echo(f"{verb} {_count(len(moved), 'tenant')}, with {total}. Here already: {there:,}.")
    _finish(failed, apply)


def _finish(failed: dict[str, str], apply: bool) -> None:
    for tenant_id, fault in failed.items():
        click.echo(f"{tenant_id}: {fault}", err=True)
    if failed:
        again = " Run the same command again to finish them." if apply else ""
        click.echo(f"{_count(len(failed), 'tenant')} failed.{again}", err=True)
        sys.exit(1)
    if not apply:
        click.echo("Nothing was changed. Add --apply to do it.")


def _percent(void: bool, reduce: str | None, reprice: bool) -> Decimal | None:
    if [void, reduce is not None, reprice].count(True) != 1:
        raise Invalid("give one of --void, --reduce PERCENT and --reprice")
    if reduce is not None:
        return parse_decimal(reduce.strip().removesuffix("%").strip(), "--reduce", 9)
    return Decimal(100) if void else None


def _day(moment: datetime) -> date:
    if not 2000 <= moment.year < 3000:
        raise Invalid(f"{moment.date()} is not a day on which usage can have occurred")
    return moment.date()


@click.command()
@click.option("--name", required=True, help="Yours for this correction. Repeat it to resume.")
@click.option("--reason", required=True, help="Customers are told this.")
@click.option(
    "--from", "first", type=_DAY, required=True, metavar="DAY", help="Such as 2026-11-30."
)
@click.option("--to", "last", type=_DAY, required=True, metavar="DAY", help="Included.")
@click.option("--tenant", "tenant_id", help="Only this tenant.")
@click.option("--model", help="Only this model, in any spelling, or this meter.")
@click.option("--tag", help="Only rows with this tag.")
@click.option("--event-id", "event_ids", multiple=True, help="Only this event. Repeats.")
@click.option("--void", is_flag=True, help="Give back the whole charge.")
@click.option("--reduce", metavar="PERCENT", help="Give back this share of each charge.")
@click.option("--reprice", is_flag=True, help="Give back what exceeds the prices now in force.")
@_apply
def correct(
    name: str,
    reason: str,
    first: datetime,
    last: datetime,
    tenant_id: str | None,
    model: str | None,
    tag: str | None,
    event_ids: tuple[str, ...],
    apply: bool,
    **how: Any,
) -> None:
    """Give back overcharges, to the wallet or on the next invoice. Running it again is safe."""
    # An empty filter, as from an unset shell variable, must not come to mean every row.
    filters = [("--tenant", tenant_id), ("--model", model), ("--tag", tag)]
    for option, text in [*filters, *(("--event-id", each) for each in event_ids)]:
        if text is not None:
            check_name(text, option)
    name, reason = check_name(name.strip(), "--name"), check_name(reason.strip(), "--reason")
    days = _day(first), _day(last)
    order = Order(name, reason, *days, _percent(**how), model and model.strip(), tag, event_ids)

    failed, totals, turn = {}, {"tenants": 0, "rows": 0, "amount": 0}, threading.Lock()
    with _owner(apply=apply) as owner, session.progress("Rows read") as advance:
        currency = owner.account.currency

        def progress(rows: int) -> None:
            with turn:
                advance(rows)

        for done in owner.correct(order, tenant_id and tenant_id.strip(), progress, apply=apply):
            if done.fault:
                failed[done.subject.id] = done.fault
            for share in done.result or ():
                where = "off the next invoice" if share.postpaid else "to the wallet"
                click.echo(
                    f"{done.subject.id}: {currency.say(share.credit(currency))} {where}, for "
                    f"{_count(share.count, 'row')}{' (recorded earlier)' * share.recorded_before}"
                )
                totals["rows"] += share.count
                totals["amount"] += share.credit(currency)
            totals["tenants"] += bool(done.result)
    click.echo(
        f"In all, {order.name} {'gives' if apply else 'would give'} back "
        f"{currency.say(totals['amount'])} to {_count(totals['tenants'], 'tenant')}, "
        f"for {_count(totals['rows'], 'row')}."
    )
    _finish(failed, apply)


COMMANDS = [move_in, correct]
