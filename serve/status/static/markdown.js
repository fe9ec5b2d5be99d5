// Shows a reply's Markdown, which the server renders and sanitizes. This is the only module that parses HTML.
//
// The text that a streaming reply sends for rendering is linear in its length, for two reasons:
// - The server says which blocks no further text can change. Only the tail after them is sent again.
// - Each new character adds RENDER_BUDGET characters to a budget, and a render spends the tail's length.
//   So one long block is rendered less and less often. Between renders, new text is appended as plain text.

import { call, explain } from "./api.js";
import { copyButton, element, setChildren, sleep } from "./dom.js";

const RENDER_BUDGET = 24;
const MIN_INTERVAL_MS = 100;

let lastRequest = Promise.resolve();

/** Sends one request at a time, however many replies a conversation has. Resolves to null if it is no longer wanted. */
function requestHtml(text, isPartial, isWanted) {
  const send = async () =>
    (await call(isPartial ? "markdown?partial" : "markdown", { method: "POST", body: text })).json();
  const request = lastRequest.then(() => (isWanted() ? send() : null));
  lastRequest = request.catch(() => {});
  return request;
}

/** Starts the server's renderer, so that the first reply does not wait for it. A failure shows with that reply. */
export const warmUpRenderer = () => requestHtml("", false, () => true).catch(() => {});

function blocksOf(html) {
  const { content } = element("template", { innerHTML: html });
  for (const pre of content.querySelectorAll("pre")) {
    const language = element("span", {}, pre.firstElementChild.dataset.language);
    const header = element(
      "header",
      {},
      language,
      copyButton("Copy the code", () => pre.textContent.replace(/\n$/, "")),
    );
    const frame = element("div", { className: "code-block" }, header);
    pre.replaceWith(frame);
    frame.append(pre);
  }
  return [...content.children];
}

/** Returns the element that holds a block's last text. */
function innermostLast(block) {
  const last = block.lastElementChild;
  const isBlock = last?.matches("p, ul, ol, li, blockquote, pre, thead, tbody, tr, th, td");
  return isBlock ? innermostLast(last) : block;
}

export class MarkdownView {
  element = element("div", { className: "markdown", dir: "auto" });
  // The source from the end of the stable blocks on, and the elements that show it.
  #tailText = "";
  #tailBlocks = [];
  // This holds the text that has arrived since the last render.
  #unrendered = element("span", { className: "unrendered" });
  #budget = 0;
  #isRendering = false;
  #isStreaming = true;
  #hasFailed = false;

  constructor() {
    this.element.append(this.#unrendered);
  }

  append(text) {
    this.#tailText += text;
    this.#unrendered.append(text);
    this.#budget += RENDER_BUDGET * text.length;
    if (!this.#isRendering) this.#renderWhileBudgetLasts();
  }

  /** Renders the whole text once, since a link's reference may be defined in a later block. */
  async finish(text) {
    this.#isStreaming = false;
    if (!this.element.textContent) this.#unrendered.append(text);
    if (!text) return;
    try {
      const rendered = await requestHtml(text, false, () => this.element.isConnected);
      if (!rendered) return;
      const shown = [...this.element.children];
      setChildren(
        this.element,
        blocksOf(rendered.stable).map((block, i) => (shown[i]?.isEqualNode(block) ? shown[i] : block)),
      );
    } catch (error) {
      const note = element("p", { className: "note" }, `This reply is shown as plain text: ${explain(error)}.`);
      this.element.replaceChildren(element("span", { className: "unrendered" }, text), note);
    }
  }

  async #renderWhileBudgetLasts() {
    this.#isRendering = true;
    const isWanted = () => this.#isStreaming && this.element.isConnected;
    while (
      this.#isStreaming &&
      !this.#hasFailed &&
      this.#unrendered.firstChild &&
      this.#budget >= this.#tailText.length
    ) {
      const sent = this.#tailText;
      this.#budget -= sent.length;
      // After a failure the text goes on as plain text, and `finish` tries once more.
      const rendered = await requestHtml(sent, true, isWanted).catch(() => null);
      if (!rendered) this.#hasFailed = true;
      else if (this.#isStreaming) this.#show(rendered, sent);
      await sleep(MIN_INTERVAL_MS);
    }
    this.#isRendering = false;
  }

  #show({ stable, stable_length, tail }, sent) {
    const arrivedSince = this.#tailText.slice(sent.length);
    this.#tailText = this.#tailText.slice(stable_length);
    for (const block of this.#tailBlocks) block.remove();
    this.#tailBlocks = blocksOf(tail);
    this.element.append(...blocksOf(stable), ...this.#tailBlocks);
    const last = this.#tailBlocks.length ? innermostLast(this.#tailBlocks.at(-1)) : this.element;
    // The renderer drops the whitespace at the end of prose, and adds a newline to code. The source's own is restored.
    const space = sent.slice(last.matches("pre") ? sent.length - sent.endsWith("\n") : sent.trimEnd().length);
    const ending = last.matches("pre") && last.firstChild.lastChild;
    if (ending instanceof Text) ending.data = ending.data.replace(/\n$/, "");
    this.#unrendered.replaceChildren(...(arrivedSince ? [arrivedSince] : []));
    last.append(element("span", { className: "unrendered" }, space), this.#unrendered);
  }
}
