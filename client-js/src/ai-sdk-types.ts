// The parts of the AI SDK's model interface that billing reads, as versions 6 and 7 share them.
// They are spelled out here so that the package does not depend on `ai`.

export interface CallOptions {
  prompt: readonly { content: string | readonly { type: string; mediaType?: string }[] }[];
  maxOutputTokens?: number;
  tools?: readonly { type: string; name: string; id?: string }[];
  responseFormat?: object;
  reasoning?: string;
  abortSignal?: AbortSignal;
  providerOptions?: Record<string, Record<string, unknown> | undefined>;
}

export interface Model {
  provider: string;
  modelId: string;
}

/** A piece of a whole answer, or of a stream. */
export interface Part {
  type: string;
}

/** A whole answer, or the last part of a stream. */
export interface Ending {
  usage: { inputTokens: { total?: number }; outputTokens: { total?: number } };
  finishReason: { unified: string };
  providerMetadata?: Record<string, Record<string, unknown> | undefined>;
}

export interface Answer extends Ending {
  content: readonly Part[];
  response?: { body?: unknown };
}

/** Follows a path of keys through JSON of unknown shape. */
export function dig(value: unknown, ...path: string[]): unknown {
  return path.reduce((at, key) => (at as Record<string, unknown> | undefined)?.[key], value);
}

/** A setting or a result, under whichever provider's name it is kept. */
export function ofAnyProvider(byProvider: CallOptions["providerOptions"], key: string): unknown {
  return Object.values(byProvider ?? {}).find((fields) => fields?.[key] != null)?.[key];
}
