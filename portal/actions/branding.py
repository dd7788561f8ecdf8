"""Changing the operator's name, logo and colour."""

from portal.accounts import branding
from portal.actions.actor import Actor


def _described(brand: branding.Brand) -> dict[str, str]:
    logo = f"a picture of {len(brand.logo):,} bytes" if brand.logo else "none"
    return {"Name": brand.name, "Colour": brand.colour, "Logo": logo}


def change(actor: Actor, name: str, colour: str, upload: bytes, *, remove_logo: bool) -> None:
    """Without an upload the logo stays as it is, unless it is to be removed."""
    logo = branding.as_logo(upload) if upload else None
    with actor.within(None) as tx:
        before = branding.load(tx)
        branding.save(tx, name, colour, logo or (None if remove_logo else before.logo))
        after = branding.load(tx)
        actor.record_changes(tx, "branding changed", None, _described(before), _described(after))
