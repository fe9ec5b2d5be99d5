// A conversation is a tree of messages: regenerating a reply or editing a question adds a branch.

import * as store from "./store.js";

const TITLE_CHARACTERS = 60;

// `crypto.randomUUID` needs a secure context.
const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (word) => word.toString(36)).join("");

export class Conversation {
  #messages = new Map();
  // The messages under each parent's id, the oldest first.
  #children = new Map();
  /** The reply that this tab is streaming, as a `Generation`. */
  generation = null;
  isDeleted = false;

  constructor(summary) {
    this.summary = summary ?? { id: newId(), title: "", updated: Date.now(), leaf: null };
  }

  /** Takes in the stored messages, which another tab may have added to. */
  async load() {
    const stored = await store.loadMessages(this.summary.id);
    for (const message of stored.sort((a, b) => a.created - b.created)) {
      const known = this.#messages.get(message.id);
      if (!known) this.#insert(message);
      else if (known.finish === null && known !== this.generation?.reply) Object.assign(known, message);
    }
  }

  /** Returns the messages from the first one to the one with this id. */
  branch(id = this.summary.leaf) {
    const messages = [];
    for (let message = this.#messages.get(id); message; message = this.#messages.get(message.parent))
      messages.push(message);
    return messages.reverse();
  }

  alternatives(message) {
    return this.#children.get(message.parent);
  }

  add(parent, fields) {
    const message = { conversation: this.summary.id, id: newId(), parent, created: Date.now(), ...fields };
    this.#insert(message);
    const title = this.summary.title || titleOf(message.content.trim() || (message.images?.[0]?.name ?? ""));
    this.update({ title, updated: message.created, leaf: message.id }, [message]);
    return message;
  }

  /** Shows the newest branch that goes through `message`. */
  select(message) {
    let leaf = message;
    while (this.#children.has(leaf.id)) leaf = this.#children.get(leaf.id).at(-1);
    this.update({ leaf: leaf.id });
  }

  update(changes, changedMessages = []) {
    Object.assign(this.summary, changes);
    if (!this.isDeleted) store.save(this.summary, changedMessages);
  }

  /** The end of its reply must not store a deleted conversation again. */
  discard() {
    this.isDeleted = true;
    this.generation?.stop();
  }

  toMarkdown() {
    const turns = this.branch().map(({ role, model, content, images = [] }) => {
      const pictures = images.map(({ url }) => `![Image](${url})\n\n`).join("");
      return `## ${role === "user" ? "You" : model}\n\n${pictures}${content}\n`;
    });
    return [`# ${this.summary.title}\n`, ...turns].join("\n");
  }

  #insert(message) {
    this.#messages.set(message.id, message);
    if (!this.#children.has(message.parent)) this.#children.set(message.parent, []);
    this.#children.get(message.parent).push(message);
  }
}

function titleOf(text) {
  const characters = [
    ...text
      .trim()
      .slice(0, 8 * TITLE_CHARACTERS)
      .replace(/\s+/g, " "),
  ];
  return characters.slice(0, TITLE_CHARACTERS).join("") + (characters.length > TITLE_CHARACTERS ? "…" : "");
}
