import assert from "node:assert/strict";
import { test } from "node:test";
import { Turnledger, type Undelivered } from "turnledger-client";
import {
  answering,
  charges,
  faulty,
  ledger,
  NOWHERE_URL,
  newTenant,
  paidTenant,
  replyLost,
  usage,
} from "./support.js";

// A token of this model costs a millionth.
const penny = { event_id: "one", provider: "test", model: "penny" };
const bounds = { max_input_tokens: 50_000, max_output_tokens: 0 };
const used = { usage: { prompt_tokens: 10_000 } };

test("a turn is held and billed once, although replies are lost", async () => {
  const tenant = await paidTenant();
  const { fetch, bodies } = faulty(replyLost, answering(503), undefined, replyLost);
  const flaky = new Turnledger({ fetch });

  const hold = await flaky.hold({ tenant, ...penny, ...bounds });
  await assert.rejects(ledger.hold({ tenant, ...penny, ...bounds }), { state: "held" });
  const outcome = await flaky.report({ tenant, ...penny, ...used });

  assert.equal(hold.held, "0.05");
  assert.deepEqual([bodies.length, new Set(bodies).size], [5, 2]);
  assert.ok(outcome.status === "billed" && outcome.receipt.duplicate);
  assert.deepEqual(await charges(tenant), ["0.01"]);
  await assert.rejects(ledger.hold({ tenant, ...penny, ...bounds }), { state: "billed" });
});

test("a hold is released on request, and when its reply never comes", async () => {
  const tenant = await paidTenant();
  const flaky = new Turnledger({ fetch: faulty(replyLost).fetch, retries: 0 });

  await assert.rejects(flaky.hold({ tenant, ...penny, ...bounds }), { name: "Unavailable" });
  const hold = await ledger.hold({ tenant, ...penny, ...bounds });

  assert.deepEqual([await ledger.release(hold), await ledger.release(hold)], [true, false]);
  assert.deepEqual(await charges(tenant), []);
});

test("the guard and mistakes throw, with their cause", async () => {
  const hold = { tenant: await newTenant(), ...penny, ...bounds };
  const website = faulty(async () => new Response("<h1>Hello</h1>")).fetch;

  await assert.rejects(ledger.hold(hold), { name: "Refused", code: "insufficient_balance" });
  await assert.rejects(ledger.hold({ ...hold, model: "none" }), { code: "unknown_model" });
  await assert.rejects(ledger.wallet("a/b?c"), { name: "RequestError" });
  await assert.rejects(new Turnledger({ fetch: website, retries: 0 }).hold(hold), /not turnledger/);
  assert.throws(() => new Turnledger({ url: "billing.example.com" }), /must look like/);
});

test("what the server does not take goes to the hook, and keeps its time", async () => {
  const tenant = await paidTenant();
  const kept: Undelivered[] = [];
  const onUndelivered = (report: Undelivered) => kept.push(JSON.parse(JSON.stringify(report)));
  const offline = new Turnledger({ url: NOWHERE_URL, retries: 0, onUndelivered });
  const online = new Turnledger({ onUndelivered });

  const outcomes = [
    await offline.report({ tenant, ...penny, ...used }),
    await offline.event({ tenant, event_id: "job", event_type: "page", units: 3 }),
    await online.report({ tenant, ...penny, ...used, event_id: "two", model: "none" }),
  ];
  for (const report of [...kept, ...kept]) await online.resend(report);

  assert.deepEqual(
    outcomes.map((outcome) => outcome.status),
    ["undelivered", "undelivered", "rejected"],
  );
  assert.deepEqual([kept.length, await charges(tenant)], [3, ["0.03", "0.01"]]);
  const billedAt = Date.parse(String((await usage(tenant))[1]?.occurred_at));
  assert.equal(billedAt, Date.parse(String(kept[0]?.body.occurred_at)));
});

test("with no hook, or one that fails, the whole report is logged", async (t) => {
  const logged = t.mock.method(console, "error", () => {});

  for (const onUndelivered of [undefined, () => Promise.reject(new Error("queue is down"))]) {
    const offline = new Turnledger({ url: NOWHERE_URL, retries: 0, onUndelivered });
    await offline.report({ tenant: "acme", ...penny, ...used });
    assert.deepEqual(JSON.parse(logged.mock.calls.at(-1)?.arguments[1]).body.usage, used.usage);
    logged.mock.resetCalls();
  }
});

test("a turn that costs more than the wallet holds is left to the server", async () => {
  const tenant = await paidTenant();
  await ledger.hold({ tenant, ...penny, ...bounds });

  const outcome = await ledger.report({ tenant, ...penny, tokens: { input: 6_000_000 } });

  assert.equal(outcome.status, "unpaid");
});

test("tenants, top-ups and portal links survive a lost reply", async () => {
  const flaky = new Turnledger({ fetch: faulty(replyLost, undefined, replyLost).fetch });

  const { id } = await flaky.createTenant({ id: `js-${crypto.randomUUID()}`, name: "Old" });
  const topup = await flaky.createTopup(id, { amount: "10" }, "order-1");
  await ledger.updateTenant(id, { name: "New" });

  assert.equal((await ledger.createTopup(id, { amount: "10" }, "order-1")).id, topup.id);
  assert.equal((await ledger.topup(id, topup.id)).checkout_url, topup.checkout_url);
  assert.equal((await ledger.tenant(id)).name, "New");
  assert.match((await ledger.portalLink(id, { role: "viewer" })).url, /^http/);
});
