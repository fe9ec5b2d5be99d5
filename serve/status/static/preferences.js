// The settings that this browser remembers.

const ITEM = "luce.preferences.v1";
const DEFAULTS = { model: "", think: false, system: "", temperature: null, max_tokens: null, closed_panels: [] };

/** A browser that blocks site data throws on any access to its storage. Values then last until a reload. */
export function browserStorage(name) {
  try {
    if (window[name]) return window[name];
  } catch {
    // The Map below stands in.
  }
  const items = new Map();
  return {
    getItem: (key) => items.get(key) ?? null,
    setItem: items.set.bind(items),
    removeItem: items.delete.bind(items),
  };
}

const storage = browserStorage("localStorage");

/** Reads them afresh, because another tab may have changed them. */
export function preferences() {
  try {
    return { ...DEFAULTS, ...JSON.parse(storage.getItem(ITEM)) };
  } catch {
    return DEFAULTS;
  }
}

export function setPreferences(changes) {
  storage.setItem(ITEM, JSON.stringify({ ...preferences(), ...changes }));
}
