// The client of the service's JSON API.
const TIMEOUT_MS = 10000;

// An error response from the service. Its message is the reason that the service gave.
class ApiError extends Error {}

export async function fetchJson(pathSegments, query = []) {
  const url = `api/${pathSegments.map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`;
  const response = await fetch(url, { headers: { Prefer: "wait=0" }, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const body = await response.json();
  if (!response.ok) throw new ApiError(body.error);
  return body;
}

// Loads the data of one part of the page. It ignores every response except that to the latest request.
export class Poller {
  #latestRequestId = 0;
  #isPending = false;

  constructor({ fetchData, onData, onError }) {
    Object.assign(this, { fetchData, onData, onError });
  }

  refreshIfIdle() {
    if (!this.#isPending) this.refresh();
  }

  async refresh() {
    const requestId = ++this.#latestRequestId;
    this.#isPending = true;
    try {
      const data = await this.fetchData();
      if (requestId === this.#latestRequestId) this.onData(data);
    } catch (error) {
      if (error instanceof ApiError && requestId === this.#latestRequestId) this.onError(error.message);
      else console.warn(error); // the header reports an unreachable service
    }
    this.#isPending &&= requestId !== this.#latestRequestId;
  }
}
