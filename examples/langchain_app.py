"""A LangChain agent whose calls are billed to a tenant: langchain_app.py TENANT"""

import demo
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from turnledger_client import Turnledger


def run_agent(ledger: Turnledger, provider_url: str) -> object:
    model = ChatOpenAI(model="gpt-4o", base_url=f"{provider_url}/v1", api_key=SecretStr("mock"))
    agent = create_agent(ledger.wrap(model), [demo.weather])
    result = agent.invoke({"messages": [{"role": "user", "content": demo.QUESTION}]})
    return result["messages"][-1].text


if __name__ == "__main__":
    demo.main(run_agent)
