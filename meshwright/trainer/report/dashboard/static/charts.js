"use strict";
// The views that overlay the picked runs: curves, comparisons and config differences.

const COLOURS = ["#4263eb", "#f08c00", "#0ca678", "#e64980", "#7950f2", "#15aabf", "#a9852b", "#fa5252", "#74b816", "#868e96"];
const EXACT = 1e-10; // where no difference at all is drawn, as a log axis has no zero
const CHARTS = [
  { key: "loss", title: "Loss", note: "dots are validation", large: true },
  { key: "tokens_per_s", title: "Tokens a second", axis: { rangemode: "tozero" } },
  { key: "peak_memory_bytes", title: "Peak memory, MiB", scale: 2 ** -20, axis: { rangemode: "tozero" } },
  { key: "grad_norm", title: "Gradient norm" },
  { key: "lr", title: "Learning rate", axis: { rangemode: "tozero", exponentformat: "e" } },
  { key: "loss_difference", title: "Loss minus the baseline's", optional: true, axis: { exponentformat: "e" } },
];

// Plotly reads a subset of HTML in labels.
const plain = (text) => String(text).replace(/[&<>]/g, (mark) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[mark]);

function plot(target, traces, axis = {}) {
  const grid = { gridcolor: themed("line"), zeroline: false, automargin: true };
  const layout = {
    margin: { l: 8, r: 8, t: 6, b: 8 },
    font: { family: "system-ui, sans-serif", size: 11, color: themed("soft") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: themed("card"), namelength: 48 },
    uirevision: "keep the zoom while the data grows",
    xaxis: grid,
    yaxis: { ...grid, ...axis },
  };
  Plotly.react(target, traces, layout, { displayModeBar: false, responsive: true });
}

function line(name, colour, x, y, more = {}) {
  const mode = x.length < 30 ? "lines+markers" : "lines";
  return { name: plain(name), x, y, mode, line: { color: colour, width: 1.6 }, marker: { color: colour, size: 4 }, ...more };
}

function plotBox(parent, id, className, ...heading) {
  if (!byId(id)) parent.append(element("div", { className }, ...heading, element("div", { id, className: "plot" })));
  return byId(id);
}

function showCurves(runs) {
  const drawn = runs.filter((run) => run.curves.loss.x.length);
  byId("charts").hidden = !drawn.length;
  for (const { key, title, note, large, optional, scale = 1, axis } of drawn.length ? CHARTS : []) {
    const heading = element("h2", {}, title, " ", note && hint(`· ${note}`));
    const target = plotBox(byId("charts"), `chart-${key}`, large ? "card large" : "card", heading);
    const traces = drawn.map(({ name, colour, curves }) => line(name, colour, curves[key].x, curves[key].y.map((y) => y * scale)));
    for (const { name, colour, curves } of key === "loss" ? drawn : []) {
      const dots = { mode: "markers", marker: { color: colour, size: 9, line: { color: themed("card"), width: 1.5 } } };
      if (curves.val_loss.x.length) traces.push(line(`${name} (validation)`, colour, curves.val_loss.x, curves.val_loss.y, dots));
    }
    target.parentElement.hidden = Boolean(optional) && traces.every((trace) => !trace.x.length);
    if (!target.parentElement.hidden) plot(target, traces, axis);
  }
}

function describeVerdict({ label, matches, finding, worst_tensor: worst, drift, weight_difference: weights, tolerance, divergence: where, colour }) {
  const facts = [];
  if (worst) {
    const size = typeof worst.difference === "number" ? `differs by ${formats.tiny(worst.difference)} (limit ${formats.tiny(worst.limit)})` : "is not finite";
    facts.push(`the worst tensor is the ${worst.kind} of ${worst.tensor}, which ${size}`);
  }
  if (typeof drift?.weights === "number") facts.push(`running freely, the final weights drift by ${formats.tiny(drift.weights)}`);
  if (!drift && typeof weights === "number") facts.push(`final weights differ by ${formats.tiny(weights)} (limit ${formats.tiny(tolerance.weights)})`);
  if (where?.tensor) facts.push(`first parts at step ${where.step}, in ${where.tensor}`);
  if (where?.cause) facts.push(`caused by the pass ${where.cause}`);
  return element("p", {}, swatch(colour), label, " ", pill(finding ?? (matches ? "match" : "mismatch")), " ", hint(facts.join("; ")));
}

function showComparisons(runs) {
  const verdicts = runs.flatMap((run) =>
    (run.comparison?.runs ?? []).map((each, index) => ({ ...each, colour: COLOURS[(COLOURS.indexOf(run.colour) + index) % COLOURS.length] })),
  );
  byId("comparison").hidden = !verdicts.length;
  if (!verdicts.length) return;
  byId("verdicts").replaceChildren(...verdicts.map(describeVerdict));
  for (const [key, title] of [["loss", "Loss"], ["grad_norm", "Gradient norm"]]) {
    const target = plotBox(byId("differences"), `difference-${key}`, "", element("h3", {}, `${title}, relative. The dashed line is the limit.`));
    const traces = verdicts.flatMap(({ label, colour, differences, tolerance }) => {
      const steps = differences.map((row) => row.step);
      const gaps = differences.map((row) => (typeof row[key] === "number" ? Math.max(row[key], EXACT) : null));
      const dashed = { mode: "lines", line: { color: themed("bad"), width: 1, dash: "dash" } };
      return [line(label, colour, steps, gaps), line("limit", colour, steps, steps.map(() => tolerance[key]), dashed)];
    });
    plot(target, traces, { type: "log", exponentformat: "e", dtick: 1 });
  }
}

function showConfigDifferences(picked) {
  const runs = picked.filter((run) => Object.keys(run.config).length);
  byId("config").hidden = runs.length < 2;
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.config)))].sort();
  const differing = keys.filter((key) => key !== "run.dir" && new Set(runs.map((run) => run.config[key])).size > 1);
  const rows = differing.map((key) => [element("code", {}, key), ...runs.map((run) => run.config[key] ?? hint("unset"))]);
  const body = rows.length ? table(["key", ...runs.map((run) => [swatch(run.colour), run.name])], rows) : hint("None.");
  byId("config").replaceChildren(element("h2", {}, "Config differences"), element("div", { className: "scroll" }, body));
}
