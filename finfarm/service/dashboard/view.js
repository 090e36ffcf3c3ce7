// The pieces of a page.

import { query } from "./api.js";
import { fill, h } from "./dom.js";
import { place } from "./format.js";

export const address = (page, parameters) => `#${page}?${query(parameters)}`;
export const link = (page, parameters, ...children) => h("a", { href: address(page, parameters) }, children);
export const card = (title, ...children) => h("section", { key: title }, h("h2", {}, title), children);
export const pair = (...cards) => h("div", { className: "pair", key: "pair" }, cards);
export const row = (...children) => h("div", { className: "row" }, children);
export const note = (...children) => h("p", {}, children);
export const small = (...children) => h("small", {}, children);
export const code = (text) => h("code", {}, text);
export const state = (name) => h("span", { className: `state ${name}` }, name.replace("_", " "));
export const field = (label, properties) => h("label", {}, label, h("input", properties));
export const wide = (label, input) => h("label", { className: "wide" }, label, input);
export const check = (label, name) => h("label", { className: "check" }, h("input", { name, type: "checkbox", value: "true" }), label);
export const heading = (title, ...badges) => h("h1", {}, h("span", {}, title), " ", badges);

/** Go to a page, and load it again if it is the one that is shown. */
export function go(page, parameters) {
  if (location.hash === address(page, parameters)) dispatchEvent(new Event("hashchange"));
  else location.hash = address(page, parameters);
}

/** A drop-down list, whose first entry is called `blank` and means none. */
export function choice(label, name, blank, options, chosen = "") {
  const entries = [...new Set(["", ...options, chosen])].map((value) => h("option", { value, selected: value === chosen }, value || blank));
  return h("label", {}, label, h("select", { name, ariaLabel: label }, entries));
}

/**
 * `columns` maps each heading to the function that gives an item's cell. Where there is little room, each row
 * becomes a block with the first cell on top, unless the table is `compact`.
 */
export function table(items, columns, { empty = "None.", compact = false } = {}) {
  if (!items.length) return note(empty);
  const line = (item) => {
    const cells = Object.entries(columns).map(([label, cell]) => h("td", { label }, cell(item)));
    return h("tr", { key: cells[0].querySelector("a")?.hash }, cells);
  };
  const headings = Object.keys(columns).map((name) => h("th", {}, name));
  return h("table", { className: compact ? "" : "stacks" }, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, items.map(line)));
}

/** A cell whose text may wrap. */
export const prose = (...children) => h("div", { className: "prose" }, children);

/** A list of [value, what it is]. Entries with no value are left out. */
export function figures(entries) {
  const known = entries.filter((entry) => entry?.[0] != null);
  return h("div", { className: "figures" }, known.map(([value, name]) => h("div", {}, h("b", {}, value), name)));
}

export function bar(share, colour = "accent") {
  const filled = h("div", { className: colour });
  filled.style.width = `${100 * share}%`;
  return h("div", { className: "bar" }, filled);
}

/** Each error with its place, and the line that it is about. */
export const errorList = (errors) =>
  errors.map(({ where, message, quote }) =>
    h("div", { className: "error" }, place(where) && h("b", {}, `${place(where)}: `), message, quote && h("pre", {}, quote)),
  );

export const explained = (error) => (error.errors ? errorList(error.errors) : error.message);

/** A form that ignores a second submit while `submit` has its values, and shows why that failed. */
export function form(submit, ...children) {
  const alert = h("div", { role: "alert" });
  const node = h("form", {}, children, alert);
  const button = node.querySelector("button:not([type=button])");
  node.dataset.key = button.textContent;
  node.onsubmit = async (event) => {
    event.preventDefault();
    if (button.disabled || button.ariaBusy) return;
    button.ariaBusy = "true"; // disabling it would take its focus
    fill(alert);
    try {
      await submit(Object.fromEntries(new FormData(node)));
    } catch (error) {
      fill(alert, explained(error));
    }
    button.ariaBusy = null;
  };
  return node;
}

/** A button that changes something, so is disabled for the read token. */
export const action = (label, { mayWrite }) => [
  h("button", { disabled: !mayWrite }, label),
  !mayWrite && small("This token may only read. ", link("token", {}, "Use another")),
];

/** Rows of the perf-db or find-db, as a list for each problem, device and campaign. */
export const byTuning = (rows) => [
  ...Map.groupBy(rows, ({ key, device, campaign }) => JSON.stringify([key, device, campaign])).values(),
];

export const problemAddress = ({ command, device: { arch, num_cu } }) => address("problem", { problem: command, arch, num_cu });

/** A problem in words, with its key second. */
export function problemLink(entry, ...more) {
  const { key, command, description } = entry;
  return prose(h("a", { href: problemAddress(entry) }, description || command), key && small(code(key)), more);
}
