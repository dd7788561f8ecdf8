import { dig } from "./ai-sdk-types.js";

// A gateway that gives up waiting does not know whether the model behind it did the work.
const GATEWAY_TIMEOUTS = [504, 524];
const NEVER_SENT: unknown[] = ["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN", "UND_ERR_CONNECT_TIMEOUT"];
const BAD_CALL = /^AI_(Load|InvalidArgument|InvalidPrompt|Unsupported|NoSuch|Download)/;
const MAX_CAUSES = 10;

/** Whether the provider refused the call, or was never reached. */
export function costNothing(error: unknown): boolean {
  let cause = error;
  for (let depth = 0; cause && depth < MAX_CAUSES; depth++, cause = dig(cause, "cause")) {
    const status = dig(cause, "statusCode");
    if (typeof status === "number") return status >= 300 && !GATEWAY_TIMEOUTS.includes(status);
    if (NEVER_SENT.includes(dig(cause, "code")) || BAD_CALL.test(String(dig(cause, "name")))) {
      return true;
    }
  }
  return false;
}
