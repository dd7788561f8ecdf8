"""Ninety days of made-up usage, loaded through the debit itself."""

import itertools
import multiprocessing
import random
import uuid
from datetime import datetime
from typing import Any

from engine.billing import Billing
from engine.core.periods import DAY, utcnow
from engine.outcomes import Billed

BIG = "w0"
DAYS, PREPAID, POSTPAID, USERS = 90, 1000, 9000, 2000
MODELS = [
    ("openai", "gpt-4o", 40),
    ("anthropic", "claude-sonnet-4-6", 30),
    ("openai", "gpt-5-mini", 20),
    ("google", "gemini-2.5-flash", 9.99),
    ("anthropic", "claude-opus-4-8", 0.01),
]
_WEIGHTS = list(itertools.accumulate(model[2] for model in MODELS))


def _item(chance: random.Random, tenant: str, at: datetime) -> dict[str, Any]:
    # A few end users account for most of the use.
    user = int((USERS if tenant == BIG else 10) * chance.random() ** 3)
    item: dict[str, Any] = {
        "tenant": tenant,
        "event_id": str(uuid.UUID(int=chance.getrandbits(128))),
        "occurred_at": at,
        "user": f"user-{user}",
    }
    if (draw := chance.random()) < 0.25:
        item["tags"] = [f"tag-{int(draw * 20)}"]
    if draw > 0.95:
        return item | {"event_type": "page", "units": chance.randint(1, 9)}
    item["provider"], item["model"], _ = chance.choices(MODELS, cum_weights=_WEIGHTS)[0]
    if draw > 0.94:
        return item | {"prompt_bytes": 4000}
    return item | {
        "tokens": {"input": chance.randint(200, 4000), "output": chance.randint(20, 800)}
    }


def _load(url: str, batches: range, total: int, end: datetime) -> None:
    """Of each thousand rows, 200 are the big tenant's, 600 other prepaid and 200 postpaid."""
    billing = Billing(url)
    for number in batches:
        chance = random.Random(f"{total} {number}")
        tenants = [BIG] * 200
        tenants += [f"w{chance.randrange(1, PREPAID)}" for _ in range(60)] * 10
        tenants += [f"p{chance.randrange(POSTPAID)}" for _ in range(40)] * 5
        chance.shuffle(tenants)
        items = [
            _item(chance, tenant, end - DAYS * DAY * (1 - (number + n / 1000) / total))
            for n, tenant in enumerate(tenants)
        ]
        if refused := next((o for o in billing.debit(items) if not isinstance(o, Billed)), None):
            raise RuntimeError(refused)


def load(url: str, rows: int) -> None:
    total = rows // 1000
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(_load, [(url, range(half, total, 2), total, utcnow()) for half in range(2)])
