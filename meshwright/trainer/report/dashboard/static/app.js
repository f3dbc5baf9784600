"use strict";
// The table of runs, what is picked, and keeping both current.

const POLL_MS = 1000;
const saved = byId("saved") && JSON.parse(byId("saved").textContent); // in a report, all of the data
const state = { runs: [], details: new Map(), picked: new Map(), focus: null, sort: { key: "modified", rising: false }, touched: false, drawn: {} };

const COLUMNS = [
  { key: "name", title: "Run", className: "name", cell: nameCell },
  { key: "command", title: "Command" },
  { key: "status", title: "Status", cell: (run) => pill(run.status) },
  { key: "mesh", title: "dp × mp × pp", format: formats.mesh, value: (run) => run.mesh && formats.mesh(run.mesh) },
  { key: "step", title: "Step", className: "number", cell: (run) => [run.step, run.step && run.steps].map(formats.whole).filter(Boolean).join(" / ") },
  { key: "loss", title: "Loss", className: "number", format: formats.loss },
  { key: "val_loss", title: "Validation", className: "number", format: formats.loss },
  { key: "tokens_per_s", title: "Tokens/s", className: "number", format: formats.whole },
  { key: "mfu", title: "MFU", className: "number", format: formats.percent },
  { key: "peak_memory_bytes", title: "Peak memory", className: "number", format: formats.bytes },
];

function nameCell(run) {
  const colour = state.picked.get(run.id);
  const box = element("input", { type: "checkbox", checked: Boolean(colour), ariaLabel: `Show ${run.name}`, style: { accentColor: colour ?? "" } });
  return [box, " ", run.name, run.error ? element("small", {}, String(run.error).split("\n")[0]) : null];
}

function sorted(runs) {
  const { key, rising } = state.sort;
  const value = COLUMNS.find((column) => column.key === key)?.value ?? ((run) => run[key]);
  const order = (a, b) => (typeof a === "number" ? a - b : String(a).localeCompare(String(b), "en", { numeric: true }));
  const missing = (run) => value(run) === null || value(run) === undefined;
  return [...runs].sort((a, b) => missing(a) - missing(b) || (missing(a) ? 0 : order(value(a), value(b)) * (rising ? 1 : -1)));
}

// Redrawing what has not changed would reset scrolling, focus and text selection.
function whenChanged(name, content, draw) {
  const now = JSON.stringify(content);
  if (state.drawn[name] !== now) draw();
  state.drawn[name] = now;
}

function showTable() {
  const filter = byId("filter").value.toLowerCase();
  const runs = sorted(state.runs.filter((run) => `${run.name} ${run.status} ${run.command}`.toLowerCase().includes(filter)));
  byId("empty").hidden = state.runs.length > 0;
  byId("count").textContent = state.runs.length ? `${state.picked.size} of ${state.runs.length} picked; click a row to overlay it` : "";
  whenChanged("table", [runs.map((run) => [run.id, run.version, run.status]), state.sort, [...state.picked]], () => {
    const headers = COLUMNS.map(({ key, title, className = "" }) => {
      const ariaSort = state.sort.key === key ? (state.sort.rising ? "ascending" : "descending") : "none";
      return element("th", { className, ariaSort }, element("button", { onclick: () => sortBy(key) }, title));
    });
    const rows = runs.map((run) => {
      const cells = COLUMNS.map(({ key, className = "", cell, format = String }) => element("td", { className }, cell ? cell(run) : format(run[key])));
      return element("tr", { className: state.picked.has(run.id) ? "picked" : "", onclick: () => toggle(run.id) }, cells);
    });
    byId("runs").replaceChildren(element("thead", {}, element("tr", {}, headers)), element("tbody", {}, rows));
  });
}

function showPicked() {
  const runs = [...state.picked].filter(([id]) => state.details.has(id)).map(([id, colour]) => ({ ...state.details.get(id), colour }));
  whenChanged("curves", runs.map((run) => [run.id, run.version, run.colour]), () => {
    showCurves(runs);
    showComparisons(runs);
  });
  whenChanged("config", runs.map((run) => [run.id, run.config, run.colour]), () => showConfigDifferences(runs));
  showInside(runs, state.focus, (id) => {
    state.focus = id;
    showPicked();
  });
}

function sortBy(key) {
  state.sort = { key, rising: state.sort.key === key ? !state.sort.rising : true };
  showTable();
}

function pick(id) {
  const used = [...state.picked.values()];
  state.picked.set(id, COLOURS.find((colour) => !used.includes(colour)) ?? COLOURS[used.length % COLOURS.length]);
}

function toggle(id) {
  state.touched = true;
  if (!state.picked.delete(id)) pick((state.focus = id));
  showTable();
  loadPicked().then(showPicked, showOffline);
}

const getJson = async (url) => (await fetch(url)).json();

const chartsLoaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

async function loadPicked() {
  const stale = state.runs.filter((run) => state.picked.has(run.id) && state.details.get(run.id)?.version !== run.version);
  const query = new URLSearchParams(stale.map((run) => ["id", run.id]));
  const details = saved || !stale.length ? stale : await getJson(`/api/details?${query}`);
  await chartsLoaded;
  for (const detail of details) state.details.set(detail.id, detail);
}

async function refresh() {
  const { title, runs } = saved || (await getJson("/api/runs"));
  state.runs = runs;
  byId("title").textContent = title;
  document.title = `${title} · Meshwright`;
  for (const id of state.picked.keys()) if (!runs.some((run) => run.id === id)) state.picked.delete(id);
  if (!state.touched && !state.picked.size) {
    const worthShowing = sorted(runs).filter((run) => run.mesh || run.step || run.id === ".");
    for (const run of worthShowing.slice(0, saved ? COLOURS.length : 1)) pick(run.id);
  }
  showTable();
  await loadPicked();
  showPicked();
  byId("connection").replaceChildren(pill(saved ? "report" : "live"));
}

function showOffline(error) {
  if (!(error instanceof TypeError && /fetch|load/i.test(error.message))) console.error(error);
  byId("connection").replaceChildren(pill("offline"));
}

async function poll() {
  await refresh().catch(showOffline);
  if (!saved) setTimeout(poll, POLL_MS);
}

byId("filter").addEventListener("input", showTable);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  state.drawn = {};
  showPicked();
});
poll();
