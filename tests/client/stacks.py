"""Each framework, set up as the manual says and called as an app calls it.

The libraries are slow to import, so each is imported only when its stack is made.
`ask` and `run_agent` return the answer, and `stream` yields its pieces. A library that is only
async has no sync `stream`.
"""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from tests.client.apps import CHAT, CLAUDE, GEMINI, GPT, MESSAGES, PROMPT


def weather(city: str) -> str:
    """Say what the weather is like in a city."""
    return f"Sunny in {city}."


class OpenAi:
    charge = GPT

    def __init__(self, ledger, url, retries=0):
        self.client = ledger.wrap(CHAT.client(url, max_retries=retries))
        self.async_client = ledger.wrap(CHAT.client(url, True, max_retries=retries))

    def ask(self):
        return CHAT.call(self.client).choices[0].message.content

    async def aask(self):
        return (await CHAT.call(self.async_client)).choices[0].message.content

    def stream(self):
        return (chunk.choices[0].delta.content for chunk in CHAT.call(self.client, stream=True))

    async def astream(self):
        async for chunk in await CHAT.call(self.async_client, stream=True):
            yield chunk.choices[0].delta.content


class LangChain:
    charge = GPT

    def __init__(self, ledger, url, retries=0):
        self.model = ledger.wrap(self.chat_model(url, retries))

    @staticmethod
    def chat_model(url, retries=0, **options):
        from langchain_openai import ChatOpenAI
        from openai import DefaultAsyncHttpxClient

        options = {"model": "gpt-4o", "http_async_client": DefaultAsyncHttpxClient()} | options
        return ChatOpenAI(base_url=f"{url}/v1", api_key="mock", max_retries=retries, **options)

    def ask(self):
        return self.model.invoke(PROMPT).text

    async def aask(self):
        return (await self.model.ainvoke(PROMPT)).text

    def stream(self):
        return (chunk.text for chunk in self.model.stream(PROMPT))

    async def astream(self):
        async with contextlib.aclosing(self.model.astream(PROMPT)) as chunks:
            async for chunk in chunks:
                yield chunk.text

    async def run_agent(self, streamed):
        from langchain.agents import create_agent

        agent, start = create_agent(self.model, [weather]), {"messages": MESSAGES}
        if not streamed:
            return agent.invoke(start)["messages"][-1].text
        steps = [message async for message, _ in agent.astream(start, stream_mode="messages")]
        return "".join(message.text for message in steps if message.type != "tool")


class LangChainAnthropic(LangChain):
    charge = CLAUDE

    @staticmethod
    def chat_model(url, retries=0, **options):
        from langchain_anthropic import ChatAnthropic

        options = {"model": "claude-sonnet-4-6", "max_tokens": 500} | options
        return ChatAnthropic(base_url=url, api_key="mock", max_retries=retries, **options)


class LangChainGemini(LangChain):
    charge = GEMINI

    @staticmethod
    def chat_model(url, retries=0):
        from langchain_google_genai import ChatGoogleGenerativeAI

        options = {"base_url": url, "api_key": "mock", "max_retries": retries + 1}
        return ChatGoogleGenerativeAI(model="gemini-2.5-flash", **options)


class PydanticAi:
    charge = GPT

    def __init__(self, ledger, url, retries=0):
        from pydantic_ai import Agent

        from turnledger_client.integrations.pydantic_ai import Billing

        model, capabilities = self.model(url, retries), [Billing(ledger)]
        self.agent = Agent(model, capabilities=capabilities)
        self.tool_agent = Agent(model, tools=[weather], capabilities=capabilities)

    @staticmethod
    def model(url, retries=0):
        from openai import AsyncOpenAI
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        client = AsyncOpenAI(base_url=f"{url}/v1", api_key="mock", max_retries=retries)
        return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))

    def ask(self):
        return self.agent.run_sync(PROMPT).output

    async def aask(self):
        return (await self.agent.run(PROMPT)).output

    def stream(self):
        with self.agent.run_stream_sync(PROMPT) as result:
            yield from result.stream_text(delta=True, debounce_by=None)

    async def astream(self):
        async with self.agent.run_stream(PROMPT) as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                yield text

    async def run_agent(self, streamed):
        if not streamed:
            return (await self.tool_agent.run(PROMPT)).output
        async with self.tool_agent.run_stream(PROMPT) as result:
            return await result.get_output()


