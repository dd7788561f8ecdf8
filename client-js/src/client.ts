import { Refused, RequestError, Taken, Unavailable } from "./errors.js";
import { type Reply, Transport, type TransportOptions } from "./transport.js";
import type {
  Hold,
  MeterEvent,
  Outcome,
  Problem,
  Receipt,
  Schemas,
  Turn,
  Undelivered,
} from "./types.js";

export interface TurnledgerOptions extends TransportOptions {
  /**
   * Keeps a report that the server does not have, to `resend` later. The package has no disk, so
   * without this hook such a report is only written to `console.error`.
   */
  onUndelivered?: (report: Undelivered) => unknown;
}

/** Make one for the app. */
export class Turnledger {
  readonly #transport: Transport;
  readonly #onUndelivered: TurnledgerOptions["onUndelivered"];

  constructor(options: TurnledgerOptions = {}) {
    this.#transport = new Transport(options);
    this.#onUndelivered = options.onUndelivered;
  }

  /** Reserves a call's worst case. Call the provider only if this does not throw. */
  async hold(request: Schemas["HoldRequest"]): Promise<Hold> {
    const { tenant, event_id } = request;
    const attempt = request.attempt ?? crypto.randomUUID();
    let reply: Reply;
    try {
      reply = await this.#transport.send("POST", "/v1/holds", { ...request, attempt });
    } catch (error) {
      // The hold may have been placed, and would block both the money and the event id.
      const release = { tenant, event_id, attempt };
      await this.#transport
        .send("POST", "/v1/holds/release", release, { retries: 0 })
        .catch(() => {});
      throw error;
    }
    const body = successful<Schemas["HoldPlaced"] | Schemas["HoldTaken"]>(reply);
    if ("state" in body) throw new Taken(event_id, body.state);
    if (!("held" in body)) throw new Unavailable("the answer to a hold is not turnledger's");
    return { ...body, tenant, event_id, attempt };
  }

  /** Frees a hold. False if there was none or the server is away; a hold also expires. */
  async release({ tenant, event_id, attempt }: Schemas["Release"]): Promise<boolean> {
    try {
      const body = { tenant, event_id, attempt };
      return (await this.#call<Schemas["HoldReleased"]>("POST", "/v1/holds/release", body))
        .released;
    } catch (error) {
      if (error instanceof Unavailable) return false;
      throw error;
    }
  }

  /** Bills a completed call. It never throws. */
  report(turn: Turn): Promise<Outcome> {
    return this.#bill({ kind: "turn", body: turn, reason: "" }, true);
  }

  /** Bills other metered work. It never throws. */
  event(event: MeterEvent): Promise<Outcome> {
    return this.#bill({ kind: "event", body: event, reason: "" }, true);
  }

  /** Sends again what `onUndelivered` kept, without calling that hook. It is charged only once. */
  resend(report: Undelivered): Promise<Outcome> {
    return this.#bill(report, false);
  }

  /** Creating a tenant again with the same fields returns it. */
  createTenant(tenant: Schemas["NewTenant"]): Promise<Schemas["Tenant"]> {
    return this.#call("POST", "/v1/tenants", tenant);
  }

  tenant(id: string): Promise<Schemas["Tenant"]> {
    return this.#call("GET", tenantPath(id));
  }

  updateTenant(id: string, change: Schemas["TenantChange"]): Promise<Schemas["Tenant"]> {
    return this.#call("PATCH", tenantPath(id), change);
  }

  wallet(tenant: string): Promise<Schemas["Wallet"]> {
    return this.#call("GET", `${tenantPath(tenant)}/wallet`);
  }

  /** Starts a top-up, to be paid at `checkout_url`. Calls with one key start only one. */
  createTopup(
    tenant: string,
    topup: Schemas["NewTopup"],
    idempotencyKey: string = crypto.randomUUID(),
  ): Promise<Schemas["Topup"]> {
    const headers = { "Idempotency-Key": idempotencyKey };
    return this.#call("POST", `${tenantPath(tenant)}/topups`, topup, headers);
  }

  topup(tenant: string, id: string): Promise<Schemas["Topup"]> {
    return this.#call("GET", `${tenantPath(tenant)}/topups/${encodeURIComponent(id)}`);
  }

  /** A link that signs one of the tenant's people in to the portal. */
  portalLink(tenant: string, link: Schemas["NewPortalLink"]): Promise<Schemas["PortalLink"]> {
    return this.#call("POST", `${tenantPath(tenant)}/portal-links`, link);
  }

  async #call<T>(method: string, path: string, body?: object, headers = {}): Promise<T> {
    return successful(await this.#transport.send(method, path, body, { headers }));
  }

  async #bill(report: Undelivered, keep: boolean): Promise<Outcome> {
    const occurred_at = report.body.occurred_at ?? new Date().toISOString();
    let outcome: Outcome = { status: "undelivered" };
    let reason: string;
    try {
      const { status, body } = await this.#transport.send(
        "POST",
        `/v1/${report.kind}s`,
        report.body,
      );
      const problem = body as Problem;
      if ((body as Receipt).usage_id && status < 300) {
        return { status: "billed", receipt: body as Receipt };
      }
      if (problem.unpaid) return { status: "unpaid", problem };
      // A wrong key is not the report's doing, so the same report can be sent again.
      if (problem.code && status !== 401 && status !== 403) {
        outcome = { status: "rejected", problem };
      }
      reason = `${problem.code ?? status}: ${problem.detail}`;
    } catch (error) {
      reason = String(error);
    }
    // It carries its time from here on, so that it is billed to the day on which it happened.
    const dated = { ...report, body: { ...report.body, occurred_at }, reason } as Undelivered;
    if (keep) await this.#keep(dated);
    return outcome;
  }

  async #keep(report: Undelivered): Promise<void> {
    try {
      if (this.#onUndelivered) return void (await this.#onUndelivered(report));
    } catch (error) {
      console.error("turnledger: onUndelivered failed:", error);
    }
    console.error("turnledger: NOT BILLED until it is sent again:", JSON.stringify(report));
  }
}

function tenantPath(id: string): string {
  return `/v1/tenants/${encodeURIComponent(id)}`;
}

function successful<T>({ status, body }: Reply): T {
  if (status < 300) return body as T;
  throw status === 402 ? new Refused(body as Problem) : new RequestError(body as Problem);
}
