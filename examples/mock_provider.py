"""A stand-in for OpenAI, Anthropic and Gemini on loopback. It needs no key and costs nothing.

Every answer is the same sentence, with the same usage. Given tools, it first calls one of them.
"""

import argparse
import contextlib
import json
import re
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

WORDS = ["Every ", "turn ", "is ", "billed ", "exactly ", "once."]
ANSWER = "".join(WORDS)
INPUT_TOKENS, OUTPUT_TOKENS = 1000, 200
TOOL_ARGUMENTS = {"city": "Paris"}
# Environment variables that turn off the libraries' tracing, update checks and downloads.
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "HF_HUB_OFFLINE": "1",
}
_TOOL_RESULT = re.compile(r'"(tool|tool_result|function_call_output|function_?[rR]esponse)"')
_MAX_PAUSE_SECONDS = 30


@dataclass
class Script:
    """How to answer one request. `after` counts the words streamed before a cut or a pause.

    `extra` adds fields to the response, and `more_usage` to its usage. `at_limit` says that it
    reached the output limit.
    """

    status: int = 200
    cut: bool = False
    pause: threading.Event | None = None
    after: int = 2
    usage: bool = True
    at_limit: bool = False
    text: str | None = None
    extra: Json | None = None
    more_usage: Json = field(default_factory=dict)
    events: list[Json] | None = None


Answer = tuple[Json, Iterator[Json]]


def _tool_to_call(request: Json) -> str | None:
    """The first of the app's own tools, unless the conversation already has a tool's result."""
    history = json.dumps([request.get(name) for name in ("messages", "input", "contents")])
    if _TOOL_RESULT.search(history):
        return None
    for tool in request.get("tools") or ():
        listed = tool.get("functionDeclarations") or tool.get("function_declarations") or [tool]
        declared = tool.get("function") or listed[0]
        if "name" in declared and tool.get("type", "function") in ("function", "custom"):
            return str(declared["name"])
    return None


def _chat(request: Json, script: Script) -> Answer:
    counts = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    usage = (
        counts | {"total_tokens": sum(counts.values())} | script.more_usage
        if script.usage
        else None
    )
    base = {"id": "chat", "created": 1, "model": request["model"]} | (script.extra or {})
    message: Json = {"role": "assistant", "content": script.text or ANSWER}
    deltas: list[Json] = [{"content": word} for word in WORDS]
    last = {"index": 0, "finish_reason": "length" if script.at_limit else "stop"}
    if tool := _tool_to_call(request):
        function = {"name": tool, "arguments": json.dumps(TOOL_ARGUMENTS)}
        call = {"id": "call", "type": "function", "function": function}
        message |= {"content": None, "tool_calls": [call]}
        deltas, last["finish_reason"] = [{"tool_calls": [call | {"index": 0}]}], "tool_calls"

    def events() -> Iterator[Json]:
        chunk = base | {"object": "chat.completion.chunk"}
        for delta in (deltas[0] | {"role": "assistant"}, *deltas[1:]):
            yield chunk | {"choices": [{"index": 0, "delta": delta}]}
        yield chunk | {"choices": [last | {"delta": {}}]}
        if usage and request.get("stream_options", {}).get("include_usage"):
            yield chunk | {"choices": [], "usage": usage}

    whole = {"object": "chat.completion", "choices": [last | {"message": message}], "usage": usage}
    return base | whole, events()


