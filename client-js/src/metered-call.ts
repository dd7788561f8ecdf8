import {
  type CallOptions,
  dig,
  type Ending,
  type Model,
  ofAnyProvider,
  type Part,
} from "./ai-sdk-types.js";
import { byteLength, defaultOutputLimit, measure, thinkingBudget } from "./bounds.js";
import type { Turnledger } from "./client.js";
import { NoTenant } from "./errors.js";
import { costNothing } from "./failures.js";
import type { Hold, Outcome, Turn } from "./types.js";

/** Who pays. Give it to `billing`, or to one call as `providerOptions.turnledger`. */
export type Payer = {
  tenant?: string;
  user?: string;
  tags?: string[];
  /** Tags each call `run:ID`, so that a run's calls can be found together. */
  runId?: string;
};

export interface BillingOptions extends Payer {
  /** Set it when a gateway or a compatible server hides the provider. */
  provider?: string;
  /** Sent as the output limit when a call sets none. By default 4,096, or 32,000 for reasoning. */
  defaultOutputTokens?: number;
  /** Reserved for input that cannot be seen in the request. By default, 128,000. */
  contextTokens?: number;
  ttlSeconds?: number;
  /** How long a stream that the app has left may take to give its usage. By default, a minute. */
  drainMs?: number;
  /** Keeps a serverless function alive until a stream is billed. */
  waitUntil?: (billed: Promise<unknown>) => void;
  onOutcome?: (outcome: Outcome, turn: Turn) => void;
}

const MAX_TAGS = 20;
const NAME = /^(?=.*\S)[^\p{Cc}\p{Cs}]{1,255}$/u;
// The server refuses a tier that it does not know, and a new name must not lose a turn.
const TIER = /^(standard|default|auto|scale|reserved|flex|priority|fast|ultrafast|batch)$/;

function knownTier(byProvider: CallOptions["providerOptions"]): string | undefined {
  const isFast = ofAnyProvider(byProvider, "speed") === "fast";
  return isFast ? "fast" : TIER.exec(String(ofAnyProvider(byProvider, "serviceTier")))?.[0];
}

/** A call's own payer replaces the model's, and adds to it if the tenant is the same. */
function payerOf(options: BillingOptions, params: CallOptions) {
  const own: Payer = params.providerOptions?.turnledger ?? {};
  const isOther = options.tenant && own.tenant && own.tenant !== options.tenant;
  const shared: Payer = isOther ? {} : options;
  const { tenant, user, runId } = { ...shared, ...own };
  if (!tenant) {
    throw new NoTenant("nobody pays: give a tenant to billing(), or in providerOptions.turnledger");
  }
  const tags = [
    ...new Set([shared.tags ?? [], own.tags ?? [], runId ? `run:${runId}` : []].flat()),
  ];
  // A hold carries no tags, so a bad one would otherwise surface after the provider is paid.
  if (tags.length > MAX_TAGS || !tags.every((tag) => typeof tag === "string" && NAME.test(tag))) {
    throw new TypeError("tags must be at most 20 strings of 1 to 255 printable characters");
  }
  return { tenant, user, tags };
}

/** One call to a model, from its hold to its report. */
export class MeteredCall<P extends CallOptions> {
  #completionBytes = 0;
  #tools: Record<string, number> = {};
  #settled: Promise<void> | undefined;

  private constructor(
    /** What to send, with an output limit. */
    readonly params: P,
    private readonly ledger: Turnledger,
    private readonly options: BillingOptions,
    private readonly hold: Hold,
    private readonly turn: Turn & { tags: string[] },
    private readonly addedLimit: number | undefined,
  ) {}

