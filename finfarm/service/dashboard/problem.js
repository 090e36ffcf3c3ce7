// A problem's page: who won on each device, by how much, and what became of the other solvers.

import { json, once, watch } from "./api.js";
import { h } from "./dom.js";
import { amount, device, parameters, percent, plural, ratio, time } from "./format.js";
import { colour, plot } from "./plot.js";
import { bar, byTuning, card, choice, code, errorList, figures, form, go, heading, note, pair, prose, row, small, state, table } from "./view.js";

export async function problem(visit, { problem, arch, num_cu }) {
  const filter = { problem, arch, num_cu };
  const searching = async () => {
    const { workers } = await json("v1/workers");
    return workers.some(({ task, device }) => task?.command === problem && device?.arch === arch);
  };
  let archs, surveys;
  const fixed = () => Promise.all([json("v1/targets"), report("v1/applicability", filter)]);
  await once(visit, fixed, ([{ targets }, { results }]) => ([archs, surveys] = [targets.map((each) => each.arch), results]));
  const ask = async () => ({ live: await searching(), rows: await tried(filter), found: await report("v1/find", filter) });
  await watch(visit, ask, ({ live, rows, found }) => {
    const directions = [...Map.groupBy([...found.results, ...surveys, ...rows], ({ key }) => key).values()].map(([first]) => first);
    const part = ({ key, command, description }) => {
      const own = (list) => list.filter((each) => each.key === key);
      return h(
        "div",
        { key },
        heading(description, live && state("running")),
        note(code(key), small(code(command))),
        byTuning(own(rows)).map((same) => tuning(same, found.results.find((result) => isOf(result, same)))),
        own(found.results).filter((result) => result.source !== "measured").map(unmeasured),
        own(surveys).map(declined),
      );
    };
    const another = form((values) => go("problem", { problem, ...values }), row(choice("Arch", "arch", "choose", archs, arch), h("button", { className: "plain" }, "Show")));
    visit.show(
      directions.length ? directions.map(part) : [heading("Problem"), note(code(problem))],
      found.errors.length > 0 && card("No prediction", errorList(found.errors)),
      card(arch ? "On another arch" : "Choose an arch", another),
    );
    return live;
  });
}

/** A refusal is given as a report's errors, since stored rows are shown even if their operation is not installed. */
async function report(path, filter) {
  try {
    return await json(path, filter);
  } catch (error) {
    if (error.status !== 422) throw error;
    return { results: [], errors: error.errors };
  }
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

function unmeasured({ source, device: where, notes, candidates }) {
  const columns = {
    Solver: (each) => h("b", {}, each.solver),
    ...(source === "imported" && { Time: (each) => time(each.time_ms) }),
    Parameters: (each) => prose(code(parameters(each))),
  };
  return card(
    `${source === "imported" ? "Imported" : "Predicted"} for ${device(where)}`,
    note(state(source), " finfarm has no current measurement of this problem on this device."),
    table(candidates, columns),
    notes.map((text) => small(text)),
  );
}

function declined({ device: where, solvers }) {
  const byReason = Map.groupBy(solvers.filter((each) => each.reason), (each) => each.reason);
  const columns = {
    Solvers: ([, same]) => prose(same.map((each) => h("div", {}, h("b", {}, each.solver)))),
    Why: ([reason]) => prose(reason),
  };
  return card(`Solvers that declined on ${where.arch}`, table([...byReason], columns));
}

/** `answer` is what `find` says of this tuning, if it is the one that is served. */
function tuning(rows, answer = {}) {
  const { floor_ms: floor, baseline, imported } = answer;
  const leaders = rows.filter((each) => each.rank !== null).sort((a, b) => a.rank - b.rank);
  const failed = rows.filter((each) => each.verdict !== "ok");
  const vendor = baseline && { ...baseline, solver: baseline.library, params: "", style: "warm" };
  const others = [
    vendor,
    imported && { ...imported, solver: `${imported.solver} (imported)`, style: "warm" },
    floor && { solver: "The floor", time_ms: floor, style: "dim" },
  ];
  const settings = { Solver: (each) => each.solver, Parameters: (each) => prose(code(parameters(each))) };
  const reasons = {
    Solver: (each) => prose(each.solver, small(code(parameters(each)))),
    Verdict: (each) => state(each.verdict),
    Why: (each) => prose(h("pre", {}, each.evidence)),
  };
  const timed = [...leaders, ...others].filter((each) => each?.time_ms);
  const untimed = vendor && !vendor.time_ms ? [vendor, ...failed] : failed;
  return [
    winner(rows, leaders, answer),
    pair(card("Solvers", ranking(timed)), card("The search", search(rows))),
    card("Each solver's best parameters", table(leaders, settings)),
    untimed.length > 0 && card("Failed or pruned", table(untimed, reasons)),
  ];
}

function winner(rows, leaders, { floor_ms: floor, baseline, imported, flops, bytes, candidates, notes = [] }) {
  const [{ campaign, device: where }] = rows;
  const place = `${device(where)}${campaign && ` in ${campaign}`}`;
  const [best, second] = candidates ?? leaders.filter((each) => !each.stale);
  if (!best) {
    const why = leaders.length ? "The kernels have changed since they were timed. Tune it again." : "No candidate has passed verification.";
    return card(`No winner on ${place}`, note(why));
  }
  const against = (other, name) => other?.time_ms && [ratio(other.time_ms / best.time_ms), `the speed of ${name}`];
  const tied = second && second.time_ms - best.time_ms < best.spread_ms + second.spread_ms;
  return card(
    `The winner on ${place}`,
    figures([
      [best.solver, `the fastest of ${rows.length} ${plural(rows.length, "candidate")}`],
      [time(best.time_ms), "per call"],
      against(second, `the runner-up, ${second?.solver}`),
      against(baseline, `the vendor, ${baseline?.library}`),
      against(imported, `the imported ${imported?.solver}`),
      floor && [percent(floor / best.time_ms), "of the speed at the floor"],
    ]),
    tied && note("The lead over the runner-up is within the spread of the timings."),
    notes.map((text) => small(text)),
    !second && note("No other solver has a verified kernel."),
    floor && note(
      `The floor, ${time(floor)}, is the time to move ${amount(bytes, "B")} at the device's measured copy rate`,
      flops > 0 && `, or to do ${amount(flops, "FLOP")} at its peak rate, whichever is longer`,
      ".",
      !baseline && " The vendor's library was not timed.",
    ),
  );
}

function ranking(entries) {
  entries.sort((a, b) => a.time_ms - b.time_ms);
  const columns = {
    Solver: (each) => [each.solver, each.stale && [" ", state("stale")]],
    Time: (each) => [time(each.time_ms), each.spread_ms > 0 && small(`spread ${time(each.spread_ms)}`)],
    Speed: (each) => bar(entries[0].time_ms / each.time_ms, each.style),
  };
  return table(entries, columns, { compact: true });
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
    const title = `${each.solver}, ${time(each.time_ms)}\n${parameters(each)}`;
    dots.push({ point, title, style: colour(solvers.indexOf(each.solver)) });
    if (points.length) points.push([index + 1, best]);
    best = Math.min(best, point[1]);
    points.push([index + 1, best]);
  }
  return plot({ xLabel: "candidate", yLabel: unit, linear: true, lines: [{ points, style: "dim" }], dots, legend: solvers });
}
