"""Bodies of the API beyond the engine's own requests. The reference is generated from them."""

from datetime import date, datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from engine.core.models.payments import Purpose, TopupState
from engine.core.validation import Name
from engine.invoicing.invoices import InvoiceState
from engine.metering.requests import MAX_BATCH, Moment, Request
from engine.tenants.tenants import ID_PATTERN

Amount = Annotated[
    str,
    Meta(
        description="A decimal string in whole currency units.",
        examples=["12.50"],
        extra_json_schema={"pattern": r"^-?[0-9]+(\.[0-9]+)?$"},
    ),
]
EffectiveFrom = Annotated[Moment | None, Meta(description="By default, now. Never in the past.")]
StripeCustomer = Annotated[
    Name, Meta(description="A customer of yours at Stripe. By default, one is made when needed.")
]


class Batch[T](Request):
    """Each item is answered as if it came alone, in order."""

    items: Annotated[list[T], Meta(max_length=MAX_BATCH)]


RateCard = Annotated[Name, Meta(description="A card that `turnledger pin` made, or `default`.")]


class NewTenant(Request):
    id: Annotated[str, Meta(extra_json_schema={"pattern": ID_PATTERN}, description="Your own id.")]
    name: Name
    billing: Literal["prepaid", "postpaid"] = "prepaid"
    timezone: Annotated[Name, Meta(description="An IANA name. It never changes.")] = "UTC"
    email: Annotated[Name | None, Meta(description="Where invoices and alerts go.")] = None
    rate_card: RateCard | None = None
    stripe_customer: StripeCustomer | None = None


class TenantChange(Request):
    name: Name | UnsetType = UNSET
    billing: Literal["prepaid", "postpaid"] | UnsetType = UNSET
    email: Name | UnsetType | None = UNSET
    suspended: bool | UnsetType = UNSET
    rate_card: RateCard | UnsetType = UNSET
    stripe_customer: StripeCustomer | UnsetType = UNSET


class PerMillion(Request, omit_defaults=True):
    """The provider's cost of a million. Give `input` and `output`, or the rate of a measure.

    A missing rate keeps the catalogue's proportion to input, and a missing fee is the catalogue's.
    For a model that it does not list, a missing rate is that of the class that contains it.
    """

    input: Amount | None = None
    output: Amount | None = None
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    cache_write_1h: Amount | None = None
    cache_write_12h: Amount | None = None
    input_audio: Amount | None = None
    input_image: Amount | None = None
    input_video: Amount | None = None
    cache_audio_read: Amount | None = None
    cache_image_read: Amount | None = None
    output_audio: Amount | None = None
    output_image: Amount | None = None
    output_video: Amount | None = None
    output_reasoning: Amount | None = None
    output_citation: Amount | None = None
    web_searches: Amount | None = None
    file_searches: Amount | None = None
    code_executions: Amount | None = None
    requests: Amount | None = None
    audio_seconds: Amount | None = None
    characters: Amount | None = None
    pages: Amount | None = None
    rerank_searches: Amount | None = None
    text_messages: Amount | None = None


class SameAs(Request):
    """The model whose price a deployment or alias has, now and after every change."""

    provider: Name
    model: Name


class NewPrice(Request, omit_defaults=True):
    """Give `per_million` or `same_as`."""

    provider: Name
    model: Name
    per_million: PerMillion | None = None
    same_as: SameAs | None = None
    flat: Annotated[bool, Meta(description="The same rates on every tier and prompt.")] = False
    effective_from: EffectiveFrom = None


class NewMeter(Request):
    event_type: Name
    unit_price: Annotated[Amount, Meta(description="The sale price. No markup is added.")]
    effective_from: EffectiveFrom = None


class NewExchangeRate(Request):
    per_usd: Annotated[Amount, Meta(description="What one US dollar costs in your currency.")]
    effective_from: EffectiveFrom = None


class NewTopup(Request):
    """With `invoice`, Stripe emails one. If the code covers it all, it is credited at once."""

    amount: Amount
    method: Literal["checkout", "invoice"] = "checkout"
    promotion_code: Name | None = None
    return_url: (
        Annotated[str, Meta(max_length=2000, description="Where the buyer goes after Checkout.")]
        | None
    ) = None


class NewPortalLink(Request):
    role: Literal["viewer", "owner"]


class BudgetKey(Request):
    period: Literal["day", "month"]
    user: Annotated[Name | None, Meta(description='One end user, or "*" for each.')] = None


class NewBudget(BudgetKey, kw_only=True):
    amount: Amount


class Paging(Request):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: Annotated[str, Meta(max_length=2000)] | None = None


class Dated(Paging):
    start: Annotated[date | None, Meta(description="The tenant's day.")] = field(
        default=None, name="from"
    )
    end: Annotated[date | None, Meta(description="Included.")] = field(default=None, name="to")


class LedgerQuery(Dated):
    kind: Literal["topup", "usage", "refund", "dispute", "reinstatement"] | None = None


