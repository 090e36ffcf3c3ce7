// A problem's page: for each device and campaign, the ranking, the search, and the failures.

import { json, watch } from "./api.js";
import { colour, plot } from "./plot.js";
import { bar, byTuning, card, code, device, digits, figures, fill, h, note, pair, parameters, percent, plural, state, table, time } from "./view.js";

export async function problem(root, { problem, arch, num_cu }, signal) {
  const filter = { problem, arch, num_cu };
  const searching = async () => {
    const { workers } = await json("v1/workers");
    return workers.some(({ task, device }) => task?.command === problem && device?.arch === arch);
  };
  const ask = async () => ({ live: await searching(), rows: await tried(filter), found: await json("v1/find", filter) });
  await watch(signal, ask, ({ live, rows, found }) => {
    fill(
      root,
      h("h1", {}, (rows[0] ?? found.results[0])?.key ?? "Problem", " ", live && state("running")),
      note(code(problem)),
      found.errors.map((error) => h("p", { role: "alert" }, error.message)),
      found.results.filter((result) => result.source !== "measured").map(unmeasured),
      byTuning(rows).map((own) => tuning(own, found.results.find((result) => isOf(result, own)))),
    );
    return live;
  });
}

async function tried(filter) {
  const rows = [];
  for (let after = 0; after !== null; ) {
    const page = await json("v1/perf-db", { ...filter, after, limit: 1000 });
    rows.push(...page.rows);
    after = page.next;
  }
  return rows;
}

/** `find` answers from one model and campaign, and its floor and vendor's time hold for that alone. */
const isOf = ({ key, device, best }, rows) =>
  rows.some((each) => each.key === key && each.device.name === device.name && each.time_ms === best?.time_ms);

function unmeasured({ source, notes, candidates }) {
  const columns = { Solver: (each) => each.solver, Parameters: parameters };
  return card(["Not measured: ", state(source)], notes.map((text) => note(text)), table(candidates, columns));
}

function tuning(rows, { floor_ms: floor, baseline } = {}) {
  const leaders = rows.filter((each) => each.rank !== null).sort((a, b) => a.rank - b.rank);
  const best = leaders.find((each) => !each.stale)?.time_ms;
  const failed = rows.filter((each) => each.verdict !== "ok");
  const vendor = baseline && { ...baseline, solver: baseline.library, params: "", style: "warm" };
  const bound = floor && { solver: "The floor", time_ms: floor, params: "", style: "dim" };
  const [{ campaign, device: where }] = rows;
  const reasons = {
    Solver: (each) => each.solver,
    Verdict: (each) => state(each.verdict),
    Why: (each) => h("pre", {}, each.evidence),
    Parameters: parameters,
  };
  return [
    figures({
      [`${plural(rows.length, "candidate")} tried on ${device(where)}${campaign && ` in ${campaign}`}`]: rows.length,
      "the best": time(best),
      "of the speed at the floor": best && floor && percent(floor / best),
      "the vendor's speed": best && vendor?.time_ms && `${digits(vendor.time_ms / best)}×`,
    }),
    pair(card("Solvers", ranking([bound, ...leaders, vendor].filter((each) => each?.time_ms))), card("The search", search(rows))),
    card("The best parameters", table(leaders, { Solver: (each) => each.solver, Parameters: parameters })),
    card("Failed or pruned", table(vendor && !vendor.time_ms ? [vendor, ...failed] : failed, reasons)),
  ];
}

function ranking(entries) {
  entries.sort((a, b) => a.time_ms - b.time_ms);
  return table(entries, {
    Solver: (each) => [each.solver, each.stale && [" ", state("stale")]],
    Time: (each) => time(each.time_ms),
    Spread: (each) => time(each.spread_ms),
    Speed: (each) => bar(entries[0].time_ms / each.time_ms, each.style),
  });
}

/** Each verified candidate in the order of trial, and the best so far. */
function search(rows) {
  const solvers = [...new Set(rows.filter((each) => each.time_ms).map((each) => each.solver))];
  if (!solvers.length) return note("No candidate has passed.");
  const [unit, scale] = rows.some((each) => each.time_ms && each.time_ms < 1) ? ["µs", 1000] : ["ms", 1];
  const dots = [];
  const points = [];
  let best = Infinity;
  for (const [index, each] of rows.entries()) {
    if (!each.time_ms) continue;
    const point = [index + 1, scale * each.time_ms];
    const title = `${each.solver}, ${time(each.time_ms)}\n${parameters(each).textContent}`;
    dots.push({ point, title, style: colour(solvers.indexOf(each.solver)) });
    if (points.length) points.push([index + 1, best]);
    best = Math.min(best, point[1]);
    points.push([index + 1, best]);
  }
  return plot({ xLabel: "candidate", yLabel: unit, linear: true, lines: [{ points, style: "dim" }], dots, legend: solvers });
}
