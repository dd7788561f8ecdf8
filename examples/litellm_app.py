"""A tool loop on LiteLLM whose calls are billed to a tenant: litellm_app.py TENANT"""

import json
from typing import Any

import demo
import litellm

from turnledger_client import Turnledger

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def run_agent(ledger: Turnledger, provider_url: str) -> object:
    ledger.wrap(litellm)
    messages: list[Any] = [{"role": "user", "content": demo.QUESTION}]
    while True:
        reply = litellm.completion(
            "openai/gpt-4o", messages, tools=TOOLS, api_base=f"{provider_url}/v1", api_key="mock"
        )
        message = reply.choices[0].message
        messages.append(message.model_dump(warnings=False))
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = demo.weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    demo.main(run_agent)
