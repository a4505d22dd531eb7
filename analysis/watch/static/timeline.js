// An episode's rows over time: its frames, its slots and its values. Dragging on it chooses a step.
"use strict";

const ROW_HEIGHT = 34, MIN_THUMBNAIL_WIDTH = 18; // pixels

class Timeline {
  constructor(onSeek) {
    const seek = (event) => {
      if (!event.buttons) return;
      const box = this.tracks.getBoundingClientRect();
      this.tracks.setPointerCapture(event.pointerId); // the drag continues outside the element
      onSeek(Math.floor(((event.clientX - box.left) / box.width) * this.episode.steps.length));
    };
    Object.assign(this, { labels: makePanel("labels"), rows: html("div"), cursor: makePanel("cursor"), charts: [] });
    this.thumbnail = html("img", { class: "thumbnail frame small", alt: "", draggable: false });
    this.tracks = html("div", { class: "tracks", pointerdown: seek, pointermove: seek }, this.rows, this.cursor, this.thumbnail);
    this.note = html("p", { class: "muted" });
    new ResizeObserver(() => this.episode && this.drawFrames()).observe(this.tracks);
  }

  load(episode, followed) {
    const { steps, novelty, pushes, entries } = (this.episode = episode), { slots, reads } = steps[0];
    for (const chart of this.charts) chart.destroy();
    Object.assign(this, { charts: [], readouts: [], held: null });
    this.labels.replaceChildren();
    this.rows.replaceChildren();
    this.frames = this.addRow("frames");
    if (reads) this.held = this.addRow("held, attention", "held");
    const firstSlots = reads ? [] : [...slots.keys()].slice(0, MAX_QUEUE_CELLS), drawnSlots = new Set([...firstSlots, followed ?? []].flat());
    for (const slot of drawnSlots) this.addRow(`slot ${slot}`).append(...this.makeResidencies(slot));
    this.note.textContent = firstSlots.length && drawnSlots.size < slots.length
      ? `${drawnSlots.size} of ${slots.length} slots are drawn. Follow another to add it.` : episode.rendering_error ?? "";
    if (pushes === "chosen") this.addChart("push probability", steps.map((step) => step.push_probability), "push", { min: 0, max: 1 });
    if (novelty) this.addChart("novelty", steps.map((step) => novelty[step.frame]), "novelty");
    this.addChart("reward", steps.map((step) => step.reward), "good", { beginAtZero: true });
    for (const { name, values } of entries) this.addChart(name, values, "ink");
    this.drawFrames();
  }

  addRow(label, style = "") {
    this.labels.append(html("div", { title: label }, html("span", {}, label)));
    return this.rows.appendChild(makePanel(`row ${style}`));
  }

  addChart(name, values, colourName, yScale = {}) {
    const canvas = this.addRow(name, "trace").appendChild(html("canvas", { role: "img", "aria-label": name }));
    const points = [...values, values.at(-1)].map((y, x) => ({ x, y }));
    this.readouts.push([this.labels.lastChild.appendChild(html("b")), values]);
    this.charts.push(new Chart(canvas, {
      type: "line",
      data: { datasets: [{ data: points, stepped: true, borderColor: getThemeColour(colourName), borderWidth: 1.5, pointRadius: 0 }] },
      options: {
        animation: false, maintainAspectRatio: false, events: [], layout: { autoPadding: false, padding: { top: 2, bottom: 2 } },
        plugins: { legend: false },
        scales: { x: { type: "linear", display: false, min: 0, max: values.length }, y: { display: false, bounds: "data", ...yScale } },
      },
    }));
  }

  // The style of an element that covers `count` steps from `start`.
  locateSteps(start, count = 1) {
    const { length } = this.episode.steps;
    return { left: `${(100 * start) / length}%`, width: `${(100 * count) / length}%` };
  }

  drawFrames() {
    const { steps } = this.episode, stride = Math.ceil((MIN_THUMBNAIL_WIDTH * steps.length) / Math.max(1, this.tracks.clientWidth));
    const times = [...steps.keys()].filter((time) => time % stride === 0 && time + stride <= steps.length);
    this.frames.replaceChildren(...times.map((time) =>
      html("img", { class: "frame small", alt: "", src: getStepImage(this.episode, time), style: this.locateSteps(time, stride) })));
  }

  makeResidencies(slot) {
    const { steps, frames } = this.episode, residencies = [];
    steps.forEach(({ slots: { [slot]: sourceStep } }, time) => {
      if (residencies.at(-1)?.sourceStep === sourceStep) residencies.at(-1).count++;
      else if (sourceStep !== null) residencies.push({ sourceStep, start: time, count: 1 });
    });
    return residencies.map(({ sourceStep, start, count }) => html("div", { class: "stay", style: this.locateSteps(start, count) },
      count * 100 >= steps.length && html("img", { class: "frame small", alt: "", src: frames[steps[sourceStep].frame] })));
  }

  show({ time, causes }) {
    const { slots, reads } = this.episode.steps[time], { length } = this.episode.steps;
    const makeBar = (style, step, share = 1) =>
      html("div", { class: style, style: { ...this.locateSteps(step), height: `${100 * share}%` } });
    Object.assign(this.cursor.style, this.locateSteps(time));
    this.thumbnail.src = getStepImage(this.episode, time);
    this.thumbnail.style.left = `clamp(0px, ${(100 * (time + 0.5)) / length}% - ${ROW_HEIGHT / 2}px, 100% - ${ROW_HEIGHT}px)`;
    for (const [readout, values] of this.readouts) readout.textContent = +values[time].toPrecision(4);
    this.held?.replaceChildren(
      ...slots.filter((step) => step !== null).map((step) => makeBar("stay", step)),
      ...reads.map(([step, weight]) => makeBar("push", step, weight)));
    for (const mark of this.frames.querySelectorAll(".causal")) mark.remove();
    this.frames.append(...(causes?.causal_steps ?? []).map((step) => makeBar("causal", step)));
  }
}