def _response(request: Json, script: Script) -> Answer:
    usage = {
        "input_tokens": INPUT_TOKENS,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": OUTPUT_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    } | script.more_usage
    base = {"id": "resp", "object": "response", "created_at": 1, "model": request["model"]}
    part = {"type": "output_text", "text": script.text or ANSWER, "annotations": []}
    item: Json = {"id": "msg", "type": "message", "role": "assistant", "content": [part]}
    if tool := _tool_to_call(request):
        item = {"id": "fc", "type": "function_call", "call_id": "call", "name": tool}
        item["arguments"] = json.dumps(TOOL_ARGUMENTS)
    item["status"] = "completed"
    whole = base | {
        "status": "completed",
        "output": [item],
        "usage": usage if script.usage else None,
    }
    if script.at_limit:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    whole |= script.extra or {}

    def events() -> Iterator[Json]:
        at = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        yield {"type": "response.created", "response": base | {"output": [], "usage": None}}
        yield at | {"type": "response.output_item.added", "item": item | {"content": []}}
        if not tool:
            yield at | {"type": "response.content_part.added", "part": part | {"text": ""}}
            for word in WORDS:
                yield at | {"type": "response.output_text.delta", "delta": word, "logprobs": []}
        yield at | {"type": "response.output_item.done", "item": item}
        yield {"type": f"response.{whole['status']}", "response": whole}

    return whole, events()


def _message(request: Json, script: Script) -> Answer:
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS} | script.more_usage
    base = {"id": "msg", "type": "message", "role": "assistant", "model": request["model"]}
    base |= script.extra or {}
    block: Json = {"type": "text", "text": script.text or ANSWER}
    start: Json = {"text": ""}
    deltas = [{"type": "text_delta", "text": word} for word in WORDS]
    stop = {"stop_reason": "max_tokens" if script.at_limit else "end_turn"}
    if tool := _tool_to_call(request):
        block = {"type": "tool_use", "id": "call", "name": tool, "input": TOOL_ARGUMENTS}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(TOOL_ARGUMENTS)}]
        start, stop = {"input": {}}, {"stop_reason": "tool_use"}

    def events() -> Iterator[Json]:
        message = base | {"content": [], "usage": usage | {"output_tokens": 1}}
        yield {"type": "message_start", "message": message}
        yield {"type": "content_block_start", "index": 0, "content_block": block | start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": 0, "delta": delta}
        yield {"type": "content_block_stop", "index": 0}
        # Only the first event splits cache writes by their lifetime.
        totals = {name: count for name, count in usage.items() if name != "cache_creation"}
        yield {"type": "message_delta", "delta": stop, "usage": totals}
        yield {"type": "message_stop"}

    return {"content": [block], "usage": usage} | stop | base, events()


def _gemini(request: Json, script: Script) -> Answer:
    """`extra` goes into the candidate, where Gemini puts its grounding."""

    def chunk(part: Json, output_tokens: int, **candidate: object) -> Json:
        counts = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": output_tokens}
        usage = counts | {"totalTokenCount": sum(counts.values())} | script.more_usage
        content = {"role": "model", "parts": [part]}
        body = {"candidates": [{"content": content, **candidate}], "modelVersion": request["model"]}
        return body | ({"usageMetadata": usage} if script.usage else {})

    last = {"finishReason": "MAX_TOKENS" if script.at_limit else "STOP"} | (script.extra or {})
    if tool := _tool_to_call(request):
        call = chunk(
            {"functionCall": {"name": tool, "args": TOOL_ARGUMENTS}}, OUTPUT_TOKENS, **last
        )
        return call, iter([call])
    chunks = [chunk({"text": word}, count) for count, word in enumerate(WORDS[:-1], 1)]
    chunks.append(chunk({"text": WORDS[-1]}, OUTPUT_TOKENS, **last))
    return chunk({"text": script.text or ANSWER}, OUTPUT_TOKENS, **last), iter(chunks)


def _embedding(request: Json, script: Script) -> Answer:
    usage = {"prompt_tokens": INPUT_TOKENS, "total_tokens": INPUT_TOKENS}
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    return {"object": "list", "model": request["model"], "data": data, "usage": usage}, iter(())


def _count(request: Json, script: Script) -> Answer:
    return {"input_tokens": INPUT_TOKENS, "totalTokens": INPUT_TOKENS}, iter(())


def _scripted(request: Json, script: Script) -> Answer:
    """An endpoint that has no usual answer, and says only what the script gives it."""
    return script.extra or {}, iter(())


# By how the path ends.
_ROUTES = {
    "/chat/completions": _chat,
    "/responses": _response,
    "/embeddings": _embedding,
    "/messages": _message,
    ":generateContent": _gemini,
    ":streamGenerateContent": _gemini,
    "/count_tokens": _count,
    ":countTokens": _count,
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: MockProvider

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Keep the chat's terminal quiet."""

    def do_POST(self) -> None:
        path = self.path.partition("?")[0]
        content = self.rfile.read(int(self.headers["Content-Length"]))
        is_form = "multipart" in self.headers["Content-Type"]
        request = {"form": content.decode("latin-1")} if is_form else json.loads(content)
        script = self.server.scripts.popleft() if self.server.scripts else Script()
        self.server.requests.append(request)
        route = next((route for end, route in _ROUTES.items() if path.endswith(end)), _scripted)
        if route is _scripted and script == Script():
            script = Script(status=404)
        if script.status != 200:
            error = {"type": "mock_error", "code": script.status, "message": "refused"}
            self._send(script.status, json.dumps({"error": error}))
            return
        model_in_path = path.rpartition("/")[2].partition(":")[0]
        whole, events = route({"model": model_in_path} | request, script)
        if script.events or request.get("stream") or ":stream" in path:
            self._stream(iter(script.events or events), script, done=route is _chat)
        elif route is _scripted and script.text:
            self._send(200, script.text, "application/octet-stream")
        elif self._goes_on(script):
            self._send(200, json.dumps(whole))

    def _goes_on(self, script: Script) -> bool:
        if script.pause:
            script.pause.wait(_MAX_PAUSE_SECONDS)
        self.close_connection = script.cut
        return not script.cut

    def _send(self, status: int, body: str, content_type: str = "application/json") -> None:
        content = body.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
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

    def __enter__(self) -> MockProvider:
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
