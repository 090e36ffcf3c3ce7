// The form that starts a job. What was entered stays in it until the tab is closed.

import { json } from "./api.js";
import { fill, h } from "./dom.js";
import { action, check, field, form, go, row, wide } from "./view.js";

const EXAMPLE = "MIOpenDriver convfp16 -n 32 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1";

const file = h("input", { type: "file" }); // shared by all visits, since a chosen file cannot be stored

const stored = (name) => JSON.parse(sessionStorage.getItem(name)) ?? {};

function store(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch {
    sessionStorage.removeItem(name); // a pasted log may be over the browser's quota
  }
}

let draft = stored("draft");
let attempt = stored("attempt");

/** The same key for as long as the same request has had no reply, so that sending it again makes no second job. */
function idempotencyKey(request) {
  if (attempt.request !== request) attempt = { request, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  store("attempt", attempt);
  return attempt.key;
}

async function start({ text, ...options }) {
  const [chosen] = file.files;
  if (chosen && text.trim()) throw new Error(`There is both text and a file. Clear the text to send ${chosen.name}, or remove the file.`);
  if (!chosen && !text.trim()) throw new Error("Enter some commands, or choose a file.");
  const request = JSON.stringify([options, text, chosen?.name, chosen?.size, chosen?.lastModified]);
  const sent = { method: "POST", body: chosen ?? text, headers: { "Idempotency-Key": idempotencyKey(request) } };
  const { id } = await json("v1/jobs", { ...options, arch: options.arch.trim(), name: options.name || chosen?.name }, sent);
  store("attempt", (attempt = {}));
  go("job", { id });
}

export function starter(visit) {
  const text = h("textarea", { name: "text", rows: 4, placeholder: EXAMPLE, spellcheck: false });
  const clear = (label, input) =>
    h("button", { type: "button", className: "plain", onclick: () => ((input.value = ""), changed()) }, label);
  const [clearText, removeFile] = [clear("Clear the text", text), clear("Remove the file", file)];
  const node = form(
    start,
    wide("Driver commands, a log or Fin JSON", text),
    row(h("label", {}, "Or a file, which may be gzipped. You can drop it on this page.", file), removeFile, clearText),
    row(
      field("Name", { name: "name", placeholder: "optional" }),
      field("Arch", { name: "arch", placeholder: "automatic" }),
      field("Compute units", { name: "num_cu", type: "number", placeholder: "automatic" }),
      field("Seconds per problem", { name: "budget", type: "number", step: "any", placeholder: "default" }),
    ),
    row(
      check("Time the vendor too", "baseline"),
      check("Compile only, with no GPU", "compile_only"),
      check("Wait for a worker that has not joined", "wait_for_worker"),
    ),
    row(action("Start", visit)),
  );

  function changed() {
    const { compile_only, budget, baseline, wait_for_worker } = node.elements;
    for (const input of [budget, baseline, wait_for_worker]) input.disabled = compile_only.checked;
    [clearText.hidden, removeFile.hidden] = [!text.value, !file.value];
    store("draft", (draft = Object.fromEntries(new FormData(node))));
  }

  for (const [name, value] of Object.entries(draft)) {
    const input = node.elements[name];
    input[input.type === "checkbox" ? "checked" : "value"] = value;
  }
  node.oninput = changed;
  changed();

  const drag = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type !== "drop") return;
    if (event.dataTransfer.files.length > 1) return fill(node.querySelector("[role=alert]"), "Drop one file at a time.");
    file.files = event.dataTransfer.files;
    changed();
    node.requestSubmit();
  };
  for (const type of ["dragover", "drop"]) addEventListener(type, drag, { signal: visit.signal });
  return node;
}
