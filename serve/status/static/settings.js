// The dialog for the system prompt and the sampling parameters.

import { apiKey, setApiKey } from "./api.js";
import { byId } from "./dom.js";
import { preferences, setPreferences } from "./preferences.js";

export function startSettings() {
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  const { system, temperature, max_tokens } = form.elements;
  const numberIn = (input) => (input.value === "" ? null : input.valueAsNumber);

  byId("open-settings").onclick = () => {
    for (const field of [system, temperature, max_tokens]) field.value = preferences()[field.name] ?? "";
    byId("forget-key").hidden = !apiKey();
    dialog.showModal();
  };
  form.onsubmit = () =>
    setPreferences({
      system: system.value.trim(),
      temperature: numberIn(temperature),
      max_tokens: numberIn(max_tokens),
    });
  byId("cancel-settings").onclick = () => dialog.close();
  byId("forget-key").onclick = () => {
    setApiKey("");
    dialog.close();
  };
}
