import { Unavailable } from "./errors.js";

export interface TransportOptions {
  /** By default, the environment variable `TURNLEDGER_URL`. */
  url?: string;
  /** By default, the environment variable `TURNLEDGER_API_KEY`. */
  apiKey?: string;
  /** For each try. By default, 10 seconds. */
  timeoutMs?: number;
  /** Further tries at each request. By default, 2. */
  retries?: number;
  fetch?: typeof fetch;
}

export interface Reply {
  status: number;
  body: unknown;
}

type Environment = { process?: { env?: Record<string, string | undefined> } };

/** Sends JSON to one server. Every retry sends the same bytes, which count as one request. */
export class Transport {
  readonly #url: string;
  readonly #apiKey: string;
  readonly #timeoutMs: number;
  readonly #retries: number;
  readonly #fetch: typeof fetch;

  constructor(options: TransportOptions) {
    const environment = (globalThis as Environment).process?.env;
    const url = (options.url ?? environment?.TURNLEDGER_URL)?.trim();
    const apiKey = (options.apiKey ?? environment?.TURNLEDGER_API_KEY)?.trim();
    if (!url || !apiKey) {
      throw new TypeError("set TURNLEDGER_URL and TURNLEDGER_API_KEY, or pass url and apiKey");
    }
    if (!/^https?:\/\/[^/]/i.test(url)) {
      throw new TypeError("the server's URL must look like https://billing.example.com");
    }
    if (!/^[!-~]+$/.test(apiKey)) {
      throw new TypeError("the API key holds characters that no key has");
    }
    this.#url = url.replace(/\/+$/, "");
    this.#apiKey = apiKey;
    this.#timeoutMs = options.timeoutMs ?? 10_000;
    this.#retries = options.retries ?? 2;
    // Edge runtimes refuse `fetch` when it is called as a method of another object.
    this.#fetch = (url, request) => (options.fetch ?? fetch)(url, request);
  }

  /** Throws `Unavailable` once the retries are used up. */
  async send(
    method: string,
    path: string,
    body?: object,
    { headers = {}, retries = this.#retries } = {},
  ): Promise<Reply> {
    const request = {
      method,
      body: body && JSON.stringify(body),
      headers: {
        Authorization: `Bearer ${this.#apiKey}`,
        "Content-Type": "application/json",
        ...headers,
      },
    };
    for (let failures = 0; ; failures++) {
      let failure: Unavailable;
      let retryAfterMs = 0;
      try {
        const signal = AbortSignal.timeout(this.#timeoutMs);
        const reply = await this.#fetch(this.#url + path, { ...request, signal });
        const text = await reply.text();
        if (reply.status < 500 && reply.status !== 408 && reply.status !== 429) {
          return { status: reply.status, body: parse(text, reply.status) };
        }
        failure = new Unavailable(`${this.#url} answered ${reply.status}`);
        retryAfterMs = Number(reply.headers.get("Retry-After")) * 1000 || 0;
      } catch (cause) {
        failure = new Unavailable(`no answer from ${this.#url}: ${cause}`, { cause });
      }
      if (failures >= retries || retryAfterMs > this.#timeoutMs) throw failure;
      // The wait is jittered, so that apps do not all return at once after an outage.
      const backoffMs = Math.min(250 * 2 ** failures, 30_000) * (0.5 + Math.random() / 2);
      await new Promise((resume) => setTimeout(resume, Math.max(backoffMs, retryAfterMs)));
    }
  }
}

function parse(text: string, status: number): object {
  if (!text.trimStart().startsWith("{")) {
    throw new Error(`the ${status} that came is not turnledger's`);
  }
  return JSON.parse(text);
}
