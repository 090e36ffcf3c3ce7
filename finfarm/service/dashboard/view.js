// The pieces of a page. Strings only ever become text nodes or attribute values, never markup.

import { query } from "./api.js";

/** Nested lists are flattened, and the null or false of a condition is left out. */
const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

export const fill = (node, ...children) => node.replaceChildren(...present(children));

export function h(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  fill(node, children);
  return node;
}

export const address = (page, parameters) => `#${page}?${query(parameters)}`;
export const link = (page, parameters, ...children) => h("a", { href: address(page, parameters) }, children);
export const card = (title, ...children) => h("section", {}, h("h2", {}, title), children);
export const pair = (...cards) => h("div", { className: "pair" }, cards);
export const row = (...children) => h("div", { className: "row" }, children);
export const note = (...children) => h("p", {}, children);
export const code = (text) => h("code", {}, text);
export const state = (name) => h("span", { className: `state ${name}` }, name.replace("_", " "));
export const field = (label, properties) => h("label", {}, label, h("input", properties));
export const wide = (label, input) => h("label", { className: "wide" }, label, input);

/** `columns` maps each heading to the function that gives an item's cell. */
export function table(items, columns, empty = "None.") {
  if (!items.length) return note(empty);
  const cells = (item) => Object.values(columns).map((cell) => h("td", {}, cell(item) ?? "–"));
  const headings = Object.keys(columns).map((name) => h("th", {}, name));
  return h("table", {}, h("tr", {}, headings), items.map((item) => h("tr", {}, cells(item))));
}

export function figures(values) {
  const known = Object.entries(values).filter(([, value]) => value != null);
  return h("section", { className: "figures" }, known.map(([name, value]) => h("div", {}, h("b", {}, value), name)));
}

export function bar(share, colour = "accent") {
  const filled = h("div", { className: colour });
  filled.style.width = `${100 * share}%`;
  return h("div", { className: "bar" }, filled);
}

/** A form that is locked while `submit` has its values, and shows why that failed. */
export function form(submit, ...children) {
  const alert = h("p", { role: "alert" });
  const node = h("form", {}, children, alert);
  node.onsubmit = async (event) => {
    event.preventDefault();
    const button = node.querySelector("button");
    if (button.disabled) return;
    button.disabled = true;
    fill(alert);
    try {
      await submit(Object.fromEntries(new FormData(node)));
    } catch (error) {
      fill(alert, error.message);
    }
    button.disabled = false;
  };
  return node;
}

export const digits = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });
export const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
export const plural = (count, noun) => (count === 1 ? noun : `${noun}s`);
export const moment = (text) => new Date(text).toLocaleString();
export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
export const device = ({ name, arch, num_cu }) => `${name ?? arch} (${name ? `${arch}, ` : ""}${num_cu} CUs)`;

/** Rows of the perf-db or find-db, as a list for each problem, device and campaign. */
export const byTuning = (rows) => [
  ...Map.groupBy(rows, ({ key, device, campaign }) => JSON.stringify([key, device, campaign])).values(),
];

export function time(ms) {
  if (ms == null) return null;
  return ms < 1 ? `${digits(ms * 1000)} µs` : `${digits(ms)} ms`;
}

export function parameters({ params }) {
  return code(typeof params === "string" ? params : Object.entries(params).map((each) => each.join("=")).join(" "));
}

export function problemLink({ key, command, device: { arch, num_cu } }) {
  const target = address("problem", { problem: command, arch, num_cu });
  return h("a", { href: target, title: command, className: key ? "key" : "" }, code(key ?? command));
}
