"""A terminal chat that bills each answer to a tenant.

It reads TURNLEDGER_URL and TURNLEDGER_API_KEY, and talks to a mock provider unless told --live.
"""

import argparse
import contextlib
import sys
import uuid

from mock_provider import MockProvider
from openai import OpenAI, OpenAIError
from openai.types.chat import ChatCompletionMessageParam

from turnledger_client import Refused, Turnledger, TurnledgerError


def answer(client: OpenAI, model: str, history: list[ChatCompletionMessageParam]) -> str:
    words = []
    for chunk in client.chat.completions.create(model=model, messages=history, stream=True):
        words.append(chunk.choices[0].delta.content or "")
        print(words[-1], end="", flush=True)
    print()
    return "".join(words)


def chat(ledger: Turnledger, openai: OpenAI, tenant: str, model: str) -> None:
    conversation = uuid.uuid4().hex[:8]
    history: list[ChatCompletionMessageParam] = []
    print("Type a message. Ctrl-D ends the chat.")
    for number, line in enumerate(filter(str.strip, sys.stdin), 1):
        # The id names the message, so a second try at it could not be charged twice.
        client = ledger.wrap(openai, tenant, event_id=f"chat-{conversation}:{number}")
        question: ChatCompletionMessageParam = {"role": "user", "content": line.strip()}
        try:
            text = answer(client, model, [*history, question])
        except Refused as refusal:
            print(f"Not sent: {refusal.detail}")
        except (TurnledgerError, OpenAIError) as error:
            print(f"Failed: {error}")
        else:
            history += [question, {"role": "assistant", "content": text}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tenant")
    parser.add_argument("--model", default="gpt-4o")
    parser.add_argument("--live", action="store_true", help="call OpenAI, with OPENAI_API_KEY")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if options.live:
            openai = OpenAI()
        else:
            mock = stack.enter_context(MockProvider())
            openai = OpenAI(base_url=f"{mock.url}/v1", api_key="mock")
        try:
            ledger = stack.enter_context(Turnledger())
        except ValueError as error:
            parser.error(str(error))
        with contextlib.suppress(KeyboardInterrupt):
            chat(ledger, openai, options.tenant, options.model)


if __name__ == "__main__":
    main()
