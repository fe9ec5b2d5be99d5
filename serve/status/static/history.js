// The list of conversations, the most recently used first.

import { byId, element, iconButton } from "./dom.js";

function download(conversation) {
  const href = URL.createObjectURL(new Blob([conversation.toMarkdown()], { type: "text/markdown" }));
  element("a", { href, download: `${conversation.summary.title}.md` }).click();
  URL.revokeObjectURL(href);
}

function currentTools(conversation, actions) {
  const { title } = conversation.summary;
  const rename = () => {
    const newTitle = prompt("Rename the conversation", title)?.trim();
    if (newTitle) actions.rename(newTitle);
  };
  return [
    iconButton("edit", "Rename", rename),
    iconButton("download", "Download as Markdown", () => download(conversation)),
    iconButton("delete", "Delete", () => confirm(`Delete “${title}”? This cannot be undone.`) && actions.remove()),
  ];
}

/** `actions` has `rename(title)` and `remove()`, which apply to the current conversation. */
export function showHistory(conversations, current, actions) {
  const query = byId("search").value.trim().toLowerCase();
  const matches = conversations.filter(({ summary }) => summary.title.toLowerCase().includes(query));
  const items = matches
    .sort((a, b) => b.summary.updated - a.summary.updated)
    .map((conversation) => {
      const { id, title } = conversation.summary;
      const isCurrent = conversation === current;
      const link = element("a", { href: `#${id}`, title, dir: "auto", ariaCurrent: isCurrent ? "page" : null }, title);
      const tools = isCurrent ? currentTools(conversation, actions) : [];
      return element("li", { className: conversation.generation ? "streaming" : "" }, link, ...tools);
    });
  byId("conversations").replaceChildren(...items);
}
