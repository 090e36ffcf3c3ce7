// Requests to the REST service. Addresses are relative, so a proxy may serve it under any prefix.

const POLL_MS = 1000;
const TIMEOUT_MS = 60_000;

/** `errors` is a list of {where, message}. The status is 0 if there was no reply. */
export class Refusal extends Error {
  constructor(status, errors) {
    super(errors.map(({ message }) => message).join("\n"));
    Object.assign(this, { status, errors });
  }
}

/** A query string without the parameters that were left blank. */
export const query = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter(([, value]) => (value ?? "") !== ""));

function unanswered() {
  throw new Refusal(0, [{ where: "", message: "the server did not answer" }]);
}

export async function request(path, parameters = {}, { headers = {}, ...options } = {}) {
  const token = sessionStorage.getItem("token");
  if (token) headers.Authorization = `Bearer ${token}`;
  const signal = options.body ? null : AbortSignal.timeout(TIMEOUT_MS); // an upload may take longer
  const response = await fetch(`${path}?${query(parameters)}`, { headers, signal, ...options }).catch(unanswered);
  if (response.ok) return response;
  const unexplained = { errors: [{ where: path, message: `status ${response.status}` }] };
  throw new Refusal(response.status, (await response.json().catch(() => unexplained)).errors);
}

export const json = async (...args) => (await request(...args)).json().catch(unanswered);

/**
 * Ask once a second, and show each answer that differs, until `show` returns false or the page is left.
 * While the server or its database is down, the page says so and goes on asking.
 */
export async function watch(visit, ask, show) {
  for (let shown; !visit.signal.aborted; await new Promise((wake) => setTimeout(wake, POLL_MS))) {
    if (document.hidden && shown) continue;
    try {
      const answer = await ask();
      const text = JSON.stringify(answer);
      const again = text === shown || (await show(answer)) !== false;
      visit.warn(null);
      if (!again) return;
      shown = text;
    } catch (error) {
      if (![0, 502, 503, 504].includes(error.status)) throw error;
      visit.warn(`Not up to date: ${error.message.replace("; try again", "")}. Trying again…`);
    }
  }
}

/** Ask until there is an answer, and show it. */
export const once = (visit, ask, show) => watch(visit, ask, async (answer) => (await show(answer), false));
