// Requests to the REST service. Addresses are relative, so a proxy may serve it under any prefix.

export class Refusal extends Error {
  constructor(status, errors) {
    super(errors.map(({ where, message }) => `${where}: ${message}`).join("\n"));
    this.status = status;
  }
}

/** A query string without the parameters that were left blank. */
export const query = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter(([, value]) => (value ?? "") !== ""));

export async function request(path, parameters = {}, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`${path}?${query(parameters)}`, { headers, ...options });
  if (response.ok) return response;
  const unexplained = { errors: [{ where: path, message: `status ${response.status}` }] };
  throw new Refusal(response.status, (await response.json().catch(() => unexplained)).errors);
}

export const json = async (...args) => (await request(...args)).json();

/** Ask once a second, and show each answer that differs, until `show` returns false or the page is left. */
export async function watch(signal, ask, show) {
  for (let shown; !signal.aborted; await new Promise((wake) => setTimeout(wake, 1000))) {
    if (document.hidden && shown) continue;
    const answer = await ask();
    const text = JSON.stringify(answer);
    if (text !== shown && (await show(answer)) === false) return;
    shown = text;
  }
}
