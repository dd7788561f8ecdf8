"""Commands that keep running."""

from collections.abc import Callable
from functools import partial
lazy import logging.config

import click

from portal.cli import session
from portal.cli.database import DEFAULT_TERMS, initialise
lazy from engine.admin import schema
lazy from engine.admin.owner import as_owner
lazy from portal import settings
lazy from portal.local import demo
lazy from portal.local.cluster import Cluster
lazy from portal.runtime import Runtime
lazy from portal.server import children, logs, serve
lazy from portal.settings import Settings

_host = click.option("--host", default="127.0.0.1", show_default=True)
_port = click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)


def _set_up_sandbox(settings: Settings, cluster: Cluster | None) -> None:
    """A private cluster that is still empty becomes a sandbox."""
    if cluster is not None:
        with as_owner(settings.url("owner")) as tx:
            empty = schema.revision(tx) is None
        if empty:
            click.echo(f"Setting up a sandbox in {settings.home}", err=True)
            initialise(settings, cluster, "sandbox", **DEFAULT_TERMS)


def _serve(
    settings: Settings | None,
    host: str,
    port: int,
    workers: int | None,
    with_worker: bool,
    log_level: str,
    on_ready: Callable[[Runtime], None],
) -> None:
    with session.database(settings, create=True) as (settings, cluster):
        try:
            serve.serve(
                settings,
                cluster,
                host=host,
                port=port,
                workers=workers or serve.default_workers(),
                with_worker=with_worker,
                log_level=log_level,
                set_up=partial(_set_up_sandbox, settings, cluster),
                on_ready=on_ready,
            )
        finally:
            if cluster is not None:
                cluster.keep_running(False)


@click.command()
@_host
@_port
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    help="Web processes. [default: half the cores, up to 4]",
)
@click.option("--no-worker", is_flag=True, help="Leave background work to `turnledger worker`.")
def serve_command(host: str, port: int, workers: int | None, no_worker: bool) -> None:
    """Run the portal, the API and the background worker."""

    def announce(runtime: Runtime) -> None:
        click.echo(
            f"turnledger ({runtime.deployment.payments}) is at {runtime.settings.listen_url}"
        )

    _serve(None, host, port, workers, not no_worker, "INFO", announce)


@click.command()
@_host
@_port
def demo_command(host: str, port: int) -> None:
    """Run a sandbox of its own, with sample data."""
    own = settings.Settings(settings.load().home / "demo")
    _serve(
        own, host, port, None, True, "WARNING", lambda runtime: click.echo(demo.prepare(runtime))
    )


@click.command()
def worker() -> None:
    """Run the background worker alone. Several may run at once."""
    logging.config.dictConfig(logs.config("INFO"))
    with session.connected() as runtime:
        runtime.check_roles()
        runtime.check_secret_key()
        children.run_worker(runtime)


COMMANDS = [serve_command, demo_command, worker]
