// The farm's page: queues and workers.

import { json, watch } from "./api.js";
import { device, moment, percent } from "./format.js";
import { card, heading, problemLink, prose, small, state, table } from "./view.js";

const QUEUES = {
  Queue: (queue) => queue.name,
  Workers: (queue) => queue.workers,
  Queued: (queue) => queue.queued,
  Running: (queue) => queue.running,
};

const WORKERS = {
  Worker: (worker) => prose(worker.id, small(worker.device ? device(worker.device) : "compiles only")),
  State: (worker) => state(worker.state),
  Busy: (worker) => percent(worker.busy_share),
  Version: (worker) => worker.version,
  Seen: (worker) => moment(worker.seen_at),
  "Task or fault": (worker) => (worker.reason ? prose(worker.reason) : worker.task && doing(worker)),
};

export async function farm(visit) {
  const ask = async () => ({ ...(await json("v1/queues")), ...(await json("v1/workers")) });
  await watch(visit, ask, ({ queues, workers }) =>
    visit.show(
      heading("Farm"),
      card("Queues", table(queues, QUEUES)),
      card("Workers", table(workers, WORKERS, { empty: "None has joined. The command finfarm worker starts one." })),
    ),
  );
}

/** A busy worker's task. Where it is being timed, that is a link to the search. */
export function doing({ task: { command, description }, device }) {
  return command && device ? problemLink({ command, description, device }) : prose(description ?? command ?? "a Fin job");
}
