import type { components } from "./schema.js";

/** Every body of the API, by its name in the OpenAPI document. Amounts are decimal strings. */
export type Schemas = components["schemas"];

/** `usage` is any library's usage object, untouched. */
export type Turn = Omit<Schemas["Turn"], "usage"> & { usage?: object | null | undefined };
export type MeterEvent = Schemas["Event"];
export type Receipt = Schemas["Receipt"];
export type Problem = Schemas["Problem"];

/** A placed hold. Pass it to `release` if the provider did no work. */
export type Hold = Schemas["HoldPlaced"] & { tenant: string; event_id: string; attempt: string };

/** A report that the server does not have. It is plain JSON, and `resend` takes it back. */
export type Undelivered = { reason: string } & (
  | { kind: "turn"; body: Turn }
  | { kind: "event"; body: MeterEvent }
);

/** What became of a report. It is returned, not thrown, as the call has been made. */
export type Outcome =
  | { status: "billed"; receipt: Receipt }
  | { status: "unpaid"; problem: Problem }
  | { status: "rejected"; problem: Problem }
  | { status: "undelivered" };
