"use strict";
// One run from the inside: its mesh, its pipeline timeline, and what its passes changed.

const MOST = { dp: 4, mp: 4, pp: 16, shards: 4 };
const ROLES = { forward: "forward", backward: "backward", weight: "weight gradients", other: "rate and optimizer" };
const upTo = (count) => Array.from({ length: count }, (_, index) => index);
const total = (numbers) => numbers.reduce((a, b) => a + b, 0);
const percent = (share) => `${100 * share}%`;
const card = (title, note, ...body) => element("section", { className: "card" }, element("h2", {}, title, " ", hint(`· ${note}`)), ...body);

function ranges(numbers) {
  const runs = [];
  for (const number of numbers) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
}

function shardBar(label, start, size, whole, title) {
  const part = element("i", { style: { left: percent(start / whole), width: percent(size / whole) } });
  return element("div", { className: "shard", title }, element("span", { className: "mono" }, label), element("div", { className: "track" }, part));
}

// One bar for each distinct way of splitting, named after the first parameter that is split so.
function shardsOf(plan, { dp, mp, pp }) {
  const bars = new Map();
  const held = Object.entries(plan.parameters).filter(([, parameter]) => parameter.stages.includes(pp));
  for (const [name, { dim, sizes }] of held.filter(([, parameter]) => parameter.sizes)) {
    const [start, label] = [total(sizes.slice(0, mp)), name.replace(/^.*?\.\d+\./, "").replace(/\.weight$/, "")];
    const title = `${name}: entries ${start} to ${start + sizes[mp] - 1} of ${total(sizes)}, on dim ${dim}`;
    if (!bars.has(`${sizes}`)) bars.set(`${sizes}`, shardBar(`${label} ${sizes[mp]}`, start, sizes[mp], total(sizes), title));
  }
  const sharding = Math.max(0, ...held.map(([, parameter]) => parameter.sharding));
  const split = ["", "moments", "+ gradients", "all state"][sharding];
  return [
    shardBar("batch", dp, 1, plan.mesh.dp, `part ${dp + 1} of ${plan.mesh.dp} of each batch`),
    sharding ? shardBar(split, dp, 1, plan.mesh.dp, `sharding stage ${sharding}`) : null,
    ...[...bars.values()].slice(0, MOST.shards),
  ];
}

function meshCard(plan) {
  const { mesh } = plan;
  const [dps, mps, pps] = ["dp", "mp", "pp"].map((axis) => upTo(Math.min(mesh[axis], MOST[axis])));
  const rankBox = (at) => {
    const rank = (at.pp * mesh.dp + at.dp) * mesh.mp + at.mp;
    const { layers } = plan.stages[at.pp];
    const heading = element("div", {}, element("b", {}, `rank ${rank}`), layers.length ? `layer${layers.length > 1 ? "s" : ""} ${ranges(layers)}` : "no layer");
    return element("div", { className: "rank" }, heading, shardsOf(plan, at), hint(`${formats.whole(plan.parameters_per_rank[rank])} parameters`));
  };
  const axis = (text) => element("div", { className: "axis" }, text);
  const cells = pps.flatMap((pp) => [axis(`stage ${pp}`), ...dps.map((dp) => element("div", { className: "replica" }, mps.map((mp) => rankBox({ dp, mp, pp }))))]);
  const columns = { gridTemplateColumns: `56px repeat(${dps.length}, minmax(min-content, ${mps.length * 320}px))` };
  const shown = dps.length * mps.length * pps.length;
  const note = `dp × mp × pp = ${formats.mesh(mesh)} on ${plan.device}; a bar is the rank's part of the whole`;
  const grid = element("div", { className: "mesh", style: columns }, axis(""), dps.map((dp) => axis(`dp ${dp}`)), cells);
  return card("Device mesh", shown < plan.parameters_per_rank.length ? `${note}; the first ${shown} ranks` : note, grid);
}

