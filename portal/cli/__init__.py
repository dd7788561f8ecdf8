"""The `turnledger` program. Commands import lazily, so `--help` is quick."""

from typing import Any

import click

from engine.errors import Problem
from portal.cli import (
    access,
    books,
    database,
    doctor,
    erase,
    imports,
    owner_credit,
    pins,
    prices,
    running,
    secret_key,
)


class _Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Problem as problem:
            raise click.ClickException(problem.detail) from None
        except OSError as error:
            if error.strerror is None or isinstance(error, BrokenPipeError):
                raise
            place = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(place + error.strerror) from None


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="turnledger")
def main() -> None:
    """A billing portal for metered LLM use. Settings are TURNLEDGER_* variables."""


for module in (
    erase,
    secret_key,
    access,
    books,
    database,
    doctor,
    imports,
    owner_credit,
    pins,
    prices,
    running,
):
    for command in module.COMMANDS:
        main.add_command(command)
