"""A pydantic-ai agent whose calls are billed to a tenant: pydantic_ai_app.py TENANT"""

import demo
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from turnledger_client import Turnledger
from turnledger_client.integrations.pydantic_ai import Billing


def run_agent(ledger: Turnledger, provider_url: str) -> object:
    provider = OpenAIProvider(base_url=f"{provider_url}/v1", api_key="mock")
    model = OpenAIChatModel("gpt-4o", provider=provider)
    agent = Agent(model, tools=[demo.weather], capabilities=[Billing(ledger)])
    return agent.run_sync(demo.QUESTION).output


if __name__ == "__main__":
    demo.main(run_agent)
