// A job's page: its progress, where its workload's time goes, and the roofline.

import { json, request, watch } from "./api.js";
import { doing } from "./farm.js";
import { done, tally } from "./jobs.js";
import { colour, plot } from "./plot.js";
import {
  bar, card, code, device, digits, figures, fill, form, h, link, note, pair, percent, plural, problemLink, row, state,
  sum, table, time,
} from "./view.js";

const PAGE = 1000; // problems
const LARGEST = 10;

const spent = (result) => result.count * result.best.time_ms;
const precision = ({ key }) => key.match(/FP32|INT8/)?.[0] ?? "FP16, BF16"; // those that share a peak rate

export async function job(root, { id, after = 0 }, signal) {
  const path = `v1/jobs/${encodeURIComponent(id)}`;
  const busy = async () => (await json("v1/workers")).workers.filter(({ task }) => task?.jobs.includes(id));
  const ask = async () => ({
    summary: await json(path, { limit: 0 }),
    workers: (await busy()).map(({ id, device, task }) => ({ id, device, task })), // a heartbeat is no news
  });
  await watch(signal, ask, async ({ workers }) => {
    const job = await json(path, { after, limit: PAGE });
    const open = !job.finished_at;
    const cancel = () => request(path, {}, { method: "DELETE" });
    fill(
      root,
      h("h1", {}, job.name ?? `Job ${job.id}`, " ", state(job.state)),
      note(job.name && `Job ${job.id}: `, tally(job.progress), job.waiting && `; ${job.waiting}`),
      open && h("progress", { max: job.progress.total, value: done(job.progress) }),
      open && form(cancel, h("button", {}, "Cancel")),
      job.kind === "fin" && ["succeeded", "failed"].includes(job.state) &&
        form(() => download(`${path}/fin`), h("button", {}, "Download Fin's output")),
      workers.length > 0 && card("Running now", table(workers, { Problem: doing, Worker: (worker) => code(worker.id) })),
      pager(job, Number(after)),
      job.errors.length > 0 &&
        card("Errors", table(job.errors, { Where: (error) => error.where, Why: (error) => h("pre", {}, error.message) })),
      workload(job.results.filter((result) => result.source === "measured" && result.best)),
      job.results.length > 0 && card("Problems", results(job.results)),
    );
    return open;
  });
}

async function download(path) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  h("a", { href, download: "fin-output.json" }).click();
  URL.revokeObjectURL(href);
}

function pager({ id, progress: { total } }, after) {
  return total > PAGE && row(
    `All that follows is of problems ${after + 1} to ${Math.min(after + PAGE, total)}.`,
    after > 0 && link("job", { id, after: Math.max(after - PAGE, 0) }, "Previous"),
    after + PAGE < total && link("job", { id, after: after + PAGE }, "Next"),
  );
}

function workload(timed) {
  if (!timed.length) return null;
  const total = sum(timed, spent);
  const calls = sum(timed, (result) => result.count);
  const floored = timed.filter((result) => result.floor_ms);
  const compared = timed.filter((result) => result.baseline?.time_ms);
  const against = (some, ms) => sum(some, (result) => result.count * ms(result)) / sum(some, spent);
  const largest = timed.toSorted((a, b) => spent(b) - spent(a)).slice(0, LARGEST);
  const shares = {
    Problem: problemLink,
    Share: (result) => percent(spent(result) / total),
    "": (result) => bar(spent(result) / spent(largest[0])),
  };
  return [
    figures({
      [`${plural(timed.length, "problem")} timed on ${[...new Set(timed.map((result) => device(result.device)))].join(", ")}`]: timed.length,
      [plural(calls, "call")]: calls,
      "in all": time(total),
      "of the speed at the floor": floored.length ? percent(against(floored, (result) => result.floor_ms)) : null,
      [`the vendor's speed, on ${compared.length} of them`]:
        compared.length ? `${digits(against(compared, (result) => result.baseline.time_ms))}×` : null,
    }),
    pair(card("Where the time goes", table(largest, shares)), floored.length > 0 && card("Roofline", roofline(floored, total))),
  ];
}

/** At its floor a problem lies on the roof, so the floors give the roof over the intensities that occur. */
function roofline(floored, total) {
  const devices = new Set(floored.map((result) => device(result.device)));
  const roofs = Map.groupBy(floored, (result) => precision(result) + (devices.size > 1 ? ` on ${device(result.device)}` : ""));
  const at = (result, ms) => [result.flops / result.bytes, result.flops / ms / 1e9];
  const lines = [];
  const dots = [];
  for (const [index, group] of [...roofs.values()].entries()) {
    const roof = group.map((result) => at(result, result.floor_ms));
    const peak = Math.max(...roof.map(([, rate]) => rate));
    const bandwidth = Math.max(...roof.map(([intensity, rate]) => rate / intensity));
    const points = [...roof, [peak / bandwidth, peak]].sort((a, b) => a[0] - b[0]);
    const [[least, height], [most]] = [points[0], points.at(-1)];
    const mark = [least / 1.05, least * 1.05].map((intensity) => [intensity, height]); // one intensity makes no line
    lines.push({ style: colour(index), points: most / least < 1.05 ? mark : points });
    for (const result of group) {
      const point = at(result, result.best.time_ms);
      const title = `${result.key}\n${result.best.solver}, ${time(result.best.time_ms)}`;
      const radius = 2.5 + 9 * Math.sqrt(spent(result) / total);
      lines.push({ style: `stem ${colour(index)}`, points: [point, at(result, result.floor_ms)] });
      dots.push({ point, title, radius, style: colour(index), href: problemLink(result).hash });
    }
  }
  return [
    plot({ xLabel: "FLOP a byte", yLabel: "TFLOP/s", lines, dots, legend: [...roofs.keys()] }),
    floored.some((result) => result.best.time_ms < result.floor_ms) &&
      note("The roof counts a direct convolution's arithmetic. Winograd does less, so it can pass the roof."),
  ];
}

function results(all) {
  return table(all, {
    Problem: (result) => [problemLink(result), result.notes.map((text) => note(code(text)))],
    Calls: (result) => result.count,
    Solver: ({ best, source }) => best && [best.solver, source !== "measured" && [" ", state(source)]],
    Time: ({ best }) => time(best?.time_ms),
    Floor: (result) => time(result.floor_ms),
    Vendor: ({ baseline }) => baseline && (time(baseline.time_ms) ?? state(baseline.verdict)),
  });
}
