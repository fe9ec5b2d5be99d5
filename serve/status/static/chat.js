// Ties the composer, the thread and the list of conversations together. The URL's fragment names the conversation.

import { Attachments } from "./attachments.js";
import { Conversation } from "./conversation.js";
import { byId, fitHeight, integer, setText, submitOnEnter } from "./dom.js";
import { Generation } from "./generation.js";
import { showHistory } from "./history.js";
import { warmUpRenderer } from "./markdown.js";
import { preferences, setPreferences } from "./preferences.js";
import * as store from "./store.js";
import { Thread } from "./thread.js";

const conversations = new Map();
// The unsent text and images of each conversation. A new chat's is under "".
const drafts = new Map();
let current = new Conversation();
let contextLength = null;

const draftKey = () => (current.summary.leaf ? current.summary.id : "");

const attachments = new Attachments(fitComposer);
const draft = () => ({ content: byId("prompt").value, images: attachments.images });
const isEmpty = ({ content, images }) => !content.trim() && !images.length;

const thread = new Thread({
  edit: ({ parent, images = [] }, content) => ask(parent, { content, images }),
  regenerate: (reply) => generate(current, current.branch(reply.parent).at(-1)),
  select(message) {
    current.select(message);
    show();
  },
});

const historyActions = {
  rename(title) {
    current.update({ title });
    show();
  },
  async remove() {
    const { id } = current.summary;
    current.discard();
    conversations.delete(id);
    await store.remove(id);
    location.replace("#");
  },
};

function show() {
  const { generation, summary } = current;
  document.title = summary.title ? `${summary.title} · luce` : "luce";
  byId("welcome").hidden = Boolean(summary.leaf);
  [byId("send").hidden, byId("stop").hidden] = [Boolean(generation), !generation];
  thread.show(current);
  showList();
  showContext();
}

const showList = () => showHistory([...conversations.values()], current, historyActions);

function showContext() {
  const timings = current.branch().findLast((message) => message.timings)?.timings;
  const used = timings && timings.cache_n + timings.prompt_n + timings.predicted_n;
  setText(byId("context"), used && contextLength ? `${integer(used)} of ${integer(contextLength)} tokens` : "");
}

function setDraft({ content, images } = { content: "", images: [] }) {
  byId("prompt").value = content;
  attachments.images = images;
}

function fitComposer() {
  byId("send").disabled = isEmpty(draft());
  fitHeight(byId("prompt"));
}

/** Returns false, and adds nothing, if the question is empty or the conversation's last reply is streaming. */
function ask(parent, question) {
  if (current.generation || isEmpty(question)) return false;
  const { id } = current.summary;
  if (!conversations.has(id)) history.pushState(null, "", `#${id}`);
  conversations.set(id, current);
  generate(current, current.add(parent, { role: "user", ...question }));
  return true;
}

async function generate(conversation, question) {
  const generation = new Generation(conversation, question, byId("model").value);
  show();
  thread.scrollToEnd();
  await generation.run(byId("think").checked);
  if (conversation === current) show();
  else showList();
}

async function openFromUrl() {
  const { hash } = location;
  const conversation = conversations.get(hash.slice(1)) ?? new Conversation();
  await conversation.load();
  if (location.hash !== hash) return; // the user has moved on meanwhile
  drafts.set(draftKey(), draft());
  current = conversation;
  setDraft(drafts.get(draftKey()));
  show();
  thread.scrollToEnd();
}

async function takeInChange(id) {
  const summary = (await store.loadSummaries()).find((each) => each.id === id);
  const known = conversations.get(id);
  if (!summary) {
    known?.discard();
    conversations.delete(id);
    if (known === current) location.replace("#");
  } else if (!known) {
    conversations.set(id, new Conversation(summary));
  } else if (known.generation) {
    known.summary.title = summary.title; // this tab stays on the branch that it is streaming
  } else {
    if (known === current) await known.load();
    known.summary = summary;
    if (known === current) redraw();
  }
  showList();
}

/** Renders every reply again, as is needed once the server accepts the API key or another tab has changed one. */
export function redraw() {
  thread.clear();
  show();
}

export function setModelProps(props) {
  contextLength = props.context_length;
  byId("think-choice").hidden = !props.template.reasoning;
  attachments.isEnabled = props.modalities.vision;
  showContext();
}

export async function startChat() {
  submitOnEnter(byId("prompt"));
  byId("prompt").oninput = fitComposer;
  byId("prompt").addEventListener("input", warmUpRenderer, { once: true });
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    const key = draftKey();
    if (!ask(current.summary.leaf, draft())) return;
    drafts.delete(key);
    setDraft();
  };
  byId("stop").onclick = () => current.generation?.stop();
  byId("new-chat").onclick = () => {
    location.hash = "";
    byId("prompt").focus();
  };
  byId("search").oninput = showList;
  byId("think").checked = preferences().think;
  byId("think").onchange = () => setPreferences({ think: byId("think").checked });

  for (const summary of await store.loadSummaries()) {
    if (!conversations.has(summary.id)) conversations.set(summary.id, new Conversation(summary));
  }
  addEventListener("hashchange", openFromUrl);
  store.onChangeElsewhere(takeInChange);
  await openFromUrl();
}
