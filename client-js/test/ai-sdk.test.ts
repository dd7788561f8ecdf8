import assert from "node:assert/strict";
import { test } from "node:test";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool, wrapLanguageModel } from "ai";
import * as ai6 from "ai-6";
import * as openai6 from "ai-6-openai";
import { type BillingOptions, billing, Turnledger } from "turnledger-client";
import { z } from "zod";
import {
  ANSWER,
  answering,
  CLAUDE,
  charges,
  type Fault,
  faulty,
  GPT,
  ledger,
  MOCK_PROVIDER_URL,
  NOWHERE_URL,
  newTenant,
  paidTenant,
  usage,
} from "./support.js";

const prompt = "a private prompt";
const mock = { baseURL: `${MOCK_PROVIDER_URL}/v1`, apiKey: "mock" };
const tools = {
  weather: tool({ inputSchema: z.object({ city: z.string() }), execute: async () => "Sunny" }),
};
const models = {
  chat: (more = {}) => createOpenAI({ ...mock, ...more }).chat("gpt-4o"),
  responses: (more = {}) => createOpenAI({ ...mock, ...more }).responses("gpt-4o"),
  anthropic: (more = {}) => createAnthropic({ ...mock, ...more })("claude-sonnet-4-6"),
};

/** Holds a stream back from its third word until `resume` settles, or the request is aborted. */
function pausedUntil(resume: Promise<unknown>): typeof fetch {
  return async (url, request) => {
    const reply = await fetch(url, request);
    const events = (await reply.text()).split(/(?<=\n\n)/);
    const aborted = new Promise((_, reject) => request?.signal?.addEventListener("abort", reject));
    const body = new ReadableStream({
      async pull(stream) {
        const event = events.shift();
        if (event?.includes('"is "')) await Promise.race([resume, aborted]);
        event ? stream.enqueue(new TextEncoder().encode(event)) : stream.close();
      },
    });
    return new Response(body, reply);
  };
}

function withFields(fields: object): Fault {
  return async (send) => Response.json({ ...((await (await send()).json()) as object), ...fields });
}

for (const [name, make] of Object.entries(models)) {
  const charge = name === "anthropic" ? CLAUDE : GPT;
  const billed = (options: BillingOptions, provider = {}, through = ledger) =>
    wrapLanguageModel({ model: make(provider), middleware: billing(through, options) });

  test(`${name}: an answer, a stream and each step of a tool loop are billed once`, async () => {
    const tenant = await paidTenant();
    const model = billed({ tenant, user: "ada", runId: "7" });
    const loop = { model, prompt, tools, stopWhen: stepCountIs(5) };

    assert.equal((await generateText({ model, prompt })).text, ANSWER);
    assert.equal(await streamText({ model, prompt }).text, ANSWER);
    assert.equal((await generateText(loop)).text, ANSWER);
    assert.equal(await streamText(loop).text, ANSWER);

    assert.deepEqual(await charges(tenant), Array(6).fill(charge));
    for (const row of await usage(tenant))
      assert.deepEqual([row.user, row.tags], ["ada", ["run:7"]]);
  });

  for (const how of ["break", "abort"]) {
    test(`${name}: a stream that the app leaves by ${how} is billed in full`, async () => {
      const tenant = await paidTenant();
      const waiting: Promise<unknown>[] = [];
      let resume = () => {};
      const fetch = pausedUntil(new Promise<void>((resolve) => (resume = resolve)));
      const model = billed({ tenant, waitUntil: (work) => waiting.push(work) }, { fetch });
      const stop = new AbortController();

      for await (const _ of streamText({ model, prompt, abortSignal: stop.signal }).textStream) {
        if (how === "break") break;
        stop.abort();
      }
      assert.deepEqual(await usage(tenant), []);
      resume();
      await Promise.all(waiting);

      assert.deepEqual(await charges(tenant), [charge]);
    });
  }

  test(`${name}: a retry is billed once, and a rejection is free`, async () => {
    const tenant = await paidTenant();
    const { fetch } = faulty(answering(400), answering(400), answering(503));
    const model = billed({ tenant }, { fetch });
    const nowhere = billed({ tenant }, { baseURL: NOWHERE_URL });

    await assert.rejects(generateText({ model, prompt }));
    await assert.rejects(async () => await streamText({ model, prompt, onError() {} }).text);
    await assert.rejects(generateText({ model: nowhere, prompt, maxRetries: 0 }));
    await generateText({ model, prompt });

    assert.deepEqual(await charges(tenant), [charge]);
  });

  test(`${name}: the provider is not called unless someone can pay`, async () => {
    const tenant = await newTenant();
    const { fetch, bodies } = faulty();
    const offline = new Turnledger({ url: NOWHERE_URL, retries: 0 });

    for (const [model, error] of [
      [billed({ tenant }, { fetch }), "Refused"],
      [billed({ tenant }, { fetch }, offline), "Unavailable"],
      [billed({}, { fetch }), "NoTenant"],
      [billed({ tenant, tags: [""] }, { fetch }), "TypeError"],
    ] as const) {
      await assert.rejects(generateText({ model, prompt }), { name: error });
      const seen: unknown[] = [];
      await streamText({ model, prompt, onError: (e) => void seen.push(e.error) }).consumeStream();
      assert.equal((seen[0] as Error).name, error);
    }

    assert.deepEqual(bodies, []);
  });
}

