"use strict";
// Building elements and formatting numbers. Strings only ever become text nodes, so users' text stays text.

function element(tag, { style = {}, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  made.append(...children.flat().filter((child) => child !== null && child !== undefined));
  return made;
}

const byId = (id) => document.getElementById(id);
const hint = (text) => element("span", { className: "hint" }, text);
const pill = (text) => element("span", { className: `pill ${text}` }, text);
const swatch = (colour) => element("span", { className: "swatch", style: { background: colour } });
const card = (title, note, ...body) => element("section", { className: "card" }, element("h2", {}, title, " ", hint(`· ${note}`)), ...body);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function table(headers, rows) {
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const whole = element("table", {}, element("thead", {}, line("th", headers)), element("tbody", {}, rows.map((row) => line("td", row))));
  return element("div", { className: "wide" }, whole);
}

const orBlank = (format) => (value) => (typeof value === "number" ? format(value) : "");
const formats = {
  loss: orBlank((value) => value.toFixed(4)),
  whole: orBlank((value) => Math.round(value).toLocaleString("en")),
  percent: orBlank((value) => `${(100 * value).toFixed(1)}%`),
  bytes: orBlank((value) => {
    const power = Math.max(0, Math.min(3, Math.floor(Math.log2(value) / 10)));
    return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
  }),
  seconds: orBlank((value) => (value < 1 ? `${(1000 * value).toFixed(1)} ms` : `${value.toFixed(2)} s`)),
  tiny: orBlank((value) => value.toExponential(1)),
  mesh: (mesh) => Object.entries(mesh ?? {}).filter(([, size]) => size > 1).map(([axis, size]) => `${axis} ${size}`).join(" · ") || (mesh ? "one device" : ""),
};

// Redrawing what has not changed would reset scrolling, focus and selected text.
function whenChanged(target, content, draw) {
  const now = JSON.stringify(content);
  if (target.drawn !== now) draw(target);
  target.drawn = now;
}

function copyable(text) {
  const shown = element("code", {}, text);
  const copy = () => {
    getSelection().selectAllChildren(shown);
    navigator.clipboard?.writeText(text).catch(() => {}); // where that is denied, it is at least selected
  };
  return element("div", { className: "command" }, shown, element("button", { onclick: copy }, "Copy"));
}
