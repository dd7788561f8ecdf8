export { Turnledger, type TurnledgerOptions } from "./client.js";
export { NoTenant, Refused, RequestError, Taken, TurnledgerError, Unavailable } from "./errors.js";
export type { BillingOptions, Payer } from "./metered-call.js";
export { billing } from "./middleware.js";
export type * from "./types.js";
