"""The price book as one process remembers it, until its version in the database moves."""

import functools
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from sqlalchemy import ColumnElement, select

from engine.core import deployment
from engine.core.database import Tx
from engine.core.models.price_withdrawals import PriceWithdrawal
from engine.core.models.prices import (
    ExchangeRate,
    Meter,
    Price,
    PriceBookVersion,
    PriceRates,
)
from engine.core.queries import Prepared
from engine.errors import UnknownMeter, UnknownModel
from engine.pricing import names, rate_cards, rates
from engine.pricing.versions import History, ModelPrices, SameAs, Version, in_force
from engine.usage import providers

_MAX_REMEMBERED = 10_000
_MAX_CHAIN = 5

Name = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Dated:
    """A meter's unit price, or an exchange rate."""

    id: int
    value: Decimal
    effective_from: datetime


@dataclass(frozen=True, slots=True)
class _Entry:
    """A row of `prices`, without its rates."""

    id: int
    provider: str
    model: str
    names: list[str]
    effective_from: datetime
    same_as_provider: str | None
    same_as_model: str | None


class _Catalogue:
    """One provider's list: each name's entries, oldest first."""

    def __init__(self, entries: list[_Entry]) -> None:
        self.by_name: dict[str, list[_Entry]] = {}
        for entry in entries:
            for name in entry.names:
                self.by_name.setdefault(name, []).append(entry)

    @functools.cached_property
    def index(self) -> names.Index:
        return names.Index({entries[-1].model for entries in self.by_name.values()})