class PydanticAiAnthropic(PydanticAi):
    charge = CLAUDE

    @staticmethod
    def model(url, retries=0):
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        client = AsyncAnthropic(base_url=url, api_key="mock", max_retries=retries)
        provider = AnthropicProvider(anthropic_client=client)
        return AnthropicModel("claude-sonnet-4-6", provider=provider)


class Agents:
    charge = GPT

    def __init__(self, ledger, url, retries=0):
        import agents
        from openai import AsyncOpenAI

        client = AsyncOpenAI(base_url=f"{url}/v1", api_key="mock", max_retries=retries)
        agents.set_default_openai_client(ledger.wrap(client))
        self.runner, self.agent = agents.Runner, agents.Agent("helper", model="gpt-4o")
        self.tool_agent = self.agent.clone(tools=[agents.function_tool(weather)])

    def ask(self):
        return self.runner.run_sync(self.agent, PROMPT).final_output

    async def aask(self):
        return (await self.runner.run(self.agent, PROMPT)).final_output

    async def astream(self, agent=None):
        result = self.runner.run_streamed(agent or self.agent, PROMPT)
        try:
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                    yield event.data.delta
        finally:
            result.cancel()

    async def run_agent(self, streamed):
        if streamed:
            return "".join([text async for text in self.astream(self.tool_agent)])
        return (await self.runner.run(self.tool_agent, PROMPT)).final_output


class Google:
    charge = GEMINI
    request = {"model": "gemini-2.5-flash", "contents": PROMPT}  # noqa: RUF012

    def __init__(self, ledger, url, retries=0):
        from google import genai

        retry = {"attempts": retries + 1, "initial_delay": 0.001, "jitter": 0.001}
        options = {"base_url": url, "retry_options": retry}
        self.client = ledger.wrap(genai.Client(api_key="mock", http_options=options))

    def ask(self, **more):
        return self.client.models.generate_content(**self.request | more).text

    async def aask(self):
        return (await self.client.aio.models.generate_content(**self.request)).text

    def stream(self):
        return (chunk.text for chunk in self.client.models.generate_content_stream(**self.request))

    async def astream(self, **more):
        models = self.client.aio.models
        async for chunk in await models.generate_content_stream(**self.request | more):
            yield "".join(part.text or "" for part in chunk.parts)

    async def run_agent(self, streamed):
        config = {"tools": [weather]}
        if streamed:
            return "".join([text async for text in self.astream(config=config)])
        return self.ask(config=config)


class LiteLlm:
    charge = GPT
    model, path = "openai/gpt-4o", "/v1"

    def __init__(self, ledger, url, retries=0):
        import litellm

        litellm.suppress_debug_info = True
        self.litellm = ledger.wrap(litellm)
        self.request = {"model": self.model, "messages": MESSAGES, "api_key": "mock"}
        self.request |= {"api_base": url + self.path, "num_retries": retries, "max_retries": 0}

    def ask(self, **more):
        return self.litellm.completion(**self.request | more).choices[0].message.content

    async def aask(self, **more):
        return (await self.litellm.acompletion(**self.request | more)).choices[0].message.content

    def stream(self):
        for chunk in self.litellm.completion(**self.request, stream=True):
            yield chunk.choices[0].delta.content or ""

    async def astream(self):
        async for chunk in await self.litellm.acompletion(**self.request, stream=True):
            yield chunk.choices[0].delta.content or ""

    async def run_agent(self, streamed):
        messages = list(MESSAGES)
        tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
        while True:
            more = {"messages": messages, "tools": tools, "stream": streamed}
            reply = await self.litellm.acompletion(**self.request | more)
            if streamed:
                reply = self.litellm.stream_chunk_builder([chunk async for chunk in reply])
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = weather(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


class LiteLlmAnthropic(LiteLlm):
    charge = CLAUDE
    model, path = "anthropic/claude-sonnet-4-6", ""


class LiteLlmGemini(LiteLlm):
    charge = GEMINI
    model, path = "gemini/gemini-2.5-flash", "/v1beta"


def in_thread(function):
    """Run sync code that may start an event loop of its own, inside the open blocks."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, function).result()


def call(stack, how):
    """The whole answer, got in one of the four ways."""

    async def joined():
        return "".join([text async for text in stack.astream()])

    ways = {
        "sync": lambda: in_thread(stack.ask),
        "async": lambda: asyncio.run(stack.aask()),
        "sync stream": lambda: in_thread(lambda: "".join(stack.stream())),
        "async stream": lambda: asyncio.run(joined()),
    }
    return ways[how]()
