// The most that a request can come to, without a tokenizer. No token is shorter than a byte.

import { type CallOptions, dig, ofAnyProvider } from "./ai-sdk-types.js";

const TEMPLATE_TOKENS = 100;
const TOOL_PREAMBLE_TOKENS = 1000;
const IMAGE_TOKENS = 12_000;
// This model prices images by counting some thirty times as many tokens for them.
const GPT_4O_MINI_IMAGE_TOKENS = 50_000;
// Each brings in input that the provider holds or fetches, whose size cannot be seen from here.
const CONTEXT_OPTIONS = ["previousResponseId", "conversation", "cachedContent", "mcpServers"];
const REASONING_OPTIONS = ["reasoningEffort", "thinking", "thinkingConfig"];
const NO_REASONING: unknown[] = [undefined, "none", "disabled", "provider-default"];
const REASONING_MODEL =
  /(^|[/.:])(o\d|gpt-([5-9]|oss)(?!.*chat))|gemini-(2\.5|[3-9]|.*latest)(?!.*tts)|claude-(?![23]|instant|v2)|grok-[3-9]|deepseek-(r|v[4-9])|magistral|qwq|reason|think/i;

export function byteLength(text: unknown): number {
  return typeof text === "string" ? new TextEncoder().encode(text).length : 0;
}

/** The bound on input tokens, and the size of the prompt's text for an estimate. */
export function measure(options: CallOptions, model: string, contextTokens: number) {
  const perImage = model.includes("gpt-4o-mini") ? GPT_4O_MINI_IMAGE_TOKENS : IMAGE_TOKENS;
  const { tools = [], responseFormat, providerOptions } = options;
  let unseen =
    tools.some((tool) => tool.type !== "function") ||
    CONTEXT_OPTIONS.some((key) => ofAnyProvider(providerOptions, key));
  let images = 0;
  let textBytes = 0;
  const withoutFiles = JSON.stringify(options.prompt, (key, value) => {
    const mediaType = dig(value, "mediaType");
    if (typeof mediaType === "string" && (dig(value, "data") ?? dig(value, "url"))) {
      if (mediaType.startsWith("image")) images++;
      else unseen = true;
      return undefined;
    }
    if (key !== "role" && key !== "type") textBytes += byteLength(value);
    return value;
  });
  const hasSchemas = tools.length > 0 || dig(responseFormat, "schema") !== undefined;
  const schemaBytes = hasSchemas ? byteLength(JSON.stringify([tools, responseFormat])) : 0;
  const instructionBytes = byteLength(ofAnyProvider(providerOptions, "instructions"));
  const bound =
    TEMPLATE_TOKENS +
    byteLength(withoutFiles) +
    instructionBytes +
    images * perImage +
    (hasSchemas ? schemaBytes + TOOL_PREAMBLE_TOKENS : 0) +
    (unseen ? contextTokens : 0);
  return { bound, promptBytes: textBytes + schemaBytes + instructionBytes };
}

/** Thinking counts against the output limit, so a low one can leave no room for the answer. */
export function defaultOutputLimit(options: CallOptions, model: string): number {
  const settings = REASONING_OPTIONS.map((key) => ofAnyProvider(options.providerOptions, key));
  const asked = [options.reasoning, ...settings].some(
    (setting) => !NO_REASONING.includes(dig(setting, "type") ?? setting),
  );
  return asked || REASONING_MODEL.test(model) ? 32_000 : 4096;
}

/** The AI SDK adds Anthropic's thinking budget to the limit that it sends. */
export function thinkingBudget(options: CallOptions): number {
  return Number(dig(ofAnyProvider(options.providerOptions, "thinking"), "budgetTokens")) || 0;
}
