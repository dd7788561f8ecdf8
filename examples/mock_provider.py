"""A stand-in for OpenAI and Anthropic on loopback. It needs no key and costs nothing.

Every answer is the same sentence, with the same usage.
"""

import argparse
import contextlib
import json
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

WORDS = ["Every ", "turn ", "is ", "billed ", "exactly ", "once."]
ANSWER = "".join(WORDS)
INPUT_TOKENS, OUTPUT_TOKENS = 1000, 200
_MAX_PAUSE_SECONDS = 30


@dataclass
class Script:
    """How to answer one request. `after` counts the words streamed before a cut or a pause."""

    status: int = 200
    cut: bool = False
    pause: threading.Event | None = None
    after: int = 2
    usage: bool = True
    text: str | None = None
    extra: Json | None = None
    events: list[Json] | None = None


def _chat(request: Json, script: Script) -> tuple[Json, Iterator[Json]]:
    counts = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    usage = counts | {"total_tokens": sum(counts.values())} if script.usage else None
    base = {"id": "chat", "created": 1, "model": request["model"]} | (script.extra or {})
    message = {"role": "assistant", "content": script.text or ANSWER}
    last = {"index": 0, "finish_reason": "stop"}

    def events() -> Iterator[Json]:
        chunk = base | {"object": "chat.completion.chunk"}
        for n, word in enumerate(WORDS):
            delta = {"content": word} | ({} if n else {"role": "assistant"})
            yield chunk | {"choices": [{"index": 0, "delta": delta}]}
        yield chunk | {"choices": [last | {"delta": {}}]}
        if usage and request.get("stream_options", {}).get("include_usage"):
            yield chunk | {"choices": [], "usage": usage}

    whole = {"object": "chat.completion", "choices": [last | {"message": message}], "usage": usage}
    return base | whole, events()


def _response(request: Json, script: Script) -> tuple[Json, Iterator[Json]]:
    counts = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    usage = counts | {"total_tokens": sum(counts.values())} if script.usage else None
    base = {"id": "resp", "object": "response", "model": request["model"]} | (script.extra or {})
    part = {"type": "output_text", "text": script.text or ANSWER, "annotations": []}
    item = {"id": "msg", "type": "message", "role": "assistant", "content": [part]}
    whole = base | {"status": "completed", "output": [item], "usage": usage}

    def events() -> Iterator[Json]:
        at = {"item_id": "msg", "output_index": 0, "content_index": 0}
        yield {"type": "response.created", "response": base | {"output": [], "usage": None}}
        yield at | {"type": "response.output_item.added", "item": item | {"content": []}}
        yield at | {"type": "response.content_part.added", "part": part | {"text": ""}}
        for word in WORDS:
            yield at | {"type": "response.output_text.delta", "delta": word, "logprobs": []}
        yield {"type": "response.completed", "response": whole}

    return whole, events()


def _message(request: Json, script: Script) -> tuple[Json, Iterator[Json]]:
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    base = {"id": "msg", "type": "message", "role": "assistant", "model": request["model"]}
    base |= script.extra or {}

    def events() -> Iterator[Json]:
        start = base | {"content": [], "usage": usage | {"output_tokens": 1}}
        yield {"type": "message_start", "message": start}
        block = {"type": "text", "text": ""}
        yield {"type": "content_block_start", "index": 0, "content_block": block}
        for word in WORDS:
            delta = {"type": "text_delta", "text": word}
            yield {"type": "content_block_delta", "index": 0, "delta": delta}
        yield {"type": "content_block_stop", "index": 0}
        for so_far in (OUTPUT_TOKENS // 2, OUTPUT_TOKENS):
            running = {"input_tokens": None, "output_tokens": so_far}
            yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": running}
        yield {"type": "message_stop"}

    content = [{"type": "text", "text": script.text or ANSWER}]
    return base | {"content": content, "stop_reason": "end_turn", "usage": usage}, events()


def _embedding(request: Json, script: Script) -> tuple[Json, Iterator[Json]]:
    usage = {"prompt_tokens": INPUT_TOKENS, "total_tokens": INPUT_TOKENS}
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    return {"object": "list", "model": request["model"], "data": data, "usage": usage}, iter(())


def _count(request: Json, script: Script) -> tuple[Json, Iterator[Json]]:
    return {"input_tokens": INPUT_TOKENS}, iter(())


_ROUTES = {
    "/v1/chat/completions": _chat,
    "/v1/responses": _response,
    "/v1/embeddings": _embedding,
    "/v1/messages": _message,
    "/v1/messages/count_tokens": _count,
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "MockProvider"

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Keep the chat's terminal quiet."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script = self.server.scripts.popleft() if self.server.scripts else Script()
        self.server.requests.append(request)
        route = _ROUTES.get(self.path.partition("?")[0])
        if route is None or script.status != 200:
            error = {"error": {"type": "mock_error", "message": "refused"}}
            self._send_json(script.status if route else 404, error)
            return
        whole, events = route(request, script)
        if request.get("stream"):
            self._stream(iter(script.events or events), script, done=route is _chat)
        elif self._goes_on(script):
            self._send_json(200, whole)

    def _goes_on(self, script: Script) -> bool:
        if script.pause:
            script.pause.wait(_MAX_PAUSE_SECONDS)
        self.close_connection = script.cut
        return not script.cut

    def _send_json(self, status: int, body: Json) -> None:
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(content)

    def _stream(self, events: Iterator[Json], script: Script, *, done: bool) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            data = json.dumps(event)
            if f'"{WORDS[script.after]}"' in data and not self._goes_on(script):
                return
            name = f"event: {event['type']}\n" if "type" in event else ""
            self._chunk(f"{name}data: {data}\n\n")
        if done:
            self._chunk("data: [DONE]\n\n")
        self._chunk("")

    def _chunk(self, text: str) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(text.encode()), text.encode()))


class MockProvider(ThreadingHTTPServer):
    """Serves inside a `with` block. Each of `scripts` shapes one answer, in order."""

    request_queue_size = 128

    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.scripts: deque[Script] = deque()
        self.requests: deque[Json] = deque(maxlen=1000)

    def __enter__(self) -> "MockProvider":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8100)
    with MockProvider(parser.parse_args().port) as mock, contextlib.suppress(KeyboardInterrupt):
        print(f"OPENAI_BASE_URL={mock.url}/v1 ANTHROPIC_BASE_URL={mock.url}", flush=True)
        threading.Event().wait()
