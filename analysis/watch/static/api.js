// Requests to `vsmm watch`, and what the cards that play episodes share.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token");
const isDeepEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);

class ConnectionError extends Error {}

async function fetchJson(path, parameters = {}) {
  let response, content;
  try {
    response = await fetch(`api/${path}?${new URLSearchParams({ ...parameters, token: TOKEN })}`);
    content = await response.json();
  } catch {
    throw new ConnectionError("No answer from vsmm watch. Trying again.");
  }
  if (!response.ok) throw new Error(content.error);
  return content;
}

// Resolves to the error if there is one.
function fetchRunData({ index }, part, parameters) {
  return fetchJson(`runs/${index}/${part}`, parameters).catch((error) => error);
}

// For a card that shows the policy of the training step `shownStep`.
function describeAge(shownStep, { latest = {}, checkpoint }) {
  const step = Math.max(latest.step ?? 0, checkpoint?.step ?? 0);
  return step > shownStep ? `Stale: the run is at step ${formatInteger(step)}` : "";
}
