// Searching the find-db.

import { json, once } from "./api.js";
import { fill, h } from "./dom.js";
import { device, parameters, time } from "./format.js";
import { byTuning, card, choice, form, go, heading, link, problemLink, prose, row, small, state, table, wide } from "./view.js";

export async function find(visit, { problem, q = problem ?? "", arch = "", solver = "", after, before }) {
  const found = h("div", {});
  const offered = async () => ({ ...(await json("v1/targets")), ...(await json("v1/solvers")) });
  await once(visit, offered, ({ targets, solvers }) => {
    const search = form(
      (filter) => go("find", filter),
      row(
        wide("Words, part of a key, or a command", h("input", { name: "q", value: q, placeholder: "14x14 fp16 forward" })),
        choice("Arch", "arch", "any", targets.map((each) => each.arch), arch),
        choice("Solver", "solver", "any", solvers.map((each) => each.name).sort(), solver),
        h("button", { name: "search" }, "Search"),
      ),
    );
    visit.show(heading(q ? `Find-db: ${q}` : "Find-db"), h("section", {}, search), found);
  });
  const filter = { q: q.trim(), arch, solver };
  await once(visit, () => json("v1/find-db", { ...filter, after, before }), (page) => fill(found, results(page, filter)));
}

function results({ rows, previous, next }, filter) {
  const ranked = byTuning(rows).map((same) => same.toSorted((a, b) => a.rank - b.rank));
  const columns = {
    Problem: ([first]) => problemLink(first, small(device(first.device), first.campaign && `, in ${first.campaign}`)),
    "Each solver's best": (same) => prose(h("div", { className: "ranking" }, same.map(entry))),
  };
  const isProblem = /\s-|\d[-x]\d+[-x]\d+[-x]\d/.test(filter.q); // a command or a key
  return card(
    "Measured problems",
    table(ranked, columns, { empty: "Nothing that was measured matches." }),
    isProblem && !rows.length && row(link("problem", { problem: filter.q, arch: filter.arch }, "See what is predicted")),
    row(
      previous !== null && link("find", { ...filter, before: previous }, "← Previous"),
      next !== null && link("find", { ...filter, after: next }, "Next →"),
    ),
  );
}

function entry(each) {
  const tag = each.rank === 1 ? "b" : "span";
  return [
    h(tag, { title: parameters(each) }, `${each.rank}. ${each.solver}`, each.stale && [" ", state("stale")]),
    h(tag, {}, time(each.time_ms)),
  ];
}
