"""The parser alone: a right value, a refused row or a message with the cause, and never a crash."""

import io
import json
import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.core import formulas
from engine.errors import Problem
from portal.importer.columns import UsageColumns
from portal.importer.options import Options
from portal.importer.rows import Reader
from portal.importer.source import MAX_ROW_CHARACTERS, open_source

NOW = datetime(2026, 12, 31, tzinfo=UTC)
BERLIN = ZoneInfo("Europe/Berlin")
GIVEN = {"tenant": "t", "provider": "p", "model": "m"}


def read(content, **options):
    """Each row's body, or the reason for refusing it."""
    options = Options(**GIVEN | options)
    data = content.encode() if isinstance(content, str) else content
    file = io.TextIOWrapper(io.BytesIO(data), options.encoding, newline="")
    reader = Reader(open_source(file, UsageColumns(options)), options, NOW)
    reader.check(lambda count: None)
    return [row.refusal or json.loads(row.body) for row in reader.rows()]


def column(name, *cells, **options):
    return read(f"event_id|{name}\n" + "".join(f"e|{cell}\n" for cell in cells), **options)


@pytest.mark.parametrize(
    "text",
    [
        "2026-11-30T13:05:00Z",
        "2026-11-30 14:05:00",
        "2026-11-30 13:05:00+00",
        "2026-11-30 15:05 GMT+2",
        "2026/11/30 14:05 CET",
        "20261130T130500Z",
        "30.11.2026, 14:05",
        "30/11/26 14:05",
        "11/30/2026 2:05\u202fPM",
        "30-Nov-26 14:05",
        "November 30th, 2026 at 2:05 p.m.",
        "Mon, 30 Nov 2026 08:05:00 -0500",
        "Mon Nov 30 13:05:00 UTC 2026",
        "1796043900",
        "1796043900000",
        "46356,5868055556",
    ],
)
def test_a_moment_is_read_in_its_common_spellings(text):
    assert column("time", text, timezone=BERLIN)[0]["occurred_at"] == "2026-11-30T13:05:00Z"


@pytest.mark.parametrize("text", ["soon", "Nov 30", "14:05", "2026-02-30", "Nov 30 2026 2pm"])
def test_a_moment_is_never_completed_by_guessing(text):
    assert "is not a date and time" in column("time", text, timezone=BERLIN)[0]


def test_other_rows_or_an_option_settle_an_ambiguity():
    utc = ZoneInfo("UTC")

    assert "-02-01T" in column("date", "01/02/2026", "13/02/2026", timezone=utc)[0]["occurred_at"]
    assert "-01-02T" in column("date", "01/02/2026", "02/13/2026", timezone=utc)[0]["occurred_at"]
    assert "-01-02T" in column("date", "1/2/26", timezone=utc, date_order="mdy")[0]["occurred_at"]
    assert column("units", "1.000", "2,0")[0]["units"] == 1000
    assert column("units", "1.000", "2.0")[0]["units"] == 1
    assert column("units", "1.234", decimal_mark=",")[0]["units"] == 1234
    assert "not a whole number" in column("units", "1.234", decimal_mark=".")[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("event_id,time\na,2026-03-29 02:30", "never happened in Europe/Berlin"),
        ("event_id,time\na,2026-10-25 02:30", "happened twice in Europe/Berlin"),
        ("event_id,time\na,2026-10-20 02:30 CST", "is in CST"),
        ("event_id,time\na,1/2/2026\nb,13/2/2026\nc,2/13/2026", "line 2: occurred_at “1/2/2026”"),
        ("event_id;input\na;1.000\nb;1.0\nc;1,0", "line 2: input “1.000” is ambiguous"),
        ("event_id,input\na,1.23E+08", "rounded by a spreadsheet"),
        ("event_id,input,ouput\na,1,2", "unknown column “ouput”"),
        ('{"event_id": "a"}\n{"event_id": "b", "ouput": 1}', "line 2: unknown column “ouput”"),
        ("event_id,input,input_tokens\na,1,2", "both give input"),
        ("event_id,input_tokens,cached_tokens\na,2,1", "may or may not include"),
        ("event_id,,input\na,5,1", "column 2, which has no heading"),
        ("tenant,input\na,1", "no event_id column"),
        ('event_id,input\n"a,1\nb,2', "line 2: the quotes do not pair up"),
        ('[{"event_id": "a"}]', "not JSON Lines"),
        ("a,b\n1,2", "no header"),
        ("\n", "empty"),
        pytest.param("event_id,input\n" + "x" * (MAX_ROW_CHARACTERS + 1), "at most", id="long"),
        pytest.param('event_id,input\n"' + "x\n" * MAX_ROW_CHARACTERS, "left open", id="open"),
    ],
)
def test_a_file_that_is_unclear_stops_with_the_cause(content, cause):
    with pytest.raises(Problem, match=re.escape(cause)):
        read(content, timezone=BERLIN)


