// The AI SDK's part of `./run bench integrations`. It prints the median seconds of a bare call, of
// one between a hold and a report, and of a metered one: for a whole answer, then a first token.

import { createOpenAI } from "@ai-sdk/openai";
import { generateText, streamText, wrapLanguageModel } from "ai";
import { billing, Turnledger } from "../dist/index.js";

const [providerUrl, tenant, seconds] = process.argv.slice(2);
const WARM_UP_ROUNDS = 20;
const ledger = new Turnledger();
const bare = createOpenAI({ baseURL: `${providerUrl}/v1`, apiKey: "mock" }).chat("gpt-4o");
const metered = wrapLanguageModel({ model: bare, middleware: billing(ledger, { tenant }) });

async function time(way, streamed) {
  const call = { tenant, event_id: crypto.randomUUID(), provider: "openai", model: "gpt-4o" };
  const request = { model: way === "metered" ? metered : bare, prompt: "Hi" };
  const started = performance.now();
  let firstToken;
  if (way === "by hand") {
    await ledger.hold({ ...call, max_input_tokens: 300, max_output_tokens: 4096 });
  }
  if (streamed) {
    for await (const _ of streamText(request).textStream) firstToken ??= performance.now();
  } else {
    await generateText(request);
  }
  if (way === "by hand") await ledger.report({ ...call, tokens: { input: 1000, output: 200 } });
  return ((firstToken ?? performance.now()) - started) / 1000;
}

async function medians(streamed) {
  const times = { bare: [], "by hand": [], metered: [] };
  const deadline = Date.now() + seconds * 1000;
  while (times.bare.length < 2 * WARM_UP_ROUNDS || Date.now() < deadline) {
    for (const way in times) times[way].push(await time(way, streamed));
  }
  const sorted = Object.values(times).map((all) => all.slice(WARM_UP_ROUNDS).sort((a, b) => a - b));
  return sorted.map((all) => all[all.length >> 1]);
}

console.log(JSON.stringify([await medians(false), await medians(true)]));
