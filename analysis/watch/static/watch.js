// The live page: polls the runs, and shows the selected run's statistics, episode and actors.
"use strict";

const POLL_MS = 1000;
const COLOURS = ["#2563eb", "#0d9f6e", "#db2777", "#ca8a04", "#0891b2", "#9333ea", "#dc2626", "#64748b"];
const getColour = (index) => COLOURS[index] ?? `hsl(${Math.round(index * 137.5) % 360}, 60%, 48%)`;
const makeStateLabel = (state) => html("span", { class: `state ${state}` }, state);
const SILENT_NOTICE = "The learner has stopped reporting; it may have been killed. `vsmm resume` continues the run.";

const page = { runs: [], curves: [], cards: [new EpisodeCard(), new MemoryCard()] };

// The URL fragment stores the selection, so that it survives a reload.
const readSelection = () => ({ run: "", variant: "task", seed: "0", ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });

function updateSelection(choices) {
  history.replaceState(null, "", `#${new URLSearchParams({ ...readSelection(), ...choices })}`);
  showRuns();
}

function showRuns() {
  if (!page.runs.length) return;
  const { runs } = page, selection = readSelection(), index = Math.max(0, runs.findIndex(({ name }) => name === selection.run));
  const run = runs[index], variants = ["task", ...(run.variants ?? [])];
  const variant = variants.includes(selection.variant) ? selection.variant : "task";
  document.title = `${run.name} · vsmm`;
  const makeButton = (name) => html("button", { title: name, click: () => updateSelection({ run: name }) });
  updateKeyedChildren(byId("runs"), runs.map(({ name }) => name), makeButton).forEach((button, runIndex) => {
    const { name, state } = runs[runIndex];
    button.ariaPressed = runIndex === index;
    button.style.setProperty("--colour", getColour(runIndex));
    updateChildren(button, state, () => [html("span", { class: "name" }, name), makeStateLabel(state)]);
  });
  updateChildren(byId("variant"), variants, () => variants.map((name) => html("option", { value: name }, name)));
  Object.assign(byId("variant"), { hidden: variants.length < 2, value: variant });
  if (document.activeElement !== byId("seed")) byId("seed").value = selection.seed;
  showNotice(run.state === "silent" ? SILENT_NOTICE : run.note);
  showFigures(run);
  showActors(run);
  for (const card of page.cards) card.follow({ ...run, id: run.id ?? run.note, index, variant, seed: selection.seed });
}

function showNotice(text) {
  Object.assign(byId("notice"), { textContent: text ?? "", hidden: !text });
}

function formatDuration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${formatNumber(seconds / 3600)} h`;
}

function showFigures({ task, method, slots, solved_at_step: solved, latest = {} }) {
  const figures = [
    ["task", task, String],
    [slots ? `method, with ${slots} slot${slots > 1 ? "s" : ""}` : "method", method, String],
    ["steps", latest.step, formatNumber],
    ["success", latest.success_rate, formatPercent],
    ["return", latest.mean_return, formatNumber],
    ["solved at step", solved, formatNumber],
    ["steps a second", latest.steps_per_second, formatNumber],
    ["time", latest.seconds, formatDuration],
  ].filter(([, value]) => value != null);
  updateChildren(byId("figures"), figures, () =>
    figures.map(([name, value, format]) => html("div", {}, html("dt", {}, name), html("dd", {}, format(value)))));
}

function showActors({ actors = [], state, latest = {} }) {
  const live = state === "running", counts = [
    latest.policy_lag != null && `policy lag ${latest.policy_lag}`,
    latest.dropped_segments != null && `${latest.dropped_segments} segments dropped`,
    !live && actors.length && "as last reported",
  ];
  byId("actors-note").textContent = counts.filter(Boolean).join(" · ");
  const none = html("p", { class: "muted" }, "No actor has reported. A run with --serial has none.");
  updateChildren(byId("actors"), [actors, live], () => (actors.length ? actors.map((actor) => html("div", { class: "actor" },
    html("b", {}, actor.name),
    makeStateLabel(live || actor.state === "lost" ? actor.state : "ended"),
    html("div", { class: "muted" }, `${formatInteger(actor.segments)} segments · ${formatBytes(actor.resident_bytes)}`),
    live && actor.reason && html("div", { class: "muted" }, actor.reason))) : [none]));
}

async function poll() {
  try {
    page.card ??= new CurvesCard(await fetchJson("metrics"));
    page.runs = await fetchJson("runs");
    showRuns();
    const curves = [];
    for (const [index, { id, name, revision, state }] of page.runs.entries()) {
      const cacheKey = `${id} ${name} ${revision}`, cached = page.curves[index];
      const series = async () => (state === "unreadable" ? [] : fetchJson(`runs/${index}/curves`));
      curves.push(cached?.cacheKey === cacheKey ? cached : { cacheKey, name, series: await series(), colour: getColour(index) });
    }
    if (curves.length !== page.curves.length || curves.some((entry, index) => entry !== page.curves[index])) {
      page.card.show((page.curves = curves));
    }
  } catch (error) {
    showNotice(`${error.message} Everything below is stale.`);
  }
  setTimeout(poll, POLL_MS);
}

byId("another").addEventListener("click", () => updateSelection({ seed: String((+readSelection().seed || 0) + 1) }));
byId("seed").addEventListener("change", ({ target }) => target.reportValidity() && updateSelection({ seed: String(+target.value) }));
byId("variant").addEventListener("change", ({ target }) => updateSelection({ variant: target.value }));
addEventListener("hashchange", () => {
  byId("seed").value = readSelection().seed;
  showRuns();
});
poll();
