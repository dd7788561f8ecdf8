"""Which field of the API a column, or a key of a JSON line, stands for."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from engine.errors import Invalid
from portal.importer.options import Options, Unclear, quote

# The file of refused rows adds these, and importing it again passes over them.
LINE, REASON = "import_line", "import_reason"
IGNORED = ""


def fold(name: str) -> str:
    return re.sub(r"[\s_.\-‐‑–\u200b]+", "", name).casefold()


class Columns(ABC):
    """`SPELLINGS` has each field's other names. A line that names `KEY` and one more is the header."""

    SPELLINGS: ClassVar[dict[str, str]]
    KEY: ClassVar[str]
    EXAMPLE: ClassVar[str]

    def __init__(self, options: Options) -> None:
        self._options = options
        self._mapped: dict[str, str] = {}
        self._listed = ", ".join(self.SPELLINGS)
        known = {
            fold(spelling): field
            for field, others in self.SPELLINGS.items()
            for spelling in (field, *others.split())
        }
        for name, target in options.mapped.items():
            if fold(target) not in known:
                raise Invalid(
                    f"--map: {quote(target)} is not a field; the fields are {self._listed}"
                )
            self._mapped[fold(name)] = known[fold(target)]
        ignored = dict.fromkeys(map(fold, (LINE, REASON, *options.ignored)), IGNORED)
        self._fields = known | self._mapped | ignored

    def field(self, name: str) -> str | None:
        return self._fields.get(fold(name))

    def resolve(self, names: Sequence[str]) -> list[str]:
        """The field for each name. A misspelt count would undercharge, so none is passed over."""
        if unknown := [name for name in names if self.field(name) is None]:
            raise Unclear(
                f"unknown column {', '.join(map(quote, unknown[:10]))}: rename it, or give "
                f"--map 'COLUMN=FIELD' or --ignore 'COLUMN'. The fields are {self._listed}"
            )
        fields = [self._fields[fold(name)] for name in names]
        named: dict[str, str] = {}
        for name, field in zip(names, fields, strict=True):
            if field and field in named:
                raise Unclear(
                    f"the columns {quote(named[field])} and {quote(name)} both give {field}: "
                    "remove or --ignore one, or join them if each holds a part"
                )
            named[field] = name
        return fields

    @abstractmethod
    def require(self, fields: Sequence[str]) -> None:
        """Refuse a header under which no row could be used."""


class UsageColumns(Columns):
    SPELLINGS: ClassVar = {
        "tenant": "tenant_id",
        "event_id": "",
        "occurred_at": "timestamp time date datetime",
        "user": "user_id end_user",
        "tags": "tag",
        "provider": "",
        "model": "",
        "service_tier": "tier",
        "usage": "usage_metadata",
        "tokens": "",
        "input": "input_tokens tokens_input tokens_in uncached_input_tokens",
        "prompt_tokens": "",
        "cache_read": "cache_read_tokens tokens_cache_read cache_read_input_tokens cached_tokens "
        "cached_input_tokens input_cached_tokens",
        "cache_write": "cache_write_tokens tokens_cache_write cache_write_input_tokens "
        "cache_creation_tokens cache_creation_input_tokens",
        "output": "output_tokens tokens_output tokens_out completion_tokens",
        "prompt_bytes": "",
        "completion_bytes": "",
        "event_type": "meter",
        "units": "quantity",
    }
    KEY, EXAMPLE = "event_id", "tenant,event_id,event_type,units"

    def resolve(self, names: Sequence[str]) -> list[str]:
        fields = super().resolve(names)
        named = dict(zip(fields, names, strict=True))
        # OpenAI counts its "cached" tokens inside input_tokens; Anthropic's "cache read" are apart.
        total, cached = named.get("input", ""), named.get("cache_read", "")
        if fold(total) == "inputtokens" and "cached" in fold(cached) and not self._is_mapped(total):
            raise Unclear(
                f"{quote(total)} may or may not include {quote(cached)}: give "
                f"--map '{total}=prompt_tokens' if it does, or --map '{total}=input' if not"
            )
        return fields

    def require(self, fields: Sequence[str]) -> None:
        options = self._options
        if "event_id" not in fields:
            raise Unclear(
                "there is no event_id column. Each row needs an id of its own, so that it is "
                "charged once only: add one, or give --map 'COLUMN=event_id'"
            )
        if "tenant" not in fields and not options.tenant:
            raise Unclear("there is no tenant column: add one, or give --tenant")
        if "units" in fields and ("event_type" in fields or options.meter):
            return
        if "units" in fields and "model" not in fields and not options.model:
            raise Unclear("there is no event_type column: add one, or give --meter")
        if ("event_type" in fields or options.meter) and "model" not in fields:
            raise Unclear("there is no units column: add one, or give --map 'COLUMN=units'")
        for field, given in (("provider", options.provider), ("model", options.model)):
            if field not in fields and not given:
                raise Unclear(f"there is no {field} column: add one, or give --{field}")

    def _is_mapped(self, name: str) -> bool:
        return fold(name) in self._mapped
