// Shows the page that the address's fragment names, such as #job?id=….

import { Refusal } from "./api.js";
import { farm } from "./farm.js";
import { find } from "./find.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { problem } from "./problem.js";
import { card, fill, form, h, note, row, wide } from "./view.js";

const PAGES = new Map(Object.entries({ jobs, job, find, problem, farm, token }));
let visit = new AbortController();

function token(root) {
  const keep = ({ token }) => {
    sessionStorage.setItem("token", token.trim());
    if (location.hash === "#token") location.hash = "jobs";
    else open();
  };
  const input = h("input", { name: "token", type: "password", autocomplete: "off", pattern: "[ -~]*" });
  const hint = note("The server's FINFARM_TOKEN or FINFARM_READ_TOKEN. It is kept until this tab is closed.");
  fill(root, card("Access", hint, form(keep, row(wide("Token", input), h("button", {}, "Use it")))));
}

async function open() {
  visit.abort();
  visit = new AbortController();
  const [, name, search] = location.hash.match(/^#?([^?]*)(.*)/);
  const root = h("div"); // its own, so that a late answer cannot draw over the next page
  fill(document.querySelector("main"), root);
  try {
    await (PAGES.get(name) ?? jobs)(root, Object.fromEntries(new URLSearchParams(search)), visit.signal);
  } catch (error) {
    if (error instanceof Refusal && error.status === 401) token(root);
    else root.append(h("button", { onclick: open }, "Try again"));
    root.prepend(h("p", { role: "alert" }, error.message));
  }
}

addEventListener("hashchange", open);
open();
