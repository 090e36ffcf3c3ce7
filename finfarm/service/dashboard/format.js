// Values as text.

export const digits = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });
export const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
export const ratio = (number) => `${digits(number)}×`;
export const plural = (count, noun) => (count === 1 ? noun : `${noun}s`);
export const moment = (text) => new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const device = ({ name, arch, num_cu }) => `${name ?? arch} (${name ? `${arch}, ` : ""}${num_cu} CUs)`;
export const parameters = ({ params }) =>
  typeof params === "string" ? params : Object.entries(params).map((each) => each.join("=")).join(" ");

export function time(ms) {
  if (ms == null) return null;
  return ms < 1 ? `${digits(ms * 1000)} µs` : `${digits(ms)} ms`;
}

/** A count with a decimal prefix, such as 1.5 GFLOP. */
export function amount(count, unit) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(count) / 3)));
  return `${digits(count / 1000 ** power)} ${["", "k", "M", "G", "T"][power]}${unit}`;
}

/** An error's `where`: "body:2" is "Line 2", and "app.log:2" is "app.log, line 2". */
export function place(where) {
  const text = where.replace(/:(\d+)$/, ", line $1").replace(/^body(, |: |$)/, "");
  return /^body\b/.test(where) ? text.replace(/^./, (letter) => letter.toUpperCase()) : text;
}

export const done = ({ succeeded, failed }) => succeeded + failed;

export function progress(counts) {
  const others = ["failed", "cancelled", "refused"].filter((name) => counts[name]);
  return [`${done(counts)} of ${counts.total} done`, ...others.map((name) => `${counts[name]} ${name}`)].join(", ");
}

/** Why a job is not running, or did not succeed. */
export function reason(job) {
  if (job.state === "cancelled") return `cancelled by a user, ${moment(job.finished_at)}`;
  return job.waiting ?? job.failure;
}
