"""The commands that add to the price book."""

import click

from portal.cli import session
lazy from engine.money import plain
lazy from engine.pricing.rates import Terms
lazy from portal.actions import prices as actions


@click.group()
def prices() -> None:
    """The price book."""


@prices.command("set")
@click.argument("provider")
@click.argument("model")
@click.argument("rates", nargs=-1, metavar="[KIND=RATE]...")
@click.option(
    "--same-as", nargs=2, metavar="PROVIDER MODEL", help="Follow another model's price instead."
)
@click.option("--flat", is_flag=True, help="Use these rates on every tier and for long prompts.")
def set_price(
    provider: str, model: str, rates: tuple[str, ...], same_as: tuple[str, str] | None, flat: bool
) -> None:
    """Set, from now on, what a model costs you per million: input=2.50 output=10."""
    if bool(rates) == bool(same_as) or (flat and same_as):
        raise click.UsageError("give either rates, such as input=2.50 output=10, or --same-as")
    pairs = [rate.partition("=") for rate in rates]
    per_million = {kind.strip().lower().replace("-", "_"): rate.strip() for kind, _, rate in pairs}
    if len(per_million) < len(pairs) or not all(sign for _, sign, _ in pairs):
        raise click.UsageError("give each rate once, written like input=2.50")
    with session.acting() as actor:
        if same_as:
            actions.add_same_as(actor, provider, model, same_as, None)
        else:
            actions.add_price(actor, provider, model, per_million, None, flat=flat)
    click.echo("The price is added.")


def _headline(terms: list[Terms]) -> str:
    """The latest standard rates, per million."""
    latest = [
        t for t in terms if t.tier == "standard" and not t.above_tokens and t.from_minute is None
    ][-1]
    if latest.input:
        return f"${plain(latest.input)} in, ${plain(latest.output)} out"
    return ", ".join(f"${rate} {kind}" for kind, rate in latest.others.items())


@prices.command()
@click.option("--dry-run", is_flag=True, help="Show the changes and apply none.")
def sync(dry_run: bool) -> None:
    """Apply the installed genai-prices catalogue from now on. Your own prices win."""
    with session.acting() as actor:
        found = actions.sync_catalogue(actor, apply=not dry_run)
    for change in found:
        before = _headline(change.before) if change.before else "new"
        after = _headline(change.entry.terms)
        what = f"{before} -> {after}" if before != after else "other rates or names change"
        mine = " (your own price still wins)" if change.overridden else ""
        click.echo(f"{change.entry.provider} {change.entry.model}: {what}{mine}")
    click.echo(f"{len(found)} models {'would change' if dry_run else 'changed'}.")


@prices.command("exchange-rate")
@click.argument("rate")
def exchange_rate(rate: str) -> None:
    """Set, from now on, what one US dollar of catalogue price costs in your currency."""
    with session.acting() as actor:
        actions.add_exchange_rate(actor, rate.strip(), None)


COMMANDS = [prices]
