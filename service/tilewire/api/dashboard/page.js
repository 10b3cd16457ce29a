// The page's panels, rendering and polling.

const POLL_MS = 1000;
const SMOOTHING_POLLS = 3;
const SPANS_S = [30, 60, 120, 300];

const SI_PREFIXES = ["", "k", "M", "G", "T", "P"];
const count = makeFormatter("", SI_PREFIXES);
const perSecond = makeFormatter("/s", SI_PREFIXES);
const seconds = makeFormatter("s", ["µ", "m", ""], 1000, 1e-6);
const bytes = makeFormatter("B", ["", "Ki", "Mi", "Gi", "Ti"], 1024);
const bandwidth = makeFormatter("B/s", SI_PREFIXES);
const percent = (fraction) => makeFormatter("%")(100 * fraction).replace(" ", "");

const byId = (id) => document.getElementById(id);
const getSelectedQuantile = () => Number(byId("quantile").value);
const isError = ({ status }) => status >= 400;
const prefixKeys = (prefix, values) =>
  Object.fromEntries(Object.entries(values).map(([n, v]) => [`${prefix} ${n}`, v]));
const operations = [];

const FIGURES = {
  Requests: (span) => perSecond(span.getRate("requests_total").all ?? 0),
  "Median latency": (span) => seconds(span.getQuantile(0.5, "request_duration_seconds").all),
  "99th percentile": (span) => seconds(span.getQuantile(0.99, "request_duration_seconds").all),
  Errors: (span) =>
    percent((span.getRate("requests_total", "", isError).all ?? 0) / span.getRate("requests_total").all),
  "Resident state": ({ after }) => bytes(after.getGauge("resident_bytes").all),
  Restarts: ({ after }) => count(after.getGauge("restarts_total").all),
};

const PLOTS = [
  { title: "Requests", format: perSecond, colors: operations, read: (span) => span.getRate("requests_total", "op") },
  {
    title: "Latency by operation", format: seconds, axis: makeLogAxis, colors: operations,
    read: (span) => span.getQuantile(getSelectedQuantile(), "request_duration_seconds", "op"),
  },
  {
    title: "Latency by stage", format: seconds, axis: makeLogAxis,
    read: (span) => span.getQuantile(getSelectedQuantile(), "stage_duration_seconds", "stage"),
  },
  { title: "Errors by status", format: perSecond, read: (span) => span.getRate("requests_total", "status", isError) },
  {
    title: "Traffic", format: bandwidth,
    read: (span) => ({
      received: span.getRate("received_bytes_total").all,
      sent: span.getRate("sent_bytes_total").all,
    }),
  },
  {
    title: "Queues and batches", format: count,
    read: (span) => ({
      ...prefixKeys("jobs at worker", span.averageGauge("queue_depth", "worker")),
      "active requests": span.averageGauge("active_requests").all,
      "mean batch": span.getMean("batch_size").all,
    }),
  },
  {
    title: "Arithmetic while kernels run", format: makeFormatter("FLOP/s", SI_PREFIXES), axis: makeLogAxis,
    colors: operations,
    read: (span) => span.getKernelRate("kernel_flops_total"),
  },
  {
    title: "Bandwidth while kernels run", format: bandwidth, axis: makeLogAxis, colors: operations,
    read: (span) => span.getKernelRate("kernel_bytes_total"),
  },
  {
    title: "Memory", format: bytes, axis: makeBinaryAxis,
    read: (span) => ({
      tensors: span.after.getGauge("resident_bytes", "kind").tensor,
      caches: span.after.getGauge("resident_bytes", "kind").cache,
      "request bodies": span.averageGauge("queued_bytes").all,
    }),
  },
  ...[
    ["GPU utilization", percent, "gpu_utilization_ratio"],
    ["GPU memory", bytes, "gpu_memory_used_bytes", makeBinaryAxis],
    ["GPU power", makeFormatter("W"), "gpu_power_watts"],
  ].map(([title, format, name, axis]) => ({
    title, format, axis, optional: true, read: ({ after }) => prefixKeys("GPU", after.getGauge(name, "gpu")),
  })),
].map((panel) => ({ ...panel, plot: new Plot(panel), readings: new WeakMap() }));

