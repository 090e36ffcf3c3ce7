// The farm's page: queues and workers.

import { json, watch } from "./api.js";
import { card, code, device, fill, moment, percent, problemLink, state, table } from "./view.js";

const QUEUES = {
  Queue: (queue) => queue.name,
  Workers: (queue) => queue.workers,
  Queued: (queue) => queue.queued,
  Running: (queue) => queue.running,
};

const WORKERS = {
  Worker: (worker) => code(worker.id),
  Device: (worker) => (worker.device ? device(worker.device) : "none: it compiles"),
  State: (worker) => state(worker.state),
  Busy: (worker) => percent(worker.busy_share),
  Version: (worker) => worker.version,
  Seen: (worker) => moment(worker.seen_at),
  "Task or fault": (worker) => (worker.reason ? code(worker.reason) : worker.task && doing(worker)),
};

export async function farm(root, _, signal) {
  const ask = async () => ({ ...(await json("v1/queues")), ...(await json("v1/workers")) });
  await watch(signal, ask, ({ queues, workers }) =>
    fill(root, card("Queues", table(queues, QUEUES)), card("Workers", table(workers, WORKERS))),
  );
}

/** A busy worker's task. Where it is being timed, that is a link to the search. */
export function doing({ task: { command }, device }) {
  return command && device ? problemLink({ command, device }) : code(command ?? "a Fin job");
}
