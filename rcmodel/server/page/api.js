// Requests to the server. Paths are relative, so that the page also works under a proxy's prefix.

export class ApiError extends Error {
  // `status` is 0 if no response arrived.
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function sendRequest(path, options = {}, timeout = 120_000) {
  let response;
  try {
    response = await fetch(path, { ...options, signal: AbortSignal.timeout(timeout) });
  } catch {
    throw new ApiError("The server did not respond.", 0);
  }
  const body = await response.json().catch(() => null);
  if (!response.ok) throw new ApiError(body?.error ?? `The server returned status ${response.status}.`, response.status);
  return body;
}

export const getJson = (path, parameters = {}) => sendRequest(`${path}?${new URLSearchParams(parameters)}`);

export const postJson = (path, body) =>
  sendRequest(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });

export const getImageUrl = (id, parameters = {}) => `images/${encodeURIComponent(id)}?${new URLSearchParams(parameters)}`;
