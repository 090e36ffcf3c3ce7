// A job's page: its progress and errors, and what it has measured or built.

import { json, request, watch } from "./api.js";
import { h } from "./dom.js";
import { doing } from "./farm.js";
import { amount, device, done, moment, parameters, place, plural, progress, ratio, reason, time } from "./format.js";
import { purpose, title } from "./jobs.js";
import { action, bar, card, code, errorList, form, heading, link, note, problemLink, prose, row, small, state, table } from "./view.js";
import { workload } from "./workload.js";

const pageSize = ({ kind }) => (kind === "tune" ? 1000 : 50); // a compiled problem may have hundreds of objects

export async function job(visit, { id, after = 0 }) {
  const path = `v1/jobs/${encodeURIComponent(id)}`;
  const busy = async () => (await json("v1/workers")).workers.filter(({ task }) => task?.jobs.includes(id));
  const ask = async () => ({
    summary: await json(path, { limit: 0 }),
    workers: (await busy()).map(({ id, device, task }) => ({ id, device, task })), // without what each heartbeat changes
  });
  await watch(visit, ask, async ({ summary, workers }) => {
    const job = await json(path, { after, limit: pageSize(summary), unfinished: true });
    const measured = job.results.filter((result) => result.source === "measured"); // a Fin job's others are predictions
    visit.show(
      head(job, path, visit),
      workers.length > 0 && card("Running now", table(workers, { Problem: doing, Worker: (worker) => prose(worker.id) })),
      pager(job, Number(after)),
      job.errors.length > 0 && card("Errors", errorList(job.errors)),
      workload(measured.filter((result) => result.best)),
      measured.length > 0 && card("Problems", results(measured)),
      job.compilations.length > 0 && card("Code objects", job.compilations.map((each) => built(each, job.compilations.length <= 5))),
      job.unfinished.length > 0 && card(job.finished_at ? "Not done" : "To do", unfinished(job.unfinished)),
    );
    return !job.finished_at;
  });
}

function head(job, path, visit) {
  const open = !job.finished_at;
  const skipped = Object.entries(job.skipped).map(([name, calls]) => `${name} (${calls} ${plural(calls, "call")})`);
  const cancel = () => request(path, {}, { method: "DELETE" });
  return h(
    "div",
    { key: "head" },
    heading(title(job), state(job.state)),
    note(`${purpose(job)} · ${progress(job.progress)} · submitted ${moment(job.created_at)} · `, code(job.id)),
    job.state !== "failed" && reason(job) && h("p", { className: "notice" }, reason(job)),
    skipped.length > 0 && note(`Skipped, as finfarm has no such operation: ${skipped.join(", ")}.`),
    open && bar(done(job.progress) / job.progress.total),
    open && form(cancel, row(action("Cancel", visit))),
    job.kind === "fin" && ["succeeded", "failed"].includes(job.state) &&
      form(() => download(`${path}/fin`), h("button", {}, "Download Fin's output")),
  );
}

async function download(path) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  h("a", { href, download: "fin-output.json" }).click();
  URL.revokeObjectURL(href);
}

function pager(job, after) {
  const [{ id, progress: { total } }, size] = [job, pageSize(job)];
  return total > size && row(
    `This page covers problems ${after + 1} to ${Math.min(after + size, total)}.`,
    after > 0 && link("job", { id, after: Math.max(after - size, 0) }, "← Previous"),
    after + size < total && link("job", { id, after: after + size }, "Next →"),
  );
}

function results(all) {
  const vendor = ({ baseline, best }) =>
    baseline && (baseline.time_ms ? [time(baseline.time_ms), best && ` (${ratio(baseline.time_ms / best.time_ms)})`] : state(baseline.verdict));
  return table(all, {
    Problem: (result) => problemLink(result, result.notes.map((text) => small(text))),
    Winner: ({ best }) => (best ? h("b", {}, best.solver) : state("failed")),
    Time: ({ best }) => time(best?.time_ms),
    Floor: (result) => time(result.floor_ms),
    ...(all.some((result) => result.baseline) && { Vendor: vendor }),
    Calls: (result) => result.count,
  });
}

function built(compilation, open) {
  const uses = compilation.kernels.flatMap((owner) => owner.objects.flatMap((object) => object.kernels.map((use) => ({ owner, object, use }))));
  const objects = compilation.kernels.flatMap((owner) => owner.objects).length;
  const spilling = uses.filter(({ use }) => use.spill_bytes > 0).length;
  const failed = compilation.kernels.filter((owner) => owner.error);
  const columns = {
    Solver: ({ owner }) => prose(h("b", {}, owner.solver), small(code(parameters(owner)))),
    Kernel: ({ use }) => code(use.kernel),
    Registers: ({ use }) => use.registers,
    Spills: ({ use }) => (use.spill_bytes ? h("span", { className: "bad" }, amount(use.spill_bytes, "B")) : "none"),
    "Static shared memory": ({ use }) => amount(use.shared_bytes, "B"),
    Object: ({ object }) => [code(object.sha256.slice(0, 8)), ` ${amount(object.size, "B")}`],
  };
  const counts = `${objects} ${plural(objects, "object")} for ${device(compilation.device)}${spilling ? `; ${spilling} with spills` : ""}`;
  return h(
    "details",
    { open, key: compilation.key },
    h("summary", {}, h("b", {}, compilation.description), small(counts, " · ", code(compilation.key))),
    table(uses, columns),
    errorList(failed.map((owner) => ({ where: owner.solver, message: "it did not compile", quote: owner.error }))),
  );
}

function unfinished(items) {
  return table(items, {
    Problem: ({ description, key }) => prose(description, key && small(code(key))),
    State: (item) => state(item.state),
    From: ({ where }) => place(where),
  });
}