/** Each function takes a reader of the worker's gauges, and the worker's entry in /v1/info. */
const COLUMNS = {
  State: (gauge) => (gauge("worker_up") ? "ready" : "down"),
  Device: (_, info) => info?.device ?? "–",
  Process: (_, info) => info?.pid ?? "–",
  Restarts: (_, info) => info?.restarts ?? "–",
  Jobs: (gauge) => count(gauge("queue_depth")),
  "Tensors and caches": (gauge) => count(gauge("resident_names")),
  Resident: (gauge) => `${bytes(gauge("resident_bytes"))} of ${bytes(gauge("resident_limit_bytes"))}`,
};

let polls = [];
let info = null;
/** /v1/info counts as a request, so the page asks for it only when something has changed. */
let infoIsStale = true;
/** The API key, which is never stored outside this variable. */
let key = "";

function getIntervalEndingAt(i) {
  return new Interval(polls.slice(Math.max(i - SMOOTHING_POLLS, 0), i + 1), byId("op").value);
}

function render() {
  if (!polls.length) return;
  const latest = polls.at(-1);
  const span = getIntervalEndingAt(polls.length - 1);
  const figure = ([name, read]) =>
    createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, read(span)));
  byId("figures").replaceChildren(...Object.entries(FIGURES).map(figure));

  const windowSeconds = SPANS_S.find((length) => length >= latest.time - polls[0].time);
  for (const { plot, read, readings, optional } of PLOTS) {
    polls.forEach((totals, i) => readings.has(totals) || readings.set(totals, read(getIntervalEndingAt(i))));
    const points = polls.map((totals) => ({ age: latest.time - totals.time, values: readings.get(totals) }));
    plot.figure.hidden = optional && points.every(({ values }) => !Object.keys(values).length);
    plot.setPoints(points, windowSeconds);
  }

  const listed = [...byId("op").options].map(({ value }) => value);
  const unlisted = [...latest.sumCells("requests_total", "op").keys()].filter((op) => !listed.includes(op));
  byId("op").append(...unlisted.map((op) => new Option(op)));
  renderWorkers(latest);
}

function renderWorkers(totals) {
  const row = ([workerIndex, up]) => {
    const gauge = (name) => totals.getGauge(name, "worker")[workerIndex];
    const cells = [workerIndex, ...Object.values(COLUMNS).map((read) => read(gauge, info?.workers[workerIndex]))];
    return createElement("tr", { className: up ? "" : "bad" }, ...cells.map((cell) => createElement("td", {}, cell)));
  };
  document.querySelector("tbody").replaceChildren(...Object.entries(totals.getGauge("worker_up", "worker")).map(row));
  byId("version").textContent = info?.version ?? "";
}

function fetchWithTimeout(path, headers) {
  return fetch(path, { headers, signal: AbortSignal.timeout(5 * POLL_MS) });
}

/** The plots need no key, as /metrics needs none. */
async function fetchInfo() {
  infoIsStale = false;
  // A header holds bytes, and the service reads a key's as UTF-8.
  const encodedKey = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetchWithTimeout("v1/info", encodedKey ? { Authorization: `Bearer ${encodedKey}` } : {});
  info = response.ok ? await response.json() : null;
  byId("unlock").hidden = response.status !== 401;
  byId("key-error").textContent = encodedKey && "That is not a key of this service.";
}

async function pollMetrics() {
  try {
    if (infoIsStale) await fetchInfo();
    const totals = new Totals(await (await fetchWithTimeout("dashboard/totals")).json());
    const last = polls.at(-1) ?? totals;
    const restarted = totals.requests < last.requests || totals.time < last.time;
    infoIsStale ||= restarted || totals.workers !== last.workers;
    polls = [...(restarted ? [] : polls), totals].filter(({ time }) => totals.time - time <= SPANS_S.at(-1));
    Object.assign(byId("status"), { textContent: "Live", className: "" });
  } catch {
    infoIsStale = true;
    Object.assign(byId("status"), { textContent: "No answer from the service; still trying", className: "bad" });
  }
  setTimeout(pollMetrics, POLL_MS);
  render();
}

byId("plots").append(...PLOTS.map(({ plot }) => plot.figure));
const columnNames = ["Worker", ...Object.keys(COLUMNS)];
document.querySelector("thead tr").append(...columnNames.map((name) => createElement("th", {}, name)));
byId("op").onchange = byId("quantile").onchange = () => {
  for (const panel of PLOTS) panel.readings = new WeakMap();
  render();
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  infoIsStale = true;
  event.target.reset();
};
window.onresize = render;
pollMetrics();
