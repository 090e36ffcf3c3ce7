// Shows the page that the address's fragment names, such as #job?id=….

import { json, once } from "./api.js";
import { fill, h, update } from "./dom.js";
import { farm } from "./farm.js";
import { find } from "./find.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { problem } from "./problem.js";
import { explained, form, go, heading, note, row, wide } from "./view.js";

const PAGES = new Map(Object.entries({ jobs, job, find, problem, farm }));
const SECTIONS = { job: "jobs", problem: "find" }; // the menu's entry for a page that has none
const [main, status] = ["main", "[role=status]"].map((selector) => document.querySelector(selector));
let current = new AbortController();

/** The handle that a page gets for one visit. Once that has ended, its late answers change nothing. */
function begin() {
  current.abort();
  const { signal } = (current = new AbortController());
  let typingIn = document.activeElement.name;
  fill(main);
  fill(status);
  return {
    signal,
    warn: (text) => signal.aborted || update(status, text),
    show(...children) {
      if (signal.aborted) return;
      update(main, children);
      document.title = `${main.querySelector("h1 span").textContent} · finfarm`;
      if (typingIn) document.getElementsByName(typingIn)[0]?.focus();
      typingIn = null;
    },
  };
}

function askForToken(visit, then, refused) {
  const keep = ({ token }) => {
    sessionStorage.setItem("token", token.trim());
    then();
  };
  const input = h("input", { name: "token", type: "password", autocomplete: "off", pattern: "[ -~]*" });
  visit.show(
    heading("Token"),
    h(
      "section",
      { key: "token" },
      refused && h("div", { role: "alert" }, sessionStorage.getItem("token") ? "That token is wrong." : "This server needs a token."),
      note("The server's FINFARM_TOKEN or FINFARM_READ_TOKEN. It is kept until this tab is closed."),
      form(keep, row(wide("Token", input), h("button", {}, "Use it"))),
    ),
  );
}

async function open() {
  const visit = begin();
  const [, given, search] = location.hash.match(/^#?([^?]*)(.*)/);
  const name = given === "token" || PAGES.has(given) ? given : "jobs";
  for (const entry of document.querySelectorAll("nav a")) entry.ariaCurrent = entry.hash === `#${SECTIONS[name] ?? name}` ? "page" : null;
  if (name === "token") return askForToken(visit, () => go("jobs", {}));
  try {
    await once(visit, () => json("v1/access"), (access) => (visit.mayWrite = access.may_write));
    if (!visit.signal.aborted) await PAGES.get(name)(visit, Object.fromEntries(new URLSearchParams(search)));
  } catch (error) {
    if (visit.signal.aborted) return;
    if (error.status === 401) return askForToken(visit, open, true);
    if (!main.querySelector("h1")) visit.show(heading("Error"));
    main.append(h("section", {}, h("div", { role: "alert" }, explained(error)), row(h("button", { onclick: open }, "Try again"))));
  }
}

addEventListener("hashchange", open);
open();
