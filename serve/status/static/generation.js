// Streams one reply into its conversation. It goes on while the user reads another conversation.

import { ApiError, chatChunks, explain } from "./api.js";
import { preferences } from "./preferences.js";

// A streaming reply is stored whenever it has grown by this factor, so the bytes written are linear in its length.
const CHECKPOINT_GROWTH = 1.1;
const MIN_CHECKPOINT_MS = 1000;

function contentOf({ content, images = [] }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text: content }] : content;
}

export class Generation {
  #conversation;
  #aborter = new AbortController();
  #checkpoint = { length: 0, time: -Infinity };
  /** The reply's view sets this. It is called with each piece of reasoning and content. */
  onDelta = null;

  /** Adds an empty reply to the message `question`. */
  constructor(conversation, question, model) {
    this.#conversation = conversation;
    const empty = { content: "", reasoning: "", reasoning_ms: 0, finish: null, error: null, timings: null };
    this.reply = conversation.add(question.id, { role: "assistant", model, ...empty });
    conversation.generation = this;
  }

  stop() {
    this.#aborter.abort();
  }

  /** Resolves when the reply has ended, however it ended. */
  async run(think) {
    const reply = this.reply;
    const save = () => this.#save();
    // A phone may discard a hidden tab without any further event.
    document.addEventListener("visibilitychange", save);
    try {
      await this.#stream(this.#request(think));
    } catch (error) {
      if (this.#aborter.signal.aborted) reply.finish ??= "stopped";
      else Object.assign(reply, { finish: "error", error: explain(error) });
    }
    document.removeEventListener("visibilitychange", save);
    this.#conversation.generation = null;
    this.#save();
  }

  #request(think) {
    const { system, temperature, max_tokens } = preferences();
    // An empty reply stays in the history, because some templates need the roles to alternate.
    const history = this.#conversation.branch(this.reply.parent);
    // The reasoning is sent back, so that a template that keeps it finds the last turn in the prefix cache.
    const messages = history.map((message) => ({
      role: message.role,
      content: contentOf(message),
      reasoning_content: message.reasoning || undefined,
    }));
    if (system) messages.unshift({ role: "system", content: system });
    return {
      model: this.reply.model,
      messages,
      temperature,
      max_tokens,
      chat_template_kwargs: { enable_thinking: think },
    };
  }

  async #stream(request) {
    const reply = this.reply;
    let reasoningStart = null;
    for await (const { model, choices, timings } of chatChunks(request, this.#aborter.signal)) {
      const [{ delta, finish_reason }] = choices;
      const [reasoning, content] = [delta.reasoning_content ?? "", delta.content ?? ""];
      if (reasoning) {
        reasoningStart ??= Date.now();
        reply.reasoning_ms = Date.now() - reasoningStart;
      }
      reply.reasoning += reasoning;
      reply.content += content;
      reply.model = model; // the default model answers for an unknown name
      if (finish_reason) Object.assign(reply, { finish: finish_reason, timings });
      this.onDelta?.(reasoning, content);
      const { length, time } = this.#checkpoint;
      if (this.#length > length * CHECKPOINT_GROWTH && performance.now() - time > MIN_CHECKPOINT_MS) this.#save();
    }
    if (!reply.finish) throw new ApiError("the connection closed before the reply ended");
  }

  get #length() {
    return this.reply.reasoning.length + this.reply.content.length;
  }

  #save() {
    this.#checkpoint = { length: this.#length, time: performance.now() };
    this.#conversation.update({}, [this.reply]);
  }
}
