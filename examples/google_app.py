"""Gemini with automatic function calling, billed to a tenant: google_app.py TENANT"""

import demo
from google import genai

from turnledger_client import Turnledger


def run_agent(ledger: Turnledger, provider_url: str) -> object:
    client = ledger.wrap(genai.Client(api_key="mock", http_options={"base_url": provider_url}))
    chat = client.chats.create(model="gemini-2.5-flash", config={"tools": [demo.weather]})
    return chat.send_message(demo.QUESTION).text


if __name__ == "__main__":
    demo.main(run_agent)
