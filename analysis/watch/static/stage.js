// One step of an episode: what the agent sees and remembers, its decision, and what causes that.
"use strict";

const MAX_QUEUE_CELLS = 4, RANKED_CELLS = 6; // fit on the stage; more slots go on a shelf below
const MIN_RANKED_EFFECT = 0.02;

const makePanel = (name, ...children) => html("div", { class: name }, ...children);
const formatStep = (step) => `step ${step + 1}`;

class Stage {
  // `onFollow` gets a slot, or null for none.
  constructor(onFollow) {
    this.onFollow = onFollow;
    this.menu = html("select", { "aria-label": "Slot to follow", change: () => onFollow(this.menu.value ? +this.menu.value : null) });
    Object.assign(this, {
      frame: html("img", { class: "frame", alt: "The current frame" }), frameTitle: html("h3"), title: html("span"),
      decision: makePanel("decision"), slots: makePanel("slots"), readings: html("dl", { class: "readings" }),
      verdict: html("p", { class: "verdict" }), allSlots: makePanel("slots all"), summary: html("summary"),
    });
    this.element = makePanel("stage", makePanel("sees", this.frameTitle, this.frame), this.decision,
      makePanel("remembers", html("h3", {}, this.title, this.menu), this.slots), this.readings, this.verdict);
    this.shelf = html("details", { class: "shelf", toggle: () => this.view && this.show(this.view) }, this.summary, this.allSlots);
  }

  load(episode) {
    const { slots, reads } = episode.steps[0];
    const wasRanked = this.isRanked;
    Object.assign(this, { episode, view: null, isRanked: Boolean(reads) || episode.is_recurrent });
    const isShelved = Boolean(reads) || slots.length > MAX_QUEUE_CELLS;
    this.menu.replaceChildren(
      html("option", { value: "" }, reads ? "strongest" : isShelved ? "first slots" : "all slots"),
      ...slots.map((_, slot) => html("option", { value: slot }, `slot ${slot}`)));
    this.menu.hidden = slots.length < 2;
    this.summary.textContent = `All ${slots.length} slots. Choose one to follow it.`;
    Object.assign(this.shelf, { hidden: !isShelved, open: isShelved && (wasRanked === this.isRanked ? this.shelf.open : !reads) });
  }

  // A view is {time, followed, causes}. `causes` is undefined until the step has been measured.
  show(view) {
    const { time, followed } = (this.view = view), { steps, pushes } = this.episode, step = steps[time];
    const renderedTime = findRenderedTime(this.episode, time);
    this.element.classList.toggle("pushed", step.pushed);
    this.frame.src = getStepImage(this.episode, time);
    this.frameTitle.textContent = renderedTime === null ? "Sees" : `Environment at ${formatStep(renderedTime)}`;
    this.decision.replaceChildren(...(pushes === "never" ? [] : [
      step.pushed ? "push" : "skip",
      svg("svg", { viewBox: "0 0 74 36" }, svg("path", { d: "M0 12h48V0l26 18-26 18V24H0z" })),
    ]));
    const filledCount = step.slots.filter((sourceStep) => sourceStep !== null).length;
    this.title.textContent = step.reads ? `${filledCount} of ${step.slots.length} filled`
      : step.slots.length ? "Remembers" : this.isRanked ? "Past steps; no slots" : "This method has no slots";
    this.menu.value = followed ?? "";
    const allCells = step.slots.map((sourceStep, slot) => ({ slot, sourceStep }));
    const cells = followed !== null ? [allCells[followed]] : this.isRanked ? this.rankCells() : allCells.slice(0, MAX_QUEUE_CELLS);
    const columnCount = followed === null && this.isRanked ? 3 : Math.ceil(Math.sqrt(cells.length)) || 1;
    this.slots.style.setProperty("--columns", columnCount);
    this.showCells(this.slots, cells, columnCount > 1);
    this.showCells(this.allSlots, this.shelf.open ? allCells : [], true);
    this.showReadings();
    this.verdict.textContent = this.describeCauses();
  }

