"""An OpenAI Agents SDK agent whose calls are billed to a tenant: agents_app.py TENANT"""

import demo
from agents import Agent, Runner, function_tool, set_default_openai_client
from openai import AsyncOpenAI

from turnledger_client import Turnledger


def run_agent(ledger: Turnledger, provider_url: str) -> object:
    client = AsyncOpenAI(base_url=f"{provider_url}/v1", api_key="mock")
    set_default_openai_client(ledger.wrap(client))
    agent = Agent("forecaster", model="gpt-4o", tools=[function_tool(demo.weather)])
    return Runner.run_sync(agent, demo.QUESTION).final_output


if __name__ == "__main__":
    demo.main(run_agent)
