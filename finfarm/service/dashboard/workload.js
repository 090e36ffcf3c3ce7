// Where a job's time goes, and its roofline.

import { h } from "./dom.js";
import { device, percent, plural, ratio, time } from "./format.js";
import { colour, plot } from "./plot.js";
import { bar, card, figures, note, pair, problemAddress, prose, table } from "./view.js";

const LARGEST = 6;

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const spent = (result) => result.count * result.best.time_ms;
const precision = ({ key }) => key.match(/TF32/)?.[0] ?? key.match(/FP32|INT8/)?.[0] ?? "FP16, BF16"; // by peak rate

export function workload(timed) {
  if (!timed.length) return null;
  const total = sum(timed, spent);
  const calls = sum(timed, (result) => result.count);
  const floored = timed.filter((result) => result.floor_ms);
  const plotted = floored.filter((result) => result.flops); // a user's operation need not count its arithmetic
  const compared = timed.filter((result) => result.baseline?.time_ms);
  const against = (some, ms) => sum(some, (result) => result.count * ms(result)) / sum(some, spent);
  const largest = timed.toSorted((a, b) => spent(b) - spent(a)).slice(0, LARGEST);
  const devices = [...new Set(timed.map((result) => device(result.device)))].join(", ");
  const shares = {
    Problem: (result) => prose(h("a", { href: problemAddress(result), title: result.key }, result.description || result.key)),
    Share: (result) => h("div", {}, percent(spent(result) / total), bar(spent(result) / spent(largest[0]))),
  };
  const totals = figures([
    [timed.length, `${plural(timed.length, "problem")} timed on ${devices}`],
    [calls, plural(calls, "call")],
    [time(total), "in all"],
    floored.length > 0 && [percent(against(floored, (result) => result.floor_ms)), "of the speed at the floor"],
    compared.length > 0 && [ratio(against(compared, (result) => result.baseline.time_ms)), `the vendor's speed, on ${compared.length} of them`],
  ]);
  return [
    h("section", { key: "totals" }, totals),
    pair(
      card("Where the time goes", table(largest, shares, { compact: true })),
      plotted.length > 0 && card("Roofline", roofline(plotted, total)),
    ),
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
      const title = `${result.description || result.key}\n${result.best.solver}, ${time(result.best.time_ms)}`;
      const radius = 2.5 + 9 * Math.sqrt(spent(result) / total);
      lines.push({ style: `stem ${colour(index)}`, points: [point, at(result, result.floor_ms)] });
      dots.push({ point, title, radius, style: colour(index), href: problemAddress(result) });
    }
  }
  return [
    plot({ xLabel: "FLOP per byte", yLabel: "TFLOP/s", lines, dots, legend: [...roofs.keys()] }),
    floored.some((result) => result.best.time_ms < result.floor_ms) &&
      note("The roof counts a direct convolution's arithmetic. Winograd does less, so it can pass the roof."),
  ];
}
