// Shows one branch of a conversation, and follows the end of a streaming reply unless the user has scrolled up.

import { thumbnail } from "./attachments.js";
import {
  byId,
  copyButton,
  element,
  fitHeight,
  iconButton,
  integer,
  percent,
  setChildren,
  setText,
  submitOnEnter,
} from "./dom.js";
import { MarkdownView } from "./markdown.js";

const NEAR_END_PX = 24;
const FINISH_NOTES = {
  stopped: "Stopped.",
  length: "The reply reached its max tokens or filled the context.",
  null: "This reply is unfinished.",
};

function statistics({ model, timings }) {
  if (!timings) return [model];
  const { predicted_n, predicted_per_second, prompt_n, prompt_per_second, cache_n, draft_n, draft_n_accepted } =
    timings;
  return [
    model,
    `${integer(predicted_n)} tokens`,
    `decode ${predicted_per_second.toFixed(1)} tok/s`,
    draft_n && `acceptance rate ${percent(draft_n_accepted, draft_n)}`,
    `prefill ${integer(prompt_per_second)} tok/s`,
    cache_n && `${percent(cache_n, cache_n + prompt_n)} cached`,
  ].filter(Boolean);
}

/** A click enlarges the image, and another one shrinks it. */
function zoomable(image) {
  const button = element("button", { type: "button", ariaExpanded: "false" }, thumbnail(image));
  button.onclick = () => (button.ariaExpanded = String(button.ariaExpanded !== "true"));
  return button;
}

class QuestionView {
  #images;
  #text;
  #footer = element("footer");

