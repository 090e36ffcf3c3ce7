// The first page: the form that starts a job, and the list of jobs.

import { json, watch } from "./api.js";
import { h, update } from "./dom.js";
import { done, moment, progress, reason } from "./format.js";
import { starter } from "./start.js";
import { bar, card, choice, form, go, heading, link, prose, row, small, state, table, wide } from "./view.js";

const PAGE = 50;
const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];

export const title = (job) => job.name ?? job.description ?? `Job ${job.id}`;
export const purpose = ({ kind, archs }) =>
  [{ tune: "Tune", compile: "Compile", fin: "Fin job" }[kind], archs.join(", ")].filter(Boolean).join(" for ");

const COLUMNS = {
  Job: (job) =>
    prose(
      link("job", { id: job.id }, title(job)),
      job.name && small(job.description),
      small(purpose(job), job.priority !== 0 && `, priority ${job.priority}`, ` · ${job.id.slice(0, 8)}`),
    ),
  State: (job) => state(job.state),
  Progress: (job) => prose(progress(job.progress), !job.finished_at && bar(done(job.progress) / job.progress.total), small(reason(job))),
  Submitted: (job) => moment(job.created_at),
};

/** `pages` holds the `after` of each page up to this one, so that Newer can go back. */
export async function jobs(visit, { q = "", state: wanted = "", pages = "" }) {
  const [list, filter, cursors] = [h("div", {}), { q, state: wanted }, pages.split(",").filter(Boolean)];
  const search = form(
    (values) => go("jobs", values),
    row(
      wide("Name, problem, arch or id", h("input", { name: "q", value: q })),
      choice("State", "state", "any", STATES, wanted),
      h("button", { name: "filter", className: "plain" }, "Filter"),
    ),
  );
  const browsing = q || wanted || pages;
  visit.show(heading("Jobs"), !browsing && card("Start a job", starter(visit)), card("All jobs", search, list));
  const ask = () => json("v1/jobs", { ...filter, after: cursors.at(-1), limit: PAGE });
  await watch(visit, ask, ({ jobs, next }) =>
    update(
      list,
      table(jobs, COLUMNS, { empty: browsing ? "No job matches." : "There is none yet." }),
      row(
        cursors.length > 0 && link("jobs", { ...filter, pages: cursors.slice(0, -1).join() }, "← Newer"),
        next !== null && link("jobs", { ...filter, pages: [...cursors, next].join() }, "Older →"),
      ),
    ),
  );
}