def test_prompt_tokens_include_the_cached_ones_and_input_does_not():
    inclusive, short = read("event_id,prompt_tokens,cached_tokens\na,100,30\nb,10,30")
    [apart] = read("event_id,input_tokens,cache_read_input_tokens\na,100,30")

    assert inclusive["tokens"] == {"input": 70, "cache_read": 30}
    assert "cannot be fewer" in short
    assert apart["tokens"] == {"input": 100, "cache_read": 30}


def test_columns_can_be_mapped_ignored_or_hold_json():
    content = 'Request,Note,usage\n"=""007""",x,"{""prompt_tokens"": 5}"\nb,y,{oops'

    good, bad = read(content, mapped={"request": "Event ID"}, ignored=("NOTE",))

    assert good == GIVEN | {"event_id": "007", "usage": {"prompt_tokens": 5}}
    assert "usage is not valid JSON" in bad


def test_json_lines_may_spell_counts_loosely_and_follow_a_stray_line():
    stray, row = read('# usage\n{"event_id": 7, "tokens": {"input": 5.0, "output": "１２"}}')

    assert "not a JSON object" in stray
    assert row == GIVEN | {"event_id": "7", "tokens": {"input": 5, "output": 12}}


def test_a_row_of_totals_or_of_both_kinds_is_not_charged():
    zeros, both, total = read("event_id,units,input\na,2,0\nb,2,5\nTotal,4,0", meter="page")

    assert zeros == {"tenant": "t", "event_id": "a", "event_type": "page", "units": 2}
    assert "both" in both
    assert "row of totals" in total


FIELDS = ["units", "input", "prompt_tokens", "time", "usage", "tokens", "tags", "tenant", "meter"]
PIECES = [*"0129.,:/-+ TZEe'\"{}[];\r\n\0²٣", "2026", "0001", "9999", "12", "Nov", "pm", "UTC"]
cells = st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.text(max_size=10)
values = st.recursive(
    cells | st.integers() | st.floats() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(cells, inner, max_size=2),
    max_leaves=3,
)
files = st.one_of(
    st.binary(max_size=60),
    cells.map("event_id,units,time\n".__add__),
    st.builds("event_id|{}\na|{}\n{}|{}".format, st.sampled_from(FIELDS), cells, cells, cells),
    st.dictionaries(st.sampled_from(FIELDS), values, max_size=3).map(
        lambda item: json.dumps({"event_id": "a"} | item)
    ),
)


@settings(max_examples=800)
@given(files, st.sampled_from([None, BERLIN]))
def test_any_file_gives_rows_or_a_clean_problem(content, zone):
    try:
        outcomes = read(content, timezone=zone)
    except Problem as problem:
        outcomes = [problem.detail]

    assert all(each and (isinstance(each, str) or "event_id" in each) for each in outcomes)


@given(st.text("'=+-@ \ta", max_size=5))
def test_defused_text_is_no_formula_and_comes_back_exactly(text):
    assert not formulas.defuse(text).lstrip().startswith(tuple("=+-@"))
    assert formulas.restore(formulas.defuse(text)) == text
