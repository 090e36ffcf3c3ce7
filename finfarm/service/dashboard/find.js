// Searching the find-db.

import { json } from "./api.js";
import { address, byTuning, card, device, field, fill, form, h, link, parameters, problemLink, row, state, table, time, wide } from "./view.js";

export async function find(root, { problem = "", arch = "", solver = "", after }) {
  const search = form(
    (filter) => (location.hash = address("find", filter)),
    row(
      wide("A key or a driver command", h("input", { name: "problem", value: problem })),
      field("Arch", { name: "arch", value: arch }),
      field("Solver", { name: "solver", value: solver }),
      h("button", {}, "Search"),
    ),
  );
  fill(root, card("Search the find-db", search));
  const filter = { problem, arch: arch.trim(), solver: solver.trim() };
  const { rows, next } = await json("v1/find-db", { ...filter, after });
  const ranked = byTuning(rows).flatMap((same) => same.sort((a, b) => a.rank - b.rank));
  const columns = {
    Problem: problemLink,
    Device: (each) => device(each.device),
    Rank: (each) => each.rank,
    Solver: (each) => [each.solver, each.stale && [" ", state("stale")]],
    Time: (each) => time(each.time_ms),
    Parameters: parameters,
  };
  root.append(
    card(
      "Each solver's best",
      table(ranked, columns, "Nothing that was measured matches."),
      problem && !rows.length && row(link("problem", { problem, arch: filter.arch }, "See what is predicted")),
      next !== null && row(link("find", { ...filter, after: next }, "Next")),
    ),
  );
}
