// A chart of lines and dots, in SVG.

import { fill, h } from "./dom.js";
import { digits } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [580, 330, 76, 566, 10, 282];
const COLOURS = ["accent", "warm", "good", "bad", "violet", "teal", "pink", "dim"];

export const colour = (index) => COLOURS[index % COLOURS.length];

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  fill(node, children);
  return node;
}

const range = (first, last) => Array.from({ length: last - first + 1 }, (_, index) => first + index);

/** An axis that holds the values between two pixels: where a value lies, and which round values to mark. */
function axis(values, from, to, linear) {
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  const [low, high] = linear ? [0, most + 1] : [least / 1.4, most * 1.4];
  const warp = linear ? Number : Math.log10;
  const at = (value) => from + ((to - from) * (warp(value) - warp(low))) / (warp(high) - warp(low));
  if (linear) {
    const power = 10 ** Math.floor(Math.log10(high));
    const step = Math.ceil(high < 3 * power ? power / 2 : power);
    return { at, ticks: range(0, Math.floor(high / step)).map((index) => index * step) };
  }
  const steps = high / low > 1000 ? [1] : high / low > 10 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const ticks = range(Math.floor(warp(low)), Math.ceil(warp(high))).flatMap((power) => steps.map((step) => step * 10 ** power));
  return { at, ticks: ticks.filter((tick) => low <= tick && tick <= high) };
}

/** A line is {points: [[x, y], …], style}, and a dot {point, style, title, href, radius}. Axes are logarithmic, or x `linear`. */
export function plot({ xLabel, yLabel, linear, lines, dots, legend }) {
  const points = [...lines.flatMap((line) => line.points), ...dots.map((dot) => dot.point)];
  const x = axis(points.map((point) => point[0]), LEFT, RIGHT, linear);
  const y = axis(points.map((point) => point[1]), BOTTOM, TOP);
  const place = (point) => [x.at(point[0]), y.at(point[1])];
  const label = (text, attributes) => svg("text", { "text-anchor": "middle", ...attributes }, text);
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, "aria-label": `${yLabel} by ${xLabel}` },
    x.ticks.map((tick) => [
      svg("line", { x1: x.at(tick), x2: x.at(tick), y1: TOP, y2: BOTTOM }),
      label(digits(tick), { x: x.at(tick), y: BOTTOM + 18 }),
    ]),
    y.ticks.map((tick) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: y.at(tick), y2: y.at(tick) }),
      label(digits(tick), { x: LEFT - 6, y: y.at(tick) + 4, "text-anchor": "end" }),
    ]),
    label(xLabel, { x: (LEFT + RIGHT) / 2, y: HEIGHT - 5 }),
    label(yLabel, { transform: `translate(14 ${(TOP + BOTTOM) / 2}) rotate(-90)` }),
    lines.map((line) => svg("polyline", { class: line.style, points: line.points.map(place).join(" ") })),
    dots.map(({ point, style, title, href, radius = 3.5 }) => {
      const [cx, cy] = place(point);
      const dot = svg("circle", { class: style, cx, cy, r: radius }, svg("title", {}, title));
      return href ? svg("a", { href }, dot) : dot;
    }),
  );
  const keys = legend.map((name, index) => h("span", { className: colour(index) }, `● ${name}`));
  return [chart, h("div", { className: "legend" }, keys)];
}
