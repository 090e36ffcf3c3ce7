// The farm's page: queues and workers.

import { json, request, watch } from "./api.js";
import { card, code, device, fill, moment, percent, problemLink, state, table } from "./view.js";

const DEPTH = /^finfarm_queue_depth\{queue="(.*)",state="(\w+)"\} (\S+)$/gm;

export async function farm(root, _, signal) {
  const ask = async () => ({ ...(await json("v1/workers")), depths: await depths() });
  await watch(signal, ask, ({ workers, depths }) => {
    const queues = {
      Queue: (name) => name,
      Workers: (name) => workers.filter((worker) => worker.queue === name && worker.state === "running").length,
      Queued: (name) => depths[name].queued ?? 0,
      Running: (name) => depths[name].running ?? 0,
    };
    const columns = {
      Worker: (worker) => code(worker.id),
      Device: (worker) => (worker.device ? device(worker.device) : "none: it compiles"),
      State: (worker) => state(worker.state),
      Busy: (worker) => percent(worker.busy_share),
      Version: (worker) => worker.version,
      Seen: (worker) => moment(worker.seen_at),
      Task: ({ task, device }) =>
        task && (device && task.startsWith("MIOpenDriver") ? problemLink({ command: task, device }) : code(task)),
    };
    fill(root, card("Queues", table(Object.keys(depths).sort(), queues)), card("Workers", table(workers, columns)));
  });
}

/** How many tasks each queue has in each state. */
async function depths() {
  const found = {};
  for (const [, queue, state, number] of (await (await request("metrics")).text()).matchAll(DEPTH)) {
    found[queue] = { ...found[queue], [state]: Number(number) };
  }
  return found;
}
