// The first page: starting a job, and the latest ones.

import { json, watch } from "./api.js";
import { address, bar, card, code, field, fill, form, h, link, moment, row, state, table, wide } from "./view.js";

const EXAMPLE = "MIOpenDriver convfp16 -n 32 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1";

export const done = ({ succeeded, failed }) => succeeded + failed;

export function tally(progress) {
  const others = ["failed", "cancelled", "refused"].filter((name) => progress[name]);
  return [`${done(progress)} of ${progress.total} done`, ...others.map((name) => `${progress[name]} ${name}`)].join(", ");
}

export async function jobs(root, _, signal) {
  const list = h("div");
  fill(root, card("Start a job", starter(signal)), card("The latest jobs", list));
  const columns = {
    Job: ({ id, name }) => link("job", { id }, code(name ?? id)),
    Kind: (job) => job.kind,
    State: (job) => state(job.state),
    Progress: (job) => tally(job.progress),
    "": ({ progress }) => bar(done(progress) / progress.total),
    Priority: (job) => job.priority,
    Submitted: (job) => moment(job.created_at),
  };
  await watch(signal, () => json("v1/jobs", { limit: 50 }), (answer) => fill(list, table(answer.jobs, columns)));
}

function starter(signal) {
  const file = h("input", { type: "file" });
  const text = h("textarea", { rows: 5, placeholder: EXAMPLE, spellcheck: false, oninput: () => (file.value = "") });
  const start = async (options) => {
    const [chosen] = file.files;
    const { id } = await json("v1/jobs", { ...options, name: chosen?.name }, { method: "POST", body: chosen ?? text.value });
    location.hash = address("job", { id });
  };
  const node = form(
    start,
    wide("Driver commands, a log or Fin JSON. Or drop a file on this page.", text),
    row(
      h("label", {}, "File", file),
      field("Arch", { name: "arch", placeholder: "the workers'" }),
      field("Compute units", { name: "num_cu", type: "number" }),
      field("Seconds a problem", { name: "budget", type: "number", step: "any" }),
      field("Time the vendor too", { name: "baseline", type: "checkbox", value: "true" }),
      h("button", {}, "Start"),
    ),
  );
  const drag = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type !== "drop") return;
    if (event.dataTransfer.files.length > 1) return fill(node.querySelector("[role=alert]"), "Drop one file at a time.");
    file.files = event.dataTransfer.files;
    node.requestSubmit();
  };
  for (const type of ["dragover", "drop"]) addEventListener(type, drag, { signal });
  return node;
}
