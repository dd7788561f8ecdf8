"""The command that checks a deployment before its first customer."""

import sys

import click

from portal.cli import session
lazy from portal.doctor import examine


@click.command()
def doctor() -> None:
    """Check the settings against the database, Stripe and mail. Exit 1 names each fix."""
    fixes = 0
    with session.connected() as runtime:
        for finding in examine(runtime):
            verdict = "FIX" if finding.verdict == "fix" else finding.verdict
            click.echo(f"{verdict:5}{finding.check}: {finding.words}")
            fixes += finding.verdict == "fix"
    click.echo(f"{fixes} to fix." if fixes else "Nothing to fix.")
    sys.exit(1 if fixes else 0)


COMMANDS = [doctor]
