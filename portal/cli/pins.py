"""The command that pins the terms of a rate card."""

import click

from engine.errors import Invalid
from portal.cli import session
lazy from engine.admin import pins, schema
lazy from engine.admin.pins import Terms
lazy from engine.money import format_amount, parse_amount, parse_decimal, plain
lazy from engine.pricing import rate_cards
lazy from portal.accounts import audit_log


def _described(terms: Terms) -> dict[str, str]:
    return {
        "markup": plain(terms.markup),
        "minimum charge": format_amount(terms.minimum),
        **{f"markup of {key}": plain(markup) for key, markup in terms.models.items()},
        **{f"unit price of {name}": plain(price) for name, price in terms.meters.items()},
    }


@click.command()
@click.option("--rate-card", default="default", show_default=True, help="It is made if it is new.")
@click.option("--markup", help="For the whole card or, with --provider and --model, one model.")
@click.option("--provider")
@click.option("--model")
@click.option("--meter")
@click.option("--unit-price", help="With --meter: its price on this card.")
@click.option("--minimum-charge")
@click.option("--remove", is_flag=True, help="Drop the model's or the meter's own terms.")
def pin(
    rate_card: str,
    markup: str | None,
    provider: str | None,
    model: str | None,
    meter: str | None,
    unit_price: str | None,
    minimum_charge: str | None,
    remove: bool,
) -> None:
    """Pin terms on a rate card, from now on, or show them. Earlier rows keep theirs."""
    if bool(provider) != bool(model) or (model and bool(markup) == remove):
        raise Invalid("for one model, give --provider and --model, with --markup or --remove")
    if (unit_price and not meter) or (meter and bool(unit_price) == remove):
        raise Invalid("for a meter, give --meter, with --unit-price or --remove")
    if remove and not (model or meter):
        raise Invalid("--remove needs a model or a meter; a card itself stays for good")
    name = rate_cards.clean_name(rate_card, "--rate-card")
    factor = parse_decimal(markup.strip(), "--markup", 6) if markup else None
    with session.owning() as tx:
        schema.check_current(tx)
        terms, known = pins.present(tx, name), name in rate_cards.in_force(tx)
        if not known and not (markup or unit_price or minimum_charge):
            rate_cards.check_pinned(tx, name)
        before = _described(terms) if known else {}
        if provider and model:
            terms.models.pop(key := pins.model_key(tx, provider, model), None)
            terms.models |= {} if factor is None else {key: factor}
        elif factor is not None:
            terms.markup = factor
        if meter:
            terms.meters.pop(meter := pins.meter_name(tx, meter), None)
            if unit_price:
                terms.meters[meter] = parse_decimal(unit_price.strip(), "--unit-price", 18)
        if minimum_charge:
            terms.minimum = parse_amount(minimum_charge.strip(), "--minimum-charge")
        after = _described(terms)
        if changes := "; ".join(
            f"{what} from {before.get(what, 'none')} to {after.get(what, 'none')}"
            for what in before | after
            if before.get(what) != after.get(what)
        ):
            audit_log.record(tx, session.ACTOR, "rate card pinned", None, f"{name}: {changes}")
        # This comes last, since every debit waits from here until the commit.
        pins.pin(tx, terms)
    listed = ", ".join(f"{what} {value}" for what, value in after.items())
    click.echo(f"Pinned on {name}: {listed}.")


COMMANDS = [pin]
