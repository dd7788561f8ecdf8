import type { Problem } from "./types.js";

export class TurnledgerError extends Error {
  override name = "TurnledgerError";
}

/** The server gave no usable answer, so the guard fails closed. */
export class Unavailable extends TurnledgerError {
  override name = "Unavailable";
}

/** A metered call was made with nobody to pay for it. */
export class NoTenant extends TurnledgerError {
  override name = "NoTenant";
}

/** The event id belongs to another attempt. */
export class Taken extends TurnledgerError {
  override name = "Taken";

  constructor(
    eventId: string,
    readonly state: string,
  ) {
    super(`the event id ${JSON.stringify(eventId)} is already ${state}`);
  }
}

class ProblemError extends TurnledgerError {
  readonly code: string;

  constructor(readonly problem: Problem) {
    super(`${problem.code}: ${problem.detail}`);
    this.code = problem.code;
  }
}

/** The tenant may not spend this much now. See `problem.required` and `problem.available`. */
export class Refused extends ProblemError {
  override name = "Refused";
}

/** A wrong key, an unknown tenant or model, or an invalid field. */
export class RequestError extends ProblemError {
  override name = "RequestError";
}