  // The causal steps, then others with an effect, then those with the most attention.
  rankCells() {
    const { time, causes } = this.view, { slots, reads } = this.episode.steps[time];
    const effects = Object.entries(causes?.step_effects ?? {}).filter(([, [effect]]) => effect >= MIN_RANKED_EFFECT);
    const sourceSteps = new Set([
      ...(causes?.causal_steps ?? []),
      ...effects.sort(([, [first]], [, [second]]) => second - first).map(([sourceStep]) => +sourceStep),
      ...(reads ?? []).map(([sourceStep]) => sourceStep),
    ]);
    return [...sourceSteps].slice(0, RANKED_CELLS).map((sourceStep) => ({ slot: slots.indexOf(sourceStep), sourceStep }));
  }

  // Keeps the elements that `root` has, so that a click under way is not lost.
  showCells(root, cells, isSmall) {
    const { time, followed, causes } = this.view, { reads } = this.episode.steps[time], attention = new Map(reads);
    const figures = updateKeyedChildren(root, [...cells.keys()], () => html("figure", {
      click: ({ currentTarget: { slotIndex } }) => slotIndex >= 0 && this.onFollow(slotIndex === this.view.followed ? null : slotIndex),
    }));
    cells.forEach(({ slot, sourceStep }, index) => {
      const figure = figures[index], [effect, action] = causes?.step_effects[sourceStep] ?? [], weight = attention.get(sourceStep);
      figure.slotIndex = slot;
      figure.className = "slot";
      figure.classList.toggle("read", weight !== undefined);
      figure.classList.toggle("causal", Boolean(causes?.causal_steps.includes(sourceStep)));
      figure.classList.toggle("followed", isSmall && slot === followed);
      figure.title = effect === undefined ? "" : `With this step swapped, the most probable action is ${action}.`;
      const captions = [
        slot >= 0 ? `slot ${slot}` : "",
        sourceStep === null ? "" : formatStep(sourceStep),
        effect === undefined ? "" : `effect ${Math.round(100 * effect)}%`,
        ...(reads ? [weight === undefined ? "" : `attention ${Math.round(100 * weight)}%`] : []),
      ];
      const src = sourceStep === null ? null : this.episode.frames[this.episode.steps[sourceStep].frame];
      updateChildren(figure, [src, captions, isSmall], () => [
        src ? html("img", { class: isSmall ? "frame small" : "frame", src, alt: captions[1] }) : makePanel("frame empty", "empty"),
        html("div", { class: "effect", style: { width: `${100 * (effect ?? 0)}%` } }),
        html("figcaption", {}, captions.map((text) => html("span", {}, text))),
      ]);
    });
  }

  showReadings() {
    const { steps, novelty, pushes, outcome } = this.episode, { time } = this.view, step = steps[time];
    const totalReward = formatNumber(steps.slice(0, time + 1).reduce((sum, { reward }) => sum + reward, 0));
    const makeField = (name, value, style = "") => makePanel(style, html("dt", {}, name), html("dd", { title: value }, value));
    this.readings.replaceChildren(...[
      makeField("step", `${time + 1} of ${steps.length}`),
      makeField("action", step.action, "action"),
      makeField("reward", formatNumber(step.reward), "reward"),
      time + 1 < steps.length
        ? makeField("return", totalReward)
        : makeField(`return ${totalReward}`, outcome, `outcome ${outcome.replaceAll(" ", "-")}`),
      pushes === "chosen" && makeField("push probability", formatPercent(step.push_probability), "push"),
      novelty && makeField("novelty", novelty[step.frame].toPrecision(4), "novelty"),
      step.dropped !== null && makeField("drops", formatStep(step.dropped), "drops"),
    ].filter(Boolean));
  }

  describeCauses() {
    const { causes } = this.view;
    if (!causes) return this.episode.causesNote;
    if (causes.verdict === "independent") return "This decision does not clearly change with another episode's past.";
    if (causes.verdict === "inconclusive") return "Inconclusive: no few past steps account for this decision.";
    const route = causes.through_actions ? ", through the agent's own later actions" : "";
    return `Caused by ${causes.causal_steps.map(formatStep).join(", ")}${route}: effect ${formatPercent(causes.effect)}.`;
  }
}

// A slow renderer skips steps. Returns the last one that it drew, or null if the episode has no renderings.
function findRenderedTime({ renderings }, time) {
  while (time >= 0 && !renderings[time]) time--;
  return time < 0 ? null : time;
}

function getStepImage(episode, time) {
  return episode.renderings[findRenderedTime(episode, time)] ?? episode.frames[episode.steps[time].frame];
}
