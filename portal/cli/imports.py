"""The command that backfills usage from a file."""

import sys
from pathlib import Path
from typing import Any
lazy from zoneinfo import ZoneInfo, available_timezones

import click

from engine.errors import Invalid
from portal.cli import session
lazy from engine.money import format_amount
lazy from portal.importer import run
lazy from portal.importer.options import Options
lazy from portal.importer.run import Import
lazy from portal.importer.sender import Sender
lazy from portal.importer.source import Table

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("import")
@click.argument("file", type=_FILE)
@click.option(
    "--url",
    envvar="TURNLEDGER_URL",
    default="http://127.0.0.1:8000",
    show_default=True,
    show_envvar=True,
    help="The server.",
)
@click.option("--key", envvar="TURNLEDGER_API_KEY", show_envvar=True, help="An ingest key.")
@click.option("--dry-run", is_flag=True, help="Check every row and send nothing.")
@click.option("--refused", type=_FILE, help="Where refused rows go; by default, beside FILE.")
@click.option("--tenant", help="For rows that name no tenant.")
@click.option("--provider", help="For turns that name no provider.")
@click.option("--model", help="For turns that name no model.")
@click.option("--meter", help="For events that name no event_type.")
@click.option("--map", "maps", multiple=True, metavar="COLUMN=FIELD", help="Repeats.")
@click.option("--ignore", "ignored", multiple=True, metavar="COLUMN", help="Repeats.")
@click.option("--timezone", metavar="ZONE", help="Of times without one, such as Europe/Berlin.")
@click.option(
    "--date-order",
    type=click.Choice(["dmy", "mdy", "ymd"], case_sensitive=False),
    help="How to read 01/02/2026.",
)
@click.option("--decimal-mark", type=click.Choice([".", ","]), help="How to read 1.234.")
@click.option("--encoding", default="utf-8-sig", help="If not UTF-8: cp1252, utf-16 and so on.")
@click.option(
    "--retry-for",
    type=click.IntRange(0, 86_400),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a server that is unavailable.",
)
def import_(
    file: Path,
    url: str,
    key: str | None,
    dry_run: bool,
    refused: Path | None,
    maps: tuple[str, ...],
    timezone: str | None,
    retry_for: int,
    **reading: Any,
) -> None:
    """Charge the turns and events in a CSV or JSON Lines file.

    Running it again is safe. Exit 1 means that it stopped, or that a row was refused.
    """
    options = Options(timezone=_zone(timezone), mapped=pairs(maps), **reading)
    sender = None if dry_run else Sender(url, key or "", retry_for, _note)
    with run.opened(file, options, refused) as job:
        if isinstance(job.source, Table) and job.source.header_line > 1:
            _note(f"The header is on line {job.source.header_line}; what is above it is not read.")
        with session.progress("Rows checked") as advance:
            total = job.reader.check(advance)
        try:
            with session.progress("Rows validated" if dry_run else "Rows sent", total) as advance:
                if sender is None:
                    job.rehearse(advance)
                else:
                    job.send(sender, advance)
        finally:
            # An import that stops half way has still charged money.
            _report(job, dry_run)
    if job.totals.refused:
        sys.exit(1)


def _note(text: str) -> None:
    click.echo(text, err=True)


def _zone(name: str | None) -> ZoneInfo | None:
    if name is None:
        return None
    for known in available_timezones():
        if known.lower() == name.strip().lower().replace(" ", "_"):
            return ZoneInfo(known)
    raise Invalid(f"--timezone {name} is not an IANA name, such as UTC or Europe/Berlin")


def pairs(maps: tuple[str, ...]) -> dict[str, str]:
    split = [text.rpartition("=") for text in maps]
    if not all(column for column, _, _ in split):
        raise Invalid("--map takes COLUMN=FIELD, such as --map 'Customer=tenant'")
    return {column: field for column, _, field in split}


def _report(job: Import, dry_run: bool) -> None:
    totals = job.totals
    if dry_run:
        click.echo(f"Dry run: nothing was sent.\nValid: {totals.valid:,}")
        click.echo(f"Refused: {totals.refused:,}")
    else:
        estimated = f" ({totals.estimated:,} estimated)" if totals.estimated else ""
        click.echo(f"Billed: {totals.billed:,}{estimated}\nDuplicates: {totals.duplicates:,}")
        click.echo(f"Refused: {totals.refused:,}\nCharged: {format_amount(totals.charged)}")
    for line, reason in job.first_refusals:
        _note(f"line {line}: {''.join(filter(str.isprintable, reason))}")
    if totals.refused:
        _note(f"The refused rows are in {job.refused.path}. Correct them there and import it.")


COMMANDS = [import_]
