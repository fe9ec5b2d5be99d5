// An area chart of one quantity over the last two minutes.

import { element, setText, svgElement } from "./dom.js";

const WINDOW_SECONDS = 120;
const HEIGHT = 100;

/** Returns the first of 10, 20, 50, 100, 200 and so on that is at least `value`. */
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 10)));
  return [1, 2, 5, 10].map((factor) => factor * power).find((limit) => limit >= value);
}

export class Chart {
  #samples = [];
  #format;
  #value = element("b", {}, "–");
  #limit = element("span", { className: "limit" });
  #area = svgElement("polygon");
  #line = svgElement("polyline");

  /** `format` turns a value into text with its unit. */
  constructor(id, title, format) {
    this.#format = format;
    const frame = { viewBox: `0 0 ${WINDOW_SECONDS} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
    const plot = element("div", { className: "plot" }, svgElement("svg", frame, this.#area, this.#line), this.#limit);
    this.element = element("figure", { id, className: "chart" }, element("figcaption", {}, title, this.#value), plot);
  }

  clear() {
    this.#samples = [];
  }

  /** `capacity` is the top of the y axis. Without it, the axis follows the values. */
  add(value, capacity) {
    const now = performance.now() / 1000;
    this.#samples = [...this.#samples.filter(({ time }) => now - time <= WINDOW_SECONDS), { time: now, value }];
    const max = Math.max(...this.#samples.map((sample) => sample.value));
    const limit = capacity ? Math.max(capacity, max) : roundedUp(max);
    const x = ({ time }) => (WINDOW_SECONDS - (now - time)).toFixed(2);
    const points = this.#samples
      .map((sample) => `${x(sample)},${(HEIGHT * (1 - sample.value / limit)).toFixed(2)}`)
      .join(" ");
    this.#line.setAttribute("points", points);
    this.#area.setAttribute("points", `${x(this.#samples[0])},${HEIGHT} ${points} ${WINDOW_SECONDS},${HEIGHT}`);
    setText(this.#value, this.#format(value));
    setText(this.#limit, this.#format(limit));
  }
}
