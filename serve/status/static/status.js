// The status panel, which shows one model's /props and /metrics.

import { Chart } from "./chart.js";
import { byId, element, integer, percent, setText } from "./dom.js";

const size = (bytes) =>
  bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(2)} GiB`;

const speedChart = new Chart("speed-chart", "Decode speed", (rate) => `${rate.toFixed(rate < 10 ? 1 : 0)} tok/s`);
const kvChart = new Chart("kv-chart", "KV cache in use", (tokens) => `${integer(tokens)} tokens`);
const memoryChart = new Chart("memory-chart", "Planned device memory", size);
const charts = [speedChart, kvChart, memoryChart];
byId("charts").append(...charts.map((chart) => chart.element));

let previous = null;

function showFacts(id, facts) {
  const rows = Object.entries(facts).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  // The list is replaced only when it changes, so that the user can select its text.
  if (rows.map((row) => row.textContent).join("") !== byId(id).textContent) byId(id).replaceChildren(...rows);
}

/** Reads luce's samples from Prometheus's text format. Each sample that the panel shows has at most one label. */
function parseMetrics(text) {
  const matches = [...text.matchAll(/^luce_(\w+)(?:\{\w+="(\w+)"\})? (\S+)$/gm)];
  const samples = (wanted) =>
    matches.filter(([, name]) => name === wanted).map(([, , label, value]) => [label, Number(value)]);
  return { value: (name) => samples(name)[0]?.[1] ?? 0, byLabel: samples };
}

function showCharts({ model, models, device, memory, build }, { value }) {
  const now = { model, tokens: value("generated_tokens_total"), seconds: performance.now() / 1000 };
  if (previous?.model !== model) {
    for (const chart of charts) chart.clear();
    previous = { ...now, seconds: 0 };
  }
  speedChart.add(Math.max(0, (now.tokens - previous.tokens) / (now.seconds - previous.seconds)));
  previous = now;
  kvChart.add(value("kv_pages_in_use") * build.limits.page_tokens, memory?.context);
  const loaded = models.filter((each) => each.device === device && !["unloaded", "failed"].includes(each.status.value));
  const capacity = memory?.capacity ?? Math.max(...models.map((each) => each.memory_bytes));
  memoryChart.add(
    loaded.reduce((sum, each) => sum + each.memory_bytes, 0),
    capacity,
  );
}

function showFigures({ value }) {
  const [prefilled, cached, seconds] = ["prompt_tokens", "cached_tokens", "prefill_seconds"].map((name) =>
    value(`${name}_total`),
  );
  setText(byId("prefill"), seconds ? integer(prefilled / seconds) : "–");
  setText(byId("acceptance"), percent(value("accepted_tokens_total"), value("drafted_tokens_total")));
  setText(byId("cached"), percent(cached, cached + prefilled));
  setText(byId("requests"), `${value("requests_running")} / ${value("requests_waiting")}`);
}

function showMemory({ memory }, { byLabel }) {
  const sizes = (samples) => Object.fromEntries(samples.map(([name, bytes]) => [name, size(bytes)]));
  const parts = byLabel("memory_bytes").filter(([, bytes]) => bytes);
  const total = size(parts.reduce((sum, [, bytes]) => sum + bytes, 0));
  showFacts(
    "memory",
    memory ? { ...sizes(parts), total: memory.capacity ? `${total} of ${size(memory.capacity)}` : total } : {},
  );
  showFacts("prefixes", sizes(byLabel("prefix_cache_bytes")));
}

function showBuild({ template, build, host, profile, context_length, server }) {
  showFacts("build", {
    Device: host.device ?? host.hardware,
    Target: `${build.backend}, ${build.arch}`,
    Build: build.id,
    Profile: profile ?? "none",
    Context: `${integer(context_length)} tokens`,
    "Tool calls": template.tool_calls ?? "none",
    Version: server.version,
  });
}

export function showStatus(props, metricsText) {
  const metrics = parseMetrics(metricsText);
  showCharts(props, metrics);
  showFigures(metrics);
  showMemory(props, metrics);
  showBuild(props);
}