test("one model serves two tenants at once, and no prompt reaches the server", async () => {
  const [first, second] = [await paidTenant(), await paidTenant()];
  const { fetch, bodies } = faulty();
  const middleware = billing(new Turnledger({ fetch }));
  const model = wrapLanguageModel({ model: models.chat(), middleware });

  await Promise.all(
    [first, second, first, first, second].map((tenant) =>
      generateText({ model, prompt, providerOptions: { turnledger: { tenant } } }),
    ),
  );

  assert.deepEqual(await charges(first), [GPT, GPT, GPT]);
  assert.deepEqual(await charges(second), [GPT, GPT]);
  assert.doesNotMatch(bodies.join(), /private|exactly/);
});

test("a stream that outlasts its drain, or a timeout, is an estimate", async (t) => {
  const warned = t.mock.method(console, "warn", () => {});
  const tenant = await paidTenant();
  const waiting: Promise<unknown>[] = [];
  const middleware = billing(ledger, { tenant, drainMs: 10, waitUntil: (w) => waiting.push(w) });
  const over = (fetch: typeof globalThis.fetch) => ({
    model: wrapLanguageModel({ model: models.chat({ fetch }), middleware }),
    prompt: "x".repeat(4000),
    maxRetries: 0,
  });
  const stop = new AbortController();
  const stuck = { ...over(pausedUntil(new Promise(() => {}))), abortSignal: stop.signal };

  for await (const _ of streamText(stuck).textStream) stop.abort();
  await Promise.all(waiting);
  await assert.rejects(generateText(over(faulty(answering(504)).fetch)));

  // 1,000 tokens at 2.50 a million, and for the stream 11 bytes as 3 tokens at 10.
  assert.deepEqual(await charges(tenant), ["~0.0025", "~0.00253"]);
  assert.equal(warned.mock.callCount(), 2);
});

test("cached tokens and searches are priced, and the default limit is noticed", async (t) => {
  const logged = t.mock.method(console, "error", () => {});
  const tenant = await paidTenant();
  const { fetch, bodies } = faulty(
    withFields({
      usage: {
        input_tokens: 1000,
        output_tokens: 200,
        input_tokens_details: { cached_tokens: 800 },
      },
      tool_usage: { web_search: { num_requests: 5 } },
      incomplete_details: { reason: "max_output_tokens" },
    }),
  );
  const middleware = billing(ledger, { tenant });
  const model = wrapLanguageModel({ model: models.responses({ fetch }), middleware });

  await generateText({ model, prompt });

  // 200 at 2.50 a million, 800 at 1.25 and 200 at 10, and 0.01 for each search.
  assert.deepEqual(await charges(tenant), ["0.0535"]);
  assert.equal(JSON.parse(String(bodies[0])).max_output_tokens, 4096);
  assert.deepEqual((await usage(tenant))[0]?.tags, ["turnledger:truncated"]);
  assert.match(logged.mock.calls[0]?.arguments[0], /cut off at 4096/);
});

test("version 6 of the AI SDK is billed too", async () => {
  const tenant = await paidTenant();
  const gpt = openai6.createOpenAI(mock).chat("gpt-4o");
  const model = ai6.wrapLanguageModel({ model: gpt, middleware: billing(ledger, { tenant }) });

  await ai6.generateText({ model, prompt });
  await ai6.streamText({ model, prompt }).text;

  assert.deepEqual(await charges(tenant), [GPT, GPT]);
});