class UsageQuery(Dated):
    model: Annotated[Name | None, Meta(description="Any spelling finds all of them.")] = None
    meter: Name | None = None
    user: Name | None = None
    tag: Name | None = None
    event_id: Name | None = None
    estimated: bool | None = None
    late: bool | None = None


class SummaryQuery(UsageQuery):
    by: Literal["day", "model", "user", "tag"] = "day"
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000


class TokenCounts(Struct, gc=False):
    input: int
    cache_read: int
    cache_write: int
    output: int


class Receipt(Struct, gc=False):
    """`ledger_entry_id` and `balance` are null for postpaid usage. `status` is set in a batch."""

    billed: bool
    duplicate: bool
    usage_id: str
    ledger_entry_id: str | None
    charge: Amount
    balance: Amount | None
    estimated: bool
    tokens: TokenCounts | None
    status: int | UnsetType = UNSET


class Problem(Struct, gc=False):
    """An RFC 9457 problem document. `code` is stable; `field` names the input at fault."""

    type: str
    title: str
    status: int
    code: str
    detail: str
    field: str | UnsetType = UNSET
    billed: bool | UnsetType = UNSET
    required: Amount | UnsetType = UNSET
    available: Amount | UnsetType | None = UNSET
    unpaid: bool | UnsetType = UNSET


class EventConflict(Receipt, kw_only=True, gc=False):
    """A problem document that also carries the first receipt."""

    type: str
    title: str
    code: str
    detail: str
    field: str


class HoldPlaced(Struct):
    """`available` is null for a postpaid tenant."""

    held: Amount
    available: Amount | None
    expires_at: datetime
    duplicate: bool = False


class HoldTaken(Struct):
    """Another attempt holds this id or has billed it. Do not call the provider."""

    duplicate: bool
    state: Literal["held", "billed"]


class HoldReleased(Struct):
    released: bool


class Listing[T](Struct):
    data: list[T]
    next: str | None


class Tenant(Struct):
    id: str
    name: str
    billing: Literal["prepaid", "postpaid"]
    timezone: str
    email: str | None
    suspended: bool
    stripe_customer: str | None
    rate_card: str


class Wallet(Struct):
    balance: Amount
    held: Amount
    available: Amount
    unpaid: Amount
    unbilled: Amount
    currency: str


class LedgerEntry(Struct):
    id: str
    seq: int
    kind: str
    amount: Amount
    balance_after: Amount
    usage_id: str | None
    topup_id: str | None
    posted_at: datetime


class UsageRow(Struct):
    id: str
    event_id: str
    charge: Amount
    estimated: bool
    late: bool
    occurred_at: datetime
    recorded_at: datetime
    ledger_entry_id: str | None
    invoice_id: str | None
    invoiced_at: datetime | None
    provider: str | None
    model: str | None
    tokens: TokenCounts | None
    event_type: str | None
    units: int | None
    user: str | None
    tags: list[str]
    canonical_model: Annotated[str | None, Meta(description="The name that reports use.")]
    corrected: Annotated[Amount | None, Meta(description="What was given back of the charge.")]
    correction_id: str | None


class UsageGroup(Struct):
    """By user, the key null gathers the usage that names none. By tag, an event counts under each
    of its tags. By model, the key is the canonical name."""

    key: str | None
    count: int
    charge: Amount


class Topup(Struct):
    """`state` is `status` in finer detail. `checkout_url` is where it is paid."""

    id: str
    status: Literal["open", "processing", "paid", "failed", "expired", "mismatch"]
    amount: Amount
    payment_intent: str | None
    checkout_url: str | None
    receipt_url: str | None
    refunded: Amount
    disputed: Amount
    automatic: bool
    created_at: datetime
    purpose: Purpose
    state: TopupState
    correction_id: str | None


class InvoiceLine(Struct):
    """A turn counts as one unit."""

    period: str
    adjustment: bool
    item: str
    units: int
    unit_price: Amount | None
    amount: Amount
    correction_id: str | None


class Invoice(Struct):
    """`state` is `status` in finer detail. `owed` is what is left to pay, with any tax."""

    id: str
    period: str
    total: Amount
    amount_due: Amount
    carried_in: Amount
    carried_out: Amount
    status: Literal["carried", "open", "paid", "failed", "void", "uncollectible"]
    state: InvoiceState
    overdue: bool
    owed: Amount
    closed_at: datetime
    due_at: datetime | None
    url: str | None
    lines: list[InvoiceLine]


class Correction(Struct):
    """Prepaid rows come back as a top-up. Postpaid rows come off the next invoice."""

    id: str
    reason: str
    count: int
    amount: Amount
    topup_id: str | None
    invoice_id: str | None
    created_at: datetime


class PortalLink(Struct):
    url: str
    expires_at: datetime


class Budget(Struct):
    amount: Amount
    period: str
    user: str | None
    set_by: str
