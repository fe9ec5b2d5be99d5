// The two side panels. Each is docked in a wide window, and is a drawer over the chat in a narrow one.

import { byId } from "./dom.js";
import { preferences, setPreferences } from "./preferences.js";

const DOCKS_FROM = { history: matchMedia("(min-width: 52rem)"), status: matchMedia("(min-width: 74rem)") };
let openDrawer = null;

function layOut() {
  for (const [id, { matches: isDocked }] of Object.entries(DOCKS_FROM)) {
    const isOpen = isDocked ? !preferences().closed_panels.includes(id) : openDrawer === id;
    byId(id).classList.toggle("drawer", !isDocked);
    byId(id).classList.toggle("open", isOpen);
    byId(`toggle-${id}`).ariaExpanded = String(isOpen);
  }
  document.querySelector("main").inert = Boolean(openDrawer);
  byId("backdrop").classList.toggle("open", Boolean(openDrawer));
}

function setDrawer(id) {
  const previous = openDrawer;
  openDrawer = id;
  layOut();
  if (id) byId(id).querySelector(".close").focus();
  else if (previous) byId(`toggle-${previous}`).focus();
}

function toggle(id) {
  if (!DOCKS_FROM[id].matches) return setDrawer(openDrawer === id ? null : id);
  const closed = preferences().closed_panels;
  setPreferences({ closed_panels: closed.includes(id) ? closed.filter((each) => each !== id) : [...closed, id] });
  layOut();
}

export function startPanels() {
  const closeDrawer = () => setDrawer(null);
  for (const [id, query] of Object.entries(DOCKS_FROM)) {
    byId(`toggle-${id}`).onclick = () => toggle(id);
    byId(id).querySelector(".close").onclick = closeDrawer;
    query.addEventListener("change", closeDrawer);
  }
  byId("backdrop").onclick = closeDrawer;
  byId("conversations").addEventListener("click", ({ target }) => target.matches("a") && closeDrawer());
  addEventListener("keydown", ({ key }) => key === "Escape" && closeDrawer());
  layOut();
}
