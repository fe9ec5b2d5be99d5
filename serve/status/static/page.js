// The entry point. It polls the server for the chosen model's state, and asks for the API key if one is needed.

import { apiKey, call, explain, setApiKey } from "./api.js";
import { redraw, setModelProps, startChat } from "./chat.js";
import { byId, element, integer, setBanner, setText, sleep } from "./dom.js";
import { startPanels } from "./panels.js";
import { preferences, setPreferences } from "./preferences.js";
import { startSettings } from "./settings.js";
import { showStatus } from "./status.js";

const POLL_MS = 1000;
const STATES = { loaded: "Ready", loading: "Loading", unloaded: "Unloaded", unloading: "Unloading", failed: "Failed" };

// Each refresh takes the next number, so that a slow answer cannot overwrite a later one.
let latestRefresh = 0;

function showState(text, kind, problem = "") {
  setText(byId("state"), text);
  byId("state").className = kind;
  setBanner("problem", problem);
}

function showModels({ model, models }) {
  const picker = byId("model");
  const names = models.map(({ id }) => id);
  // Replacing the options would close the picker while it is open.
  if (String(names) !== String([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  }
  if (picker.value !== model) picker.value = model;
}

function showModel(props, health) {
  const { model, status, host, context_length, synthetic_weights } = props;
  const isLoaded = status.value === "loaded";
  if (status.value === "loading" || !health.reason) showState(STATES[status.value], isLoaded ? "ready" : "");
  else showState(isLoaded ? "Not ready" : STATES[status.value], "down", `${model} is not ready: ${health.reason}.`);
  setText(
    byId("served-by"),
    `${model} on ${host.device ?? host.hardware}, with a context of ${integer(context_length)} tokens`,
  );
  byId("synthetic").hidden = !synthetic_weights;
  showModels(props);
  setModelProps(props);
}

function askForKey() {
  showState("Locked", "down");
  setText(byId("key-problem"), apiKey() ? "That key is wrong." : "");
  setApiKey("");
  byId("unlock").hidden = false;
  byId("key").select();
}

async function refresh() {
  const number = ++latestRefresh;
  try {
    // For a name that it does not know, the server answers with its default model.
    const props = await (
      await call(`props?${new URLSearchParams({ model: byId("model").value || preferences().model })}`)
    ).json();
    const query = new URLSearchParams({ model: props.model });
    const metrics = await (await call(`metrics?${query}`)).text();
    const health = await (await fetch(`health?${query}`)).json();
    if (number !== latestRefresh) return;
    showModel(props, health);
    showStatus(props, metrics);
    if (!byId("unlock").hidden) unlock();
  } catch (error) {
    if (number !== latestRefresh) return;
    if (error.status === 401) askForKey();
    else showState("Offline", "down", `The status is unavailable: ${explain(error)}.`);
  }
}

function unlock() {
  byId("unlock").hidden = true;
  byId("key").value = "";
  byId("prompt").focus();
  redraw();
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  setApiKey(byId("key").value.trim(), byId("remember").checked);
  refresh();
};
byId("model").onchange = () => {
  setPreferences({ model: byId("model").value });
  refresh();
};
startPanels();
startSettings();
startChat();

for (;;) {
  // Polling without the key would only raise the server's count of errors.
  if (!document.hidden && byId("unlock").hidden) await refresh();
  await sleep(POLL_MS);
}
