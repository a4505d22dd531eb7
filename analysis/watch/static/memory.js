// The card on the selected run's memory over many episodes: what causes its decisions, and what its slots hold.
"use strict";

const FRAME_TITLES = { causal: "Strongest cause", last: "Held when the episode ends", longest: "Held longest" };
const MIN_LISTED_SHARE = 0.05;

const formatStepCount = (count) => `${formatInteger(count)} step${count === 1 ? "" : "s"}`;
const makeShareBar = (label, share) => html("div", {},
  html("b", {}, formatPercent(share)), html("span", { class: "muted" }, label),
  html("div", { class: "bar" }, html("div", { style: { width: `${100 * share}%` } })));

class MemoryCard {
  async follow(view) {
    const isOther = view.id !== this.requestedView?.id || view.variant !== this.requestedView.variant;
    const isCurrent = !isOther && !this.mustRetry && isDeepEqual(view.checkpoint, this.requestedView.checkpoint);
    if (isOther) this.showPlaceholder("Playing episodes…");
    this.showAge((this.view = view), isCurrent);
    if (isCurrent || (!isOther && performance.now() < this.backoffUntil)) return;
    const startTime = performance.now();
    Object.assign(this, { requestedView: view, backoffUntil: Infinity, mustRetry: false });
    const summary = await fetchRunData(view, "memory", { variant: view.variant });
    if (view !== this.requestedView) return;
    this.backoffUntil = 2 * performance.now() - startTime; // it occupies a core that training may need
    this.mustRetry = summary instanceof ConnectionError;
    if (summary instanceof Error) this.showPlaceholder(summary.message);
    else this.show(summary);
    this.showAge(this.view, true);
  }

  showAge(view, isCurrent) {
    const age = describeAge(this.step, view);
    byId("memory-age").textContent = age && (isCurrent && this.backoffUntil < Infinity ? age : `${age}. Refreshing…`);
  }

  showPlaceholder(text) {
    this.step = undefined;
    byId("held").replaceChildren(html("p", { class: "placeholder" }, text));
  }

  show({ step, episodes, intact, without_memory: emptied, causes: { verdicts, steps, ages, reach }, frames }) {
    this.step = step;
    const [name, key, format] = intact.success_rate === null ? ["Return", "mean_return", formatNumber] : ["Success", "success_rate", formatPercent];
    const makeSection = (style, title, items) =>
      items.length > 0 && html("div", { class: style }, html("h3", {}, title), html("ol", {}, items.map((item) => html("li", {}, item))));
    const listShares = (entries, formatEntry) =>
      entries.filter(({ share }) => share >= MIN_LISTED_SHARE).slice(0, 3).map((entry) => makeShareBar(formatEntry(entry), entry.share));
    const sentences = [
      emptied ? `${name} is ${format(intact[key])} with the memory and ${format(emptied[key])} without.` : "This method has no memory.",
      emptied && (verdicts.independent === 1 ? "No decision clearly depends on the past."
        : `Causes were found in ${formatPercent(verdicts.found)} of the episodes, and ${formatPercent(verdicts.inconclusive)} are inconclusive.`),
      reach && `The memory reaches back ${formatStepCount(reach.median)}, and at most ${formatStepCount(reach.max)}.`,
    ];
    byId("held").replaceChildren(...[
      html("div", {}, html("p", { class: "muted" }, `${episodes} episodes after ${formatInteger(step)} steps`),
        sentences.filter(Boolean).map((text) => html("p", {}, text))),
      makeSection("steps", "Causal steps", listShares(steps, (entry) => formatStep(entry.step))),
      makeSection("ages", "Their ages", listShares(ages, ({ age }) => `${age} before the decision`)),
      ...Object.entries(frames).map(([kind, entries]) => makeSection(kind, FRAME_TITLES[kind],
        entries.filter(({ share }) => share >= MIN_LISTED_SHARE).map(({ image, share }) =>
          [html("img", { class: "frame small", src: image, alt: "A frame" }), makeShareBar("", share)]))),
    ].filter(Boolean));
  }
}
