"""The real server behind a proxy that fails on cue."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.harness import usd
from tests.importer.conftest import totals


@pytest.fixture
def proxy(site):
    """Each request takes the next of `faults`; once they run out, it is passed on."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            fault = server.faults.pop(0) if server.faults else None
            if isinstance(fault, int):
                return self.answer(fault, {})
            failed = []
            if fault in ("last item 500", "last item 503"):
                body["items"].pop()
                failed = [{"status": int(fault[-3:]), "code": "failed", "detail": "on cue"}]
            results = site.api.post(self.path, body).json()["results"] if body["items"] else []
            return (
                None if fault == "lost reply" else self.answer(200, {"results": results + failed})
            )

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def pages(tenant):
    return "tenant,event_id,meter,units\n" + "".join(f"{tenant.id},{n},page,1\n" for n in "abc")


@pytest.mark.parametrize(
    "faults", [[503, 429], ["last item 503", "last item 500"], ["lost reply"], [413]], ids=str
)
def test_a_brief_failure_is_waited_out_and_each_row_charged_once(site, importing, proxy, faults):
    tenant, proxy.faults = site.tenant("1"), list(faults)

    result = importing(pages(tenant), url=proxy.url)

    assert (result.exit_code, proxy.faults) == (0, [])
    assert int(totals(result)["Billed"]) + int(totals(result)["Duplicates"]) == 3
    assert site.balance(tenant) == usd("0.97")


def test_a_row_that_always_fails_is_refused_alone(site, importing, proxy):
    tenant, proxy.faults = site.tenant("1"), ["last item 500"] * 10

    result = importing(pages(tenant), url=proxy.url)

    assert (result.exit_code, totals(result)["Billed"], totals(result)["Refused"]) == (1, "2", "1")


def test_a_long_outage_stops_with_the_totals_and_a_second_run_finishes(site, importing, proxy):
    tenant, proxy.faults = site.tenant("1"), ["last item 503"]

    stopped = importing(pages(tenant), "--retry-for", 0, url=proxy.url)
    finished = importing(pages(tenant), url=proxy.url)

    assert (stopped.exit_code, totals(stopped)["Charged"]) == (1, "0.02")
    assert "stopped at line 4" in stopped.stderr
    assert (finished.exit_code, totals(finished)["Charged"]) == (0, "0.01")
