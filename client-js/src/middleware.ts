import type { Answer, CallOptions, Ending, Model, Part } from "./ai-sdk-types.js";
import type { Turnledger } from "./client.js";
import { type BillingOptions, hasCounts, MeteredCall } from "./metered-call.js";

type Streaming = { stream: ReadableStream<Part> };

/**
 * Middleware for the AI SDK's `wrapLanguageModel`. Each request to the provider, such as each step
 * of a tool loop, is held first and billed as its own turn.
 */
export function billing(ledger: Turnledger, options: BillingOptions = {}) {
  return {
    specificationVersion: "v3" as const,

    async wrapGenerate<P extends CallOptions, R extends Answer>(request: {
      params: P;
      model: Model & { doGenerate(params: P): PromiseLike<R> };
    }): Promise<R> {
      const call = await MeteredCall.hold(ledger, options, request.model, request.params);
      try {
        const answer = await request.model.doGenerate(call.params);
        for (const part of answer.content) call.note(part);
        await call.finish(answer, answer.response?.body);
        return answer;
      } catch (error) {
        await call.fail(error);
        throw error;
      }
    },

    async wrapStream<P extends CallOptions, R extends Streaming>(request: {
      params: P;
      model: Model & { doStream(params: P): PromiseLike<R> };
    }): Promise<R> {
      const call = await MeteredCall.hold(ledger, options, request.model, request.params);
      // Once the stream has begun, the app's signal no longer stops it, since usage comes last.
      const { abortSignal } = call.params;
      const provider = new AbortController();
      const abort = () => provider.abort(abortSignal?.reason);
      abortSignal?.addEventListener("abort", abort);
      let result: R;
      try {
        result = await request.model.doStream({ ...call.params, abortSignal: provider.signal });
      } catch (error) {
        await call.fail(error);
        throw error;
      } finally {
        abortSignal?.removeEventListener("abort", abort);
      }
      return { ...result, stream: relay(result.stream, call, provider, options) };
    },
  };
}

/** Reads the provider's stream to its end whatever the app does, and bills it. */
function relay(
  source: ReadableStream<Part>,
  call: MeteredCall<CallOptions>,
  provider: AbortController,
  options: BillingOptions,
): ReadableStream<Part> {
  const { abortSignal } = call.params;
  let app: ReadableStreamDefaultController<Part> | undefined;
  let deadline: ReturnType<typeof setTimeout> | undefined;
  let ended = false;

  function leave(): void {
    app = undefined;
    if (!ended) deadline ??= setTimeout(() => provider.abort(), options.drainMs ?? 60_000);
  }

  function abort(): void {
    app?.error(abortSignal?.reason);
    leave();
  }

  async function read(): Promise<void> {
    const reader = source.getReader();
    let failed = false;
    const wasRefused = (ending?: Ending) => failed && !call.hasOutput && !hasCounts(ending);
    try {
      for (let next = await reader.read(); !next.done; next = await reader.read()) {
        const part = next.value;
        call.note(part);
        failed ||= part.type === "error";
        if (part.type === "finish") {
          // The next step of a tool loop starts only when this one is billed.
          const ending = part as Part & Ending;
          await (wasRefused(ending) ? call.release() : call.finish(ending));
        }
        app?.enqueue(part);
      }
      await (wasRefused() ? call.release() : call.finish());
      app?.close();
    } catch (error) {
      await call.finish();
      app?.error(error);
    } finally {
      clearTimeout(deadline);
      ended = true;
      abortSignal?.removeEventListener("abort", abort);
    }
  }

  return new ReadableStream({
    start(controller) {
      app = controller;
      abortSignal?.addEventListener("abort", abort);
      const billed = read();
      options.waitUntil?.(billed);
    },
    cancel: leave,
  });
}
