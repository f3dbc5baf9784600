"use strict";
// The table of runs. Rows and cells stay in place, so that a refresh loses no click, focus or selected text.

const stepText = (run) => [run.step, run.step && run.steps].map(formats.whole).filter(Boolean).join(" / ");
const figure = (key, title, format) => ({ key, title, className: "number", text: (run) => format(run[key]) });
const COLUMNS = [
  { key: "name", title: "Run", className: "name", text: (run) => [run.name, run.error], cell: nameCell },
  { key: "command", title: "Command", text: (run) => run.command },
  { key: "status", title: "Status", text: (run) => run.status, cell: pill },
  { key: "mesh", title: "Layout", text: (run) => formats.mesh(run.mesh) + (run.engine === "deepspeed" ? " on DeepSpeed" : ""), value: (run) => run.mesh && formats.mesh(run.mesh) },
  { key: "step", title: "Step", className: "number", text: stepText },
  { key: "loss", title: "Loss", className: "number", text: (run) => formats.loss(run.loss) || (run.step ? "not finite" : "") },
  figure("val_loss", "Validation", formats.loss),
  figure("tokens_per_s", "Tokens/s", formats.whole),
  figure("mfu", "MFU", formats.percent),
  figure("peak_memory_bytes", "Peak memory", formats.bytes),
  { ...figure("digest", "Digest", orBlank(String)), optional: true },
];

function nameCell([name, error]) {
  const box = element("input", { type: "checkbox", ariaLabel: `Show ${name}` });
  return element("div", {}, box, " ", name, error ? element("small", {}, String(error).split("\n")[0]) : null);
}

function sorted(runs, { key, rising }) {
  const value = COLUMNS.find((column) => column.key === key)?.value ?? ((run) => run[key]);
  const order = (a, b) => (typeof a === "number" ? a - b : String(a).localeCompare(String(b), "en", { numeric: true }));
  const missing = (run) => value(run) === null || value(run) === undefined;
  return [...runs].sort((a, b) => missing(a) - missing(b) || (missing(a) ? 0 : order(value(a), value(b)) * (rising ? 1 : -1)));
}

// Every word must be found. KEY=VALUE asks for a setting whose key ends so.
function passesFilter(run, filter) {
  const settings = Object.entries(run.config ?? {}).map((pair) => pair.map((text) => text.toLowerCase()));
  const text = [run.name, run.status, run.command, ...settings.map(([, value]) => value)].join(" ").toLowerCase();
  return filter.toLowerCase().split(/\s+/).every((word) => {
    const [wantedKey, wanted] = word.split(/=(.*)/);
    const isSame = (value) => value === wanted || !wanted || Number(value) === Number(wanted);
    return text.includes(word) || (wanted !== undefined && settings.some(([key, value]) => `.${key}`.endsWith(`.${wantedKey}`) && isSame(value)));
  });
}

function buildTable(onSort) {
  const headers = COLUMNS.map(({ key, title, className = "" }) => element("th", { className }, element("button", { onclick: () => onSort(key) }, title)));
  byId("runs").append(element("thead", {}, element("tr", {}, headers)), element("tbody"));
}

function newRow(id, onToggle) {
  const onclick = (event) => (event.target.type === "checkbox" || !event.currentTarget.contains(getSelection().anchorNode) || getSelection().isCollapsed) && onToggle(id);
  return element("tr", { runId: id, onclick }, COLUMNS.map(({ className = "" }) => element("td", { className })));
}

function showRows(runs, { sort, picked }, onToggle) {
  const [headers, body] = [byId("runs").rows[0].cells, byId("runs").tBodies[0]];
  const rows = new Map([...body.rows].map((row) => [row.runId, row]));
  const wanted = new Set(runs.map(({ id }) => id));
  for (const [id, row] of rows) if (!wanted.has(id)) row.remove();
  COLUMNS.forEach(({ key, optional }, at) => {
    headers[at].ariaSort = sort.key === key ? (sort.rising ? "ascending" : "descending") : "none";
    headers[at].hidden = Boolean(optional) && runs.every((run) => typeof run[key] !== "number");
  });
  runs.forEach((run, place) => {
    const row = rows.get(run.id) ?? newRow(run.id, onToggle);
    COLUMNS.forEach(({ text, cell = String }, at) => {
      row.cells[at].hidden = headers[at].hidden;
      whenChanged(row.cells[at], text(run), (target) => target.replaceChildren(cell(text(run))));
    });
    row.className = picked.has(run.id) ? "picked" : "";
    Object.assign(row.querySelector("input"), { checked: picked.has(run.id) }).style.accentColor = picked.get(run.id) ?? "";
    if (body.rows[place] !== row) body.insertBefore(row, body.rows[place] ?? null);
  });
}
