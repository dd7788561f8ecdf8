"""Sends rows to the batch routes, keeping each tenant's order and waiting out an outage."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx2
import msgspec

from engine.errors import Invalid, Misconfigured, Unavailable
from engine.metering.requests import MAX_BATCH
from engine.money import Nanos, parse_amount
from portal.importer.rows import Row

# The server takes 4 MiB; proxies in front of it often take 1 MiB.
_BATCH_BYTES = 1_000_000
_TIMEOUT = httpx2.Timeout(60, connect=10)
_LONGEST_PAUSE_SECONDS = 5
_TRIES_AFTER_ERROR = 4
_PASSING = (408, 429, 500, 502, 503, 504)


@dataclass(slots=True)
class Totals:
    billed: int = 0
    estimated: int = 0
    duplicates: int = 0
    refused: int = 0
    valid: int = 0
    charged: Nanos = 0


class _Result(msgspec.Struct, gc=False):
    status: int
    charge: str = "0"
    estimated: bool = False
    code: str = ""
    detail: str = ""
    unpaid: bool = False


class _Reply(msgspec.Struct):
    results: list[_Result]


class _TryAgain(Exception):
    def __init__(self, cause: str, seconds: float = 0) -> None:
        self.cause, self.seconds = cause, seconds


_decode_reply = msgspec.json.Decoder(_Reply).decode


def batches(rows: list[Row]) -> Iterator[list[Row]]:
    """Batches of one kind each. A row may pass other tenants' rows, but never its own tenant's."""
    rounds: dict[int, list[Row]] = {}
    reached: dict[str, int] = {}
    for row in rows:
        if row.refusal is None:
            # Turns go in even rounds and events in odd ones.
            number = reached.get(row.tenant, 0)
            reached[row.tenant] = number = number + (number + row.is_event) % 2
            rounds.setdefault(number, []).append(row)
    for number in sorted(rounds):
        batch: list[Row] = []
        size = 0
        for row in rounds[number]:
            if batch and (len(batch) == MAX_BATCH or size + len(row.body) > _BATCH_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(row)
            size += len(row.body) + 1
        yield batch


class Sender:
    def __init__(self, url: str, key: str, retry_seconds: float, say: Callable[[str], None]):
        self._url, key = url.strip().rstrip("/").removesuffix("/v1"), key.strip()
        try:
            parts = urlsplit(self._url)
            httpx2.URL(self._url)
        except ValueError, httpx2.InvalidURL:
            parts = urlsplit("")
        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or parts.query
            or parts.fragment
        ):
            raise Invalid("--url must be the server's address, such as https://billing.example.com")
        if not (key and key.isascii() and key.isprintable()):
            raise Invalid("give an API key with the ingest scope, as --key or TURNLEDGER_API_KEY")
        self._retry_seconds, self._say = retry_seconds, say
        self._stopping = threading.Event()
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self._session = httpx2.Client(headers=headers, timeout=_TIMEOUT)

    def stop(self) -> None:
        """From any thread: send nothing after the request that is under way."""
        self._stopping.set()

    def close(self) -> None:
        self._session.close()

    def send(self, rows: list[Row], totals: Totals) -> None:
        """Count each row that is charged or known, and give each of the others its refusal."""
        for batch in batches(rows):
            self._deliver(batch, totals)

    def _deliver(self, batch: list[Row], totals: Totals) -> None:
        deadline, tries = time.monotonic() + self._retry_seconds, 0
        while not self._stopping.is_set():
            tries += 1
            try:
                results = self._post(batch)
            except _TryAgain as again:
                cause, asked = again.cause, again.seconds
            else:
                if results is None:
                    self._deliver(batch[: len(batch) // 2], totals)
                    self._deliver(batch[len(batch) // 2 :], totals)
                    return
                # A row that fails every time must not hold up the rest of the file.
                passing = (429, 503, 500) if tries < _TRIES_AFTER_ERROR else (429, 503)
                if not (batch := _count(batch, results, passing, totals)):
                    return
                cause, asked = next(r.detail for r in results if r.status in passing), 0
            if (left := deadline - time.monotonic()) <= 0:
                raise Unavailable(
                    f"stopped at line {batch[0].record.line}, as {self._url} is unavailable "
                    f"({cause}). Run the same command again: no row is charged twice"
                )
            if tries == 1:
                self._say(f"Trying {self._url} again for up to {left:.0f} s: {cause}")
            backoff = min(0.1 * 2 ** min(tries, 10), _LONGEST_PAUSE_SECONDS)
            self._stopping.wait(min(max(backoff, asked), left))

    def _post(self, batch: list[Row]) -> list[_Result] | None:
        """A result for each row, or None if the batch must be split to find the row at fault."""
        url = f"{self._url}/v1/{'events' if batch[0].is_event else 'turns'}/batch"
        body = b'{"items":[%b]}' % b",".join([row.body for row in batch])
        try:
            reply = self._session.post(url, content=body)
        except httpx2.TimeoutException:
            raise _TryAgain("no answer in time") from None
        except httpx2.HTTPError as error:
            if str(error).startswith("[SSL"):
                raise Misconfigured(f"no secure connection to {self._url}: {error}") from None
            raise _TryAgain("the connection failed") from None

        status = reply.status_code
        if status in _PASSING:
            asked = reply.headers.get("Retry-After", "")[:9]
            raise _TryAgain(f"it answered {status}", int(asked) if asked.isdecimal() else 0)
        if status == 401:
            raise Invalid(f"{self._url} does not accept the API key: it is wrong or revoked")
        if status == 403:
            raise Invalid(f"{self._url} answered 403: the API key needs the ingest scope")
        if status in (413, 422):
            detail = "the row is too large or too deeply nested for the server"
            return None if len(batch) > 1 else [_Result(422, code="invalid_request", detail=detail)]
        try:
            results = _decode_reply(reply.content).results if status == 200 else []
        except msgspec.DecodeError, UnicodeError:
            results = []
        if len(results) != len(batch):
            moved = f" and points to {reply.headers['Location']}" if reply.is_redirect else ""
            raise Misconfigured(
                f"{url} is not the ingest API: it answered {status}{moved}; check --url"
            )
        return results


def _count(
    batch: list[Row], results: list[_Result], passing: tuple[int, ...], totals: Totals
) -> list[Row]:
    """Record the final results. Returns the rows to send again."""
    again = []
    for row, result in zip(batch, results, strict=True):
        if result.status == 201:
            totals.billed += 1
            totals.estimated += result.estimated
            totals.charged += parse_amount(result.charge, "charge")
        elif result.status == 200:
            totals.duplicates += 1
        elif result.status in passing:
            again.append(row)
        else:
            kept = "; it is kept as unpaid, for the next top-up to settle" if result.unpaid else ""
            row.refusal = f"{result.code}: {result.detail}{kept}"
    return again
