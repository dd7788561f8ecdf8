"""The operator's name, logo and colour."""

import colorsys
import io
import re
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert
lazy from PIL import Image

from engine.core.database import Tx
from engine.core.queries import Prepared
from engine.errors import Invalid
from engine.tenants.tenants import clean_name
from portal.accounts.models import Branding

MAX_LOGO_BYTES = 1024 * 1024
_LOGO_BOX = (480, 120)
_MIN_CONTRAST = 5.2


@dataclass(frozen=True, slots=True)
class Brand:
    name: str = "turnledger"
    colour: str = "#3452d9"
    logo: bytes | None = None


_STORED = Prepared(select(Branding.name, Branding.colour, Branding.logo))


def load(tx: Tx) -> Brand:
    stored = _STORED.run(tx)
    return Brand(*stored[0]) if stored else Brand()


def save(tx: Tx, name: str, colour: str, logo: bytes | None) -> None:
    match = re.fullmatch(r"#?([0-9a-f]{3}|[0-9a-f]{6})", colour.strip().lower())
    if not match:
        raise Invalid("the colour must be like #3452d9", "colour")
    digits = match[1] if len(match[1]) == 6 else "".join(digit * 2 for digit in match[1])
    values = {"name": clean_name(name), "colour": f"#{digits}", "logo": logo}
    new = insert(Branding).values(values)
    tx.execute(new.on_conflict_do_update(index_elements=[Branding.only_row], set_=values))


def as_logo(upload: bytes) -> bytes:
    """Redrawn as a small PNG, so that nothing but pixels is ever served."""
    refusal = Invalid(
        "the logo must be a PNG, JPEG or WebP of at most 1 MiB and 4,000 pixels a side", "logo"
    )
    try:
        with Image.open(io.BytesIO(upload), formats=["PNG", "JPEG", "WEBP"]) as image:
            if len(upload) > MAX_LOGO_BYTES or max(image.size) > 4000:
                raise refusal
            image.thumbnail(_LOGO_BOX)
            image.convert("RGBA").save(png := io.BytesIO(), "PNG")
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        raise refusal from None
    return png.getvalue()


def _luminance(rgb: tuple[float, ...]) -> float:
    r, g, b = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in rgb)
    return float(0.2126 * r + 0.7152 * g + 0.0722 * b)


def readable(colour: str, *, on_dark: bool) -> str:
    """The nearest shade of the colour that text can be read in."""
    hue, light, saturation = colorsys.rgb_to_hls(*(c / 255 for c in bytes.fromhex(colour[1:])))
    ground = 0.02 if on_dark else 1.0
    for step in range(101):
        shade = min(max(light + (step if on_dark else -step) / 100, 0), 1)
        rgb = colorsys.hls_to_rgb(hue, shade, saturation)
        low, high = sorted((ground, _luminance(rgb)))
        if (high + 0.05) / (low + 0.05) >= _MIN_CONTRAST:
            break
    return "#" + bytes(round(c * 255) for c in rgb).hex()
