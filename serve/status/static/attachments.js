// The images that the next message will carry. Each is { name, url }, and `url` is a data URL of the file as it is.

import { byId, element, iconButton, setBanner } from "./dom.js";

const MAX_FILE_MIB = 32;

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name, title: name });

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** Throws an error whose message says why the file cannot be attached. */
async function readImage(file) {
  if (file.size > MAX_FILE_MIB * 2 ** 20) throw new Error(`it is larger than ${MAX_FILE_MIB} MiB`);
  try {
    // The browser can draw an SVG file, but the server cannot.
    if (file.type === "image/svg+xml") throw new TypeError();
    const image = { name: file.name, url: await dataUrl(file) };
    await new Promise((onload, onerror) => Object.assign(thumbnail(image), { onload, onerror }));
    return image;
  } catch {
    throw new Error("it is not a PNG, JPEG, WebP, GIF, AVIF or BMP image");
  }
}

export class Attachments {
  #images = [];
  #isEnabled = false;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    const picker = byId("image-files");
    byId("attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.#add([...picker.files]);
      picker.value = ""; // otherwise the same file could not be picked twice in a row
    };
    byId("prompt").addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs put a picture of the copied text beside the text, which is what the user wants.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#add([...files]);
    });
    // Without these handlers the browser would leave the page to show a dropped file.
    for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, (event) => this.#onDrag(event));
  }

  get images() {
    return this.#images;
  }

  set images(images) {
    this.#images = images;
    const items = images.map((image) => {
      const remove = () => (this.images = this.#images.filter((each) => each !== image));
      return element("li", {}, thumbnail(image), iconButton("close", `Remove ${image.name}`, remove));
    });
    byId("attachments").replaceChildren(...items);
    setBanner("attachment-problem", "");
    this.#onChange();
  }

  /** This says whether the chosen model takes images. */
  set isEnabled(isEnabled) {
    this.#isEnabled = isEnabled;
    byId("attach").hidden = !isEnabled;
  }

  #onDrag(event) {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    byId("composer").classList.toggle("drop-target", event.type === "dragover" && this.#isEnabled);
    if (event.type === "drop") this.#add([...event.dataTransfer.files]);
  }

  async #add(files) {
    if (!this.#isEnabled) return setBanner("attachment-problem", "This model takes no images.");
    const results = await Promise.allSettled(files.map(readImage));
    this.images = [...this.#images, ...results.flatMap(({ value }) => value ?? [])];
    const problems = results.flatMap(({ reason }, index) =>
      reason ? `${files[index].name} was not attached: ${reason.message}.` : [],
    );
    setBanner("attachment-problem", problems.join(" "));
    byId("prompt").focus();
  }
}
