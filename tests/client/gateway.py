"""A relay in front of the real server, which a test can make fail."""

import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.callers import Api


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        gateway, raw = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(raw)
        gateway.seen.append((self.path, body, len(raw)))
        fault = gateway.faults.popleft() if gateway.faults else None
        if fault == "busy" or (gateway.refusing and self.path.startswith(gateway.refusing)):
            self._answer(503, b"{}")
            return
        if fault == "too large":
            self._answer(413, b"<h1>Too large</h1>")
            return
        if fault == "first item fails":
            raw = json.dumps({"items": body["items"][1:]})
        headers = {name: self.headers[name] for name in ("Authorization", "Content-Type")}
        reply = gateway.upstream.post(self.path, data=raw, headers=headers)
        if fault == "first item fails":
            results = [{"status": 503, "code": "unavailable"}, *reply.json()["results"]]
            self._answer(200, json.dumps({"results": results}).encode())
        elif fault != "reply lost":
            self._answer(reply.status_code, reply.content)

    def _answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(content)


class Gateway(ThreadingHTTPServer):
    """`faults` apply to one request each. Paths that start with `refusing` get a 503."""

    def __init__(self, upstream_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = Api(upstream_url, ""), f"http://127.0.0.1:{self.server_port}"
        self.seen, self.faults, self.refusing, self.retry_after = [], deque(), None, "0"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def bodies(self, path):
        return [body for seen, body, _ in self.seen if seen == path]