class Edition:
    """The book at one version. Prices are read when they are first asked for."""

    def __init__(self, tx: Tx, version: int) -> None:
        self.version = version
        self.currency = deployment.load(tx).currency
        self.cards = rate_cards.in_force(tx)
        withdrawals = select(PriceWithdrawal.withdrawn_from, PriceWithdrawal.id)
        self.withdrawn = {(table, number) for table, number in tx.execute(withdrawals)}
        self.exchange_rates = [
            Dated(rate.id, rate.per_usd, rate.effective_from)
            for rate in tx.scalars(
                select(ExchangeRate).order_by(ExchangeRate.effective_from, ExchangeRate.id)
            )
            if (ExchangeRate.__tablename__, rate.id) not in self.withdrawn
        ]
        self._meters: dict[str, list[Dated]] = {}
        for meter in tx.scalars(select(Meter).order_by(Meter.effective_from, Meter.id)):
            if (Meter.__tablename__, meter.id) not in self.withdrawn:
                dated = Dated(meter.id, meter.unit_price, meter.effective_from)
                self._meters.setdefault(meter.event_type, []).append(dated)
        self._own: dict[str, list[_Entry]] | None = None
        self._listed_providers: frozenset[str] | None = None
        self._catalogues: dict[str, _Catalogue] = {}
        self._versions: dict[int, Version] = {}
        self._models: dict[Name, ModelPrices | None] = {}
        self._hints: dict[Name, str] = {}

    def has_meter(self, event_type: str) -> bool:
        return event_type in self._meters

    def meter(self, event_type: str, at: datetime) -> Dated:
        if event_type not in self._meters:
            raise UnknownMeter(f"there is no meter named {event_type}", "event_type")
        return in_force(self._meters[event_type], at)

    def per_usd(self, at: datetime) -> Decimal | None:
        """What a dollar of catalogue price costs here. None in a deployment that bills dollars."""
        if self.currency.code == "USD":
            return None
        if not self.exchange_rates:
            raise UnknownModel(
                f"this price is in USD and no exchange rate to {self.currency.code} is set", "model"
            )
        return in_force(self.exchange_rates, at).value

    def model(self, tx: Tx, provider: str, model: str) -> ModelPrices | None:
        """The prices of a model, in any spelling. `provider` is in lower case."""
        try:
            return self._models[provider, model]
        except KeyError:
            if len(self._models) >= _MAX_REMEMBERED:
                self._models, self._hints = {}, {}
            found = self._models[provider, model] = self._match(tx, (provider, model.lower()), ())
            return found

    def version_of(self, its_rates: rates.Rates) -> Version:
        return self._versions[its_rates.price_id]

    def canonical(self, tx: Tx, provider: str, model: str, at: datetime) -> Name:
        """The one provider and model that a stored name stands for, so that reports can join
        `GPT-4o`, `gpt-4o-2024-08-06` and a deployment that is priced as `gpt-4o`."""
        found = self.model(tx, provider, model)
        return found.canonical(at) if found else (providers.canonical(provider), model.lower())

    def no_price(self, tx: Tx, provider: str, model: str, field: str = "model") -> UnknownModel:
        if (provider, model) not in self._hints:
            self._hints[provider, model] = self._hint(tx, provider, model.lower())
        return UnknownModel(
            f"there is no price for the model {model} from {provider}{self._hints[provider, model]}"
            + ("; add one, or a same_as, with POST /v1/prices" if field == "model" else ""),
            field,
        )

    def _hint(self, tx: Tx, provider: str, model: str) -> str:
        """Only the catalogue's names are suggested, since the operator's own may be of
        deployments that one customer should not learn of."""
        search = names.search(provider, model)
        if search.lists[0] in self._providers(tx):
            wanted, lists = search.spellings[-1], (self._catalogue(tx, p) for p in search.lists)
            known = [name for each in lists for name in each.index.nearest(wanted)]
            what, near = "models", names.Index(known).nearest(wanted)
        else:
            what, near = "providers", names.Index(self._providers(tx)).nearest(provider)
        return f" (the nearest known {what}: {', '.join(near)})" if near else ""

    def _match(self, tx: Tx, name: Name, chain: tuple[Name, ...]) -> ModelPrices | None:
        """`chain` holds the names whose `same_as` led here."""
        if name in chain or len(chain) > _MAX_CHAIN:
            path = " → ".join(model for _, model in (*chain, name))
            raise UnknownModel(f"this would lead in a circle, or too far: {path}", "same_as")
        provider, search = name[0], names.search(*name)
        spellings, listed = search.spellings, self._listed(tx, search)
        if listed:
            # A dated release that the catalogue prices apart is not the undated model.
            model, by_name = listed[-1].model, self._catalogue(tx, listed[-1].provider).by_name
            same = [s for s in spellings if by_name.get(s, listed)[-1].model == model]
            spellings = list(dict.fromkeys([*same, model]))

        named = [self._own_prices(tx).get(spelling, []) for spelling in spellings]
        own = [[entry for entry in entries if entry.provider == provider] for entries in named]
        own += [
            [entry for entry in entries if providers.canonical(entry.provider) == host]
            for host in search.hosts
            for entries in named
        ]
        own = [history for n, history in enumerate(own) if history and history not in own[:n]]
        if not own and not listed:
            return None
        as_sent = set(names.undated(*name))
        return ModelPrices(
            [self._history(tx, entries, (*chain, name)) for entries in own],
            self._with_rates(tx, listed),
            respelled=not any(
                entry.provider == provider and as_sent.intersection(entry.names)
                for entries in (*own, listed)
                for entry in entries
            ),
        )

    def _listed(self, tx: Tx, search: names.Search) -> list[_Entry]:
        for provider in search.lists:
            by_name = self._catalogue(tx, provider).by_name
            for spelling in search.spellings:
                if spelling in by_name:
                    return by_name[spelling]
        return []

    def _history(self, tx: Tx, entries: list[_Entry], chain: tuple[Name, ...]) -> History:
        history: History = []
        for entry in entries:
            if entry.same_as_provider is None or entry.same_as_model is None:
                history += self._with_rates(tx, [entry])
            elif target := self._match(tx, (entry.same_as_provider, entry.same_as_model), chain):
                history.append(SameAs(entry.id, entry.effective_from, target))
            else:
                raise self.no_price(tx, entry.same_as_provider, entry.same_as_model, "same_as")
        return history

    def _with_rates(self, tx: Tx, entries: list[_Entry]) -> list[Version]:
        if unread := {entry.id: entry for entry in entries if entry.id not in self._versions}:
            found = rates.by_price(rates.load(tx, PriceRates.price_id.in_(unread)))
            for e in unread.values():
                version = Version(e.id, e.provider, e.model, e.effective_from, found[e.id])
                self._versions[e.id] = version
        return [self._versions[entry.id] for entry in entries]

    def _own_prices(self, tx: Tx) -> dict[str, list[_Entry]]:
        if self._own is None:
            own = _entries(tx, Price.source == "operator")
            live = [entry for entry in own if (Price.__tablename__, entry.id) not in self.withdrawn]
            self._own = _Catalogue(live).by_name
        return self._own

    def _providers(self, tx: Tx) -> frozenset[str]:
        if self._listed_providers is None:
            listed = select(Price.provider).where(Price.source == "catalogue").distinct()
            self._listed_providers = frozenset(tx.scalars(listed))
        return self._listed_providers

    def _catalogue(self, tx: Tx, provider: str) -> _Catalogue:
        if provider not in self._providers(tx):
            return _Catalogue([])
        if provider not in self._catalogues:
            which = (Price.provider == provider) & (Price.source == "catalogue")
            self._catalogues[provider] = _Catalogue(_entries(tx, which))
        return self._catalogues[provider]


def _entries(tx: Tx, which: ColumnElement[bool]) -> list[_Entry]:
    query = select(
        Price.id,
        Price.provider,
        Price.model,
        Price.names,
        Price.effective_from,
        Price.same_as_provider,
        Price.same_as_model,
    )
    rows = tx.execute(query.where(which).order_by(Price.effective_from, Price.id))
    return [_Entry(*row) for row in rows]


_VERSION = Prepared(select(PriceBookVersion.version))


class PriceBook:
    def __init__(self) -> None:
        self._edition: Edition | None = None

    def current(self, tx: Tx) -> Edition:
        [(version,)] = _VERSION.run(tx)
        return self.at_version(tx, version)

    def at_version(self, tx: Tx, version: int) -> Edition:
        edition = self._edition
        if edition is None or edition.version != version:
            edition = self._edition = Edition(tx, version)
        return edition
