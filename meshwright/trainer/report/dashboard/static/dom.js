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
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function table(headers, rows) {
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, element("thead", {}, line("th", headers)), element("tbody", {}, rows.map((row) => line("td", row))));
}

const orBlank = (format) => (value) => (typeof value === "number" ? format(value) : "");
const formats = {
  loss: orBlank((value) => value.toFixed(4)),
  whole: orBlank((value) => Math.round(value).toLocaleString("en")),
  percent: orBlank((value) => `${(100 * value).toFixed(1)}%`),
  bytes: orBlank((value) => (value < 2 ** 30 ? `${Math.round(value / 2 ** 20)} MiB` : `${(value / 2 ** 30).toFixed(2)} GiB`)),
  tiny: orBlank((value) => value.toExponential(1)),
  mesh: (mesh) => (mesh ? `${mesh.dp} × ${mesh.mp} × ${mesh.pp}` : ""),
};