  static async hold<P extends CallOptions>(
    ledger: Turnledger,
    options: BillingOptions,
    model: Model,
    params: P,
  ): Promise<MeteredCall<P>> {
    const { tenant, user, tags } = payerOf(options, params);
    const { bound, promptBytes } = measure(params, model.modelId, options.contextTokens ?? 128_000);
    const ownLimit =
      Number(ofAnyProvider(params.providerOptions, "maxCompletionTokens")) ||
      params.maxOutputTokens;
    const limit =
      ownLimit ?? options.defaultOutputTokens ?? defaultOutputLimit(params, model.modelId);
    const shared = {
      tenant,
      user,
      event_id: crypto.randomUUID(),
      provider: options.provider ?? model.provider,
      model: model.modelId,
      service_tier: knownTier(params.providerOptions),
    };
    const hold = await ledger.hold({
      ...shared,
      max_input_tokens: bound,
      max_output_tokens: limit + thinkingBudget(params),
      ttl_seconds: options.ttlSeconds,
    });
    const { turnledger: _, ...providerOptions } = params.providerOptions ?? {};
    const sent = { ...params, providerOptions, ...(ownLimit ? {} : { maxOutputTokens: limit }) };
    const turn = { ...shared, tags, prompt_bytes: promptBytes };
    const call = new MeteredCall(sent, ledger, options, hold, turn, ownLimit ? undefined : limit);
    if (params.abortSignal?.aborted) {
      await call.release();
      params.abortSignal.throwIfAborted();
    }
    return call;
  }

  get hasOutput(): boolean {
    return this.#completionBytes > 0;
  }

  /** Notes a part's text, for an estimate, and the searches that the provider charges for. */
  note(part: Part): void {
    const isWhole = part.type === "text" || part.type === "reasoning";
    const text = dig(part, isWhole ? "text" : part.type === "tool-call" ? "input" : "delta");
    this.#completionBytes += byteLength(text);
    if (part.type !== "tool-result" || dig(part, "isError") || dig(part, "preliminary")) return;
    const id = this.params.tools?.find((tool) => tool.name === dig(part, "toolName"))?.id;
    const name = /web_search|file_search/.exec(id ?? "")?.[0];
    // Opening a page or searching within it is part of a search, and has no fee of its own.
    if (name && (dig(part, "result", "action", "type") ?? "search") === "search") {
      this.#tools[name] = (this.#tools[name] ?? 0) + 1;
    }
  }

  /** Bills the call. Only the first of `finish`, `fail` and `release` has any effect. */
  finish(ending?: Ending, responseBody?: unknown): Promise<void> {
    this.#settled ??= this.#report(ending, responseBody);
    return this.#settled;
  }

  fail(error: unknown): Promise<void> {
    return !this.hasOutput && costNothing(error) ? this.release() : this.finish();
  }

  release(): Promise<void> {
    this.#settled ??= this.ledger.release(this.hold).then(() => {}, console.error);
    return this.#settled;
  }

  async #report(ending: Ending | undefined, responseBody: unknown): Promise<void> {
    const turn = { ...this.turn, completion_bytes: this.#completionBytes, tools: this.#tools };
    const metadata = ending?.providerMetadata;
    turn.service_tier = knownTier(metadata) ?? turn.service_tier;
    const queries = dig(ofAnyProvider(metadata, "groundingMetadata"), "webSearchQueries");
    if (Array.isArray(queries)) turn.tools.web_search = new Set(queries.filter(Boolean)).size;
    const searches = dig(responseBody, "tool_usage", "web_search", "num_requests");
    if (typeof searches === "number") turn.tools.web_search = searches;

    if (hasCounts(ending)) turn.usage = ending?.usage;
    else console.warn(`turnledger: ${turn.event_id} is billed as an estimate, as no usage came`);
    if (this.addedLimit && ending?.finishReason.unified === "length") {
      turn.tags = [...turn.tags, "turnledger:truncated"].slice(0, MAX_TAGS);
      console.error(
        `turnledger: the answer of ${turn.model} was cut off at ${this.addedLimit} tokens. The ` +
          "call set no maxOutputTokens, so that limit was sent; set one, or defaultOutputTokens",
      );
    }
    const outcome = await this.ledger.report(turn);
    try {
      this.options.onOutcome?.(outcome, turn);
    } catch (error) {
      console.error("turnledger: onOutcome failed:", error);
    }
  }
}

export function hasCounts(ending: Ending | undefined): boolean {
  return Boolean(ending?.usage.inputTokens.total || ending?.usage.outputTokens.total);
}