  constructor(message) {
    const { content, images = [] } = message;
    this.#images = element("div", { className: "images", hidden: !images.length }, ...images.map(zoomable));
    this.#text = element("div", { className: "bubble", dir: "auto", hidden: !content.trim() }, content);
    const parts = [this.#images, this.#text, this.#footer];
    this.element = element("article", { className: "question", ariaLabel: "You" }, ...parts);
    this.message = message;
  }

  update({ switcher, isBusy, actions }) {
    const edit = iconButton("edit", "Edit", () => this.#edit(actions.edit), { disabled: isBusy });
    this.#footer.replaceChildren(
      ...switcher,
      copyButton("Copy", () => this.message.content),
      edit,
    );
  }

  #edit(send) {
    const close = () => this.element.replaceChildren(this.#images, this.#text, this.#footer);
    const area = element("textarea", {
      value: this.message.content,
      rows: 1,
      dir: "auto",
      ariaLabel: "Edited message",
    });
    const cancel = element("button", { type: "button", onclick: close }, "Cancel");
    const buttons = element("div", { className: "row" }, cancel, element("button", { className: "primary" }, "Resend"));
    const onsubmit = (event) => {
      event.preventDefault();
      if (send(this.message, area.value)) close();
    };
    this.element.replaceChildren(this.#images, element("form", { className: "editor", onsubmit }, area, buttons));
    area.oninput = () => fitHeight(area);
    submitOnEnter(area);
    fitHeight(area);
    area.focus();
  }
}

class ReplyView {
  #summary = element("summary");
  #reasoning = element("div", { dir: "auto" });
  #details = element("details", { className: "reasoning" }, this.#summary, this.#reasoning);
  #markdown = new MarkdownView();
  #outcome = element("p", { className: "outcome", role: "status" });
  #footer = element("footer");
  #isFinished = false;

  constructor(message, generation) {
    this.message = message;
    const parts = [this.#details, this.#markdown.element, this.#outcome, this.#footer];
    this.element = element("article", { className: "reply", ariaLabel: "Reply" }, ...parts);
    if (generation) generation.onDelta = (reasoning, content) => this.#append(reasoning, content);
    this.#append(message.reasoning, generation ? message.content : "");
  }

  update({ switcher, isBusy, isStreaming, actions }) {
    const message = this.message;
    this.element.ariaBusy = String(isStreaming);
    if (isStreaming) return;
    if (!this.#isFinished) this.#markdown.finish(message.content);
    this.#isFinished = true;
    this.#showSummary();
    setText(
      this.#outcome,
      message.error ? `The reply failed: ${message.error}.` : (FINISH_NOTES[message.finish] ?? ""),
    );
    this.#outcome.classList.toggle("bad", Boolean(message.error));
    this.#footer.replaceChildren(
      ...switcher,
      copyButton("Copy", () => message.content),
      iconButton("regenerate", "Regenerate", () => actions.regenerate(message), { disabled: isBusy }),
      element("ul", { className: "statistics" }, ...statistics(message).map((text) => element("li", {}, text))),
    );
  }

  #append(reasoning, content) {
    if (reasoning) this.#reasoning.append(reasoning);
    if (content) this.#markdown.append(content);
    this.#showSummary();
  }

  #showSummary() {
    const { reasoning, reasoning_ms, content } = this.message;
    const seconds = Math.max(1, Math.round(reasoning_ms / 1000));
    this.#details.hidden = !reasoning;
    setText(this.#summary, content || this.#isFinished ? `Thought for ${seconds} s` : `Thinking, ${seconds} s`);
  }
}

export class Thread {
  #views = new Map();
  #actions;
  #follows = true;

  /** `actions` has `edit(message, text)`, `regenerate(message)` and `select(message)`. */
  constructor(actions) {
    this.#actions = actions;
    const scroller = byId("scroller");
    let lastTop = 0;
    scroller.addEventListener("scroll", () => {
      // The text may grow between a scroll to the end and its event, so only a move upwards ends the following.
      if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX) this.#follows = true;
      else if (scroller.scrollTop < lastTop) this.#follows = false;
      lastTop = scroller.scrollTop;
      byId("to-end").hidden = this.#follows;
    });
    const observer = new ResizeObserver(() => this.#follows && this.scrollToEnd());
    for (const node of [byId("thread"), scroller]) observer.observe(node);
    // Unfolding the reasoning, or enlarging an image, must not scroll its beginning out of view.
    byId("thread").addEventListener("click", ({ target }) => {
      if (target.matches("details:not([open]) > summary, .images img")) this.#follows = false;
    });
    byId("to-end").onclick = () => this.scrollToEnd();
  }

  scrollToEnd() {
    this.#follows = byId("to-end").hidden = true;
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }

  /** Makes the next `show` render every message afresh. */
  clear() {
    this.#views.clear();
  }

  show(conversation) {
    const { generation } = conversation;
    const streamOf = (message) => (generation?.reply === message ? generation : null);
    const newView = (message) =>
      message.role === "user" ? new QuestionView(message) : new ReplyView(message, streamOf(message));
    this.#views = new Map(
      conversation.branch().map((message) => [message, this.#views.get(message) ?? newView(message)]),
    );
    const views = [...this.#views.values()];
    setChildren(
      byId("thread"),
      views.map((view) => view.element),
    );
    // The last reply is the one in view, so it asks for its HTML first.
    for (const view of views.reverse()) {
      const [isBusy, isStreaming] = [Boolean(generation), Boolean(streamOf(view.message))];
      view.update({
        switcher: this.#switcher(conversation, view.message),
        isBusy,
        isStreaming,
        actions: this.#actions,
      });
    }
  }

  #switcher(conversation, message) {
    const alternatives = conversation.alternatives(message);
    const index = alternatives.indexOf(message);
    const button = (name, title, other) =>
      iconButton(name, title, () => this.#actions.select(other), {
        disabled: !other || Boolean(conversation.generation),
      });
    if (alternatives.length === 1) return [];
    return [
      button("previous", "Previous version", alternatives[index - 1]),
      element("span", { className: "note" }, `${index + 1}/${alternatives.length}`),
      button("next", "Next version", alternatives[index + 1]),
    ];
  }
}
