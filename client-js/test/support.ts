// tests/client/test_typescript.py starts a real server and a mock provider, and then these tests.

import assert from "node:assert/strict";
import { type Schemas, Turnledger } from "turnledger-client";

export const { MOCK_PROVIDER_URL, NOWHERE_URL, TURNLEDGER_URL, TURNLEDGER_API_KEY } = process.env;
export const ledger = new Turnledger();
export const ANSWER = "Every turn is billed exactly once.";
/** The mock's 1,000 tokens in and 200 out: at 2.50 and 10 a million, and at 3 and 15. */
export const [GPT, CLAUDE] = ["0.0045", "0.006"];

export async function newTenant(): Promise<string> {
  return (await ledger.createTenant({ id: `js-${crypto.randomUUID()}`, name: "Test" })).id;
}

/** A tenant that has paid 5.00 at the Stripe stand-in. */
export async function paidTenant(): Promise<string> {
  const tenant = await newTenant();
  const topup = await ledger.createTopup(tenant, { amount: "5" });
  const body = new URLSearchParams({ card_number: "4242424242424242" });
  await (await fetch(String(topup.checkout_url), { method: "POST", body })).text();
  assert.equal(Number((await ledger.wallet(tenant)).balance), 5);
  return tenant;
}

export async function usage(tenant: string): Promise<Schemas["UsageRow"][]> {
  const headers = { Authorization: `Bearer ${TURNLEDGER_API_KEY}` };
  const reply = await fetch(`${TURNLEDGER_URL}/v1/tenants/${tenant}/usage`, { headers });
  return ((await reply.json()) as Schemas["Listing_UsageRow_"]).data;
}

/** Each turn's charge, with a ~ on estimates, once no hold is left. */
export async function charges(tenant: string): Promise<string[]> {
  assert.equal(Number((await ledger.wallet(tenant)).held), 0);
  return (await usage(tenant)).map((row) => (row.estimated ? "~" : "") + row.charge);
}

export type Fault = (send: () => Promise<Response>) => Promise<Response>;

/** A `fetch` that records its requests, and applies each fault to one of them in order. */
export function faulty(...faults: (Fault | undefined)[]) {
  const bodies: string[] = [];
  const send: typeof fetch = (url, request) => {
    bodies.push(String(request?.body));
    return (faults.shift() ?? ((send) => send()))(() => fetch(url, request));
  };
  return { fetch: send, bodies };
}

export function answering(status: number): Fault {
  const headers = { "retry-after-ms": "1" };
  return async () => Response.json({ error: { message: "refused" } }, { status, headers });
}

export const replyLost: Fault = async (send) => {
  await (await send()).text();
  throw new TypeError("fetch failed");
};