function lanes(stages, describe) {
  const length = Math.max(...stages.map((spans) => spans.at(-1)?.[2] ?? 0));
  return stages.slice(0, MOST.pp).map((spans, stage) => {
    const boxes = spans.filter(([, start, end]) => end > start).map(([task, start, end]) => {
      const [, role = "other", microBatch = ""] = task.match(/^(\w+)_\d+\((\d+)\)$/) ?? [];
      const style = { left: percent(start / length), width: percent((end - start) / length), background: `var(--${role})` };
      return element("i", { style, title: task + describe(end - start) }, (end - start) / length > 0.015 ? microBatch : "");
    });
    return element("div", { className: "lane" }, `stage ${stage}`, element("div", { className: "track" }, boxes));
  });
}

function timelineCard(plan, measured) {
  const milliseconds = (seconds) => `${(1000 * seconds).toFixed(1)} ms`;
  const planned = [element("h3", {}, `Planned, with equal stages and free communication: ${formats.percent(plan.bubble)} idle`), ...lanes(plan.stages.map((stage) => stage.timeline), () => "")];
  const actual = measured
    ? [element("h3", {}, `Measured at step ${measured.step}: ${milliseconds(measured.seconds)}, ${formats.percent(measured.bubble)} idle`), ...lanes(measured.stages, (seconds) => `: ${milliseconds(seconds)}`)]
    : [element("h3", {}, "Not measured yet")];
  const legend = Object.entries(ROLES).flatMap(([role, text]) => [swatch(`var(--${role})`), text]);
  const body = element("div", { className: "pair" }, element("div", { id: "planned" }, planned), element("div", { id: "measured" }, actual));
  return card("Pipeline", `${plan.schedule}, ${plan.micro_batches} × ${plan.micro_batch_size} samples a rank`, body, element("p", { className: "legend" }, legend));
}

function predictionCard({ plan: { predicted }, timeline, tokens_per_s: speed, peak_memory_bytes: peak }) {
  const seconds = orBlank((value) => (value < 1 ? `${(1000 * value).toFixed(1)} ms` : `${value.toFixed(2)} s`));
  const parts = Object.entries(predicted.memory).map(([kind, size]) => `${kind} ${formats.bytes(size)}`);
  const rows = [
    ["Step", seconds(predicted.step_seconds), seconds(timeline?.seconds)],
    ["Tokens a second", formats.whole(predicted.tokens_per_s), formats.whole(speed)],
    ["Peak memory", [formats.bytes(predicted.peak_bytes), " ", hint(`of tensors: ${parts.join(", ")}`)], formats.bytes(peak)],
  ];
  return card("Prediction", `for cluster=${predicted.cluster}; a CPU's measured memory is its whole process`, table(["", "predicted", "measured"], rows));
}

function passesCard(plan) {
  const rows = plan.pass_history.map(({ name, type, options, changes, notes }) => {
    const counts = Object.entries(changes).map(([op, [before, after]]) => element("span", { className: "change mono" }, `${op} ${before} → ${after}`));
    const changed = [...counts, ...notes.map((note) => element("div", { className: "hint" }, note))];
    const settings = Object.entries(options).map(([key, value]) => element("div", { className: "mono" }, `${key}=${JSON.stringify(value)}`));
    return [element("b", {}, name), hint(type), settings, changed.length ? changed : hint("nothing on this layout")];
  });
  return card("Passes", "in order, with op counts before and after", rows.length ? table(["pass", "type", "options", "changes"], rows) : hint("None."));
}

function showInside(runs, focus, onFocus) {
  const planned = runs.filter((run) => run.plan?.stages);
  const run = planned.find(({ id }) => id === focus) ?? planned[0];
  const shown = JSON.stringify([run?.id, run?.plan.digest, run?.timeline?.step, planned.map(({ id }) => id)]);
  if (byId("inside").dataset.shown === shown) return;
  byId("inside").dataset.shown = shown;
  if (!run) return byId("inside").replaceChildren();
  const options = planned.map(({ id, name }) => element("option", { value: id, selected: id === run.id }, name));
  const chooser = element("select", { ariaLabel: "Run to look inside", onchange: (event) => onFocus(event.target.value) }, options);
  const heading = element("div", { className: "bar" }, element("h2", {}, swatch(run.colour), `Inside ${run.name}`), planned.length > 1 ? chooser : null);
  byId("inside").replaceChildren(heading, meshCard(run.plan), timelineCard(run.plan, run.timeline), ...(run.plan.predicted ? [predictionCard(run)] : []), passesCard(run.plan));
}
