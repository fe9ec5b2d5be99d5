// Keeps conversations in IndexedDB.
//
// This is version 2 of the format, and the database's version says so. It has two object stores:
//
//   conversations  { id, title, updated, leaf }      `leaf` is the id of the last message on the branch that is shown.
//   messages       { conversation, id, parent, created, role, content }, keyed by [conversation, id].
//                  `parent` is null for a first message. Messages with the same parent are alternatives.
//                  A question may have `images`, a list of { name, url } with data URLs. Version 1 had none.
//                  A reply also has { model, reasoning, reasoning_ms, finish, error, timings }.
//                  `finish` is the API's finish_reason, "stopped" or "error". It is null if the reply never ended.
//
// Each message is a record of its own, so two tabs that write to one conversation add branches and overwrite nothing.
// A change of the format raises VERSION, and migrates the records in `upgrade`.

import { setBanner } from "./dom.js";

const VERSION = 2;
const STORES = ["conversations", "messages"];

function upgrade(database, oldVersion) {
  if (oldVersion > 0) return; // version 1's records are valid as they are
  database.createObjectStore("conversations", { keyPath: "id" });
  database.createObjectStore("messages", { keyPath: ["conversation", "id"] });
}

const opened = new Promise((resolve, reject) => {
  const request = indexedDB.open("luce", VERSION);
  request.onupgradeneeded = ({ oldVersion }) => upgrade(request.result, oldVersion);
  request.onerror = () => reject(request.error);
  request.onsuccess = () => {
    // An open connection would block the migration of a newer page in another tab.
    request.result.onversionchange = () => request.result.close();
    resolve(request.result);
  };
});

const otherTabs = new BroadcastChannel("luce.conversations");
// An array sorts after every string, so this range holds all of a conversation's keys.
const messageKeys = (id) => IDBKeyRange.bound([id], [id, []]);

function report(error) {
  const causes = {
    VersionError: "a newer version of luce stored them, and they are left untouched",
    QuotaExceededError: "its storage is full; delete some",
  };
  setBanner("storage-problem", `This browser cannot keep conversations: ${causes[error.name] ?? error.message}.`);
}

/** Runs `work` on both stores, and returns the result of its request. A failure is shown, not thrown. */
async function transact(mode, work) {
  try {
    const transaction = (await opened).transaction(STORES, mode);
    const request = work(...STORES.map((name) => transaction.objectStore(name)));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request?.result;
  } catch (error) {
    report(error);
  }
}

async function write(id, work) {
  await transact("readwrite", work);
  otherTabs.postMessage(id);
}

export const loadSummaries = async () => (await transact("readonly", (conversations) => conversations.getAll())) ?? [];

export const loadMessages = async (id) =>
  (await transact("readonly", (_, messages) => messages.getAll(messageKeys(id)))) ?? [];

export const save = (summary, changedMessages = []) =>
  write(summary.id, (conversations, messages) => {
    conversations.put(summary);
    for (const message of changedMessages) messages.put(message);
  });

export const remove = (id) =>
  write(id, (conversations, messages) => {
    conversations.delete(id);
    messages.delete(messageKeys(id));
  });

/** Calls `listener` with the id of each conversation that another tab changes. */
export function onChangeElsewhere(listener) {
  otherTabs.addEventListener("message", (event) => listener(event.data));
}
