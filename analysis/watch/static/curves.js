// The card of learning curves: one tab per metric group, one chart per metric, one colour per run.
"use strict";

const OVERVIEW = ["success_rate", "eval_success_rate", "mean_return", "mean_step_reward", "curriculum_stage", "task_mean_return", "episode_info", "step_info", "mean_length", "pushes_per_episode", "slot_age"];
const AXES = ["step", "batch", "episodes", "seconds"]; // these only rise with the step
const DASHES = [[], [6, 4], [2, 3], [9, 3, 2, 3], [12, 6], [2, 8], [9, 3, 2, 3, 2, 3], [4, 2], [2, 2, 2, 8]];

// Lines have different steps, so a tooltip takes each line's own nearest reading. A band has no label.
Chart.Interaction.modes.nearestOfEach = (chart, event) => {
  const step = chart.scales.x.getValueForPixel(Chart.helpers.getRelativePosition(event, chart).x);
  return chart.data.datasets.flatMap(({ data, label }, datasetIndex) => {
    if (!label || !chart.isDatasetVisible(datasetIndex)) return [];
    const distances = data.map((point) => Math.abs(point.step - step)), index = distances.indexOf(Math.min(...distances));
    return [{ element: chart.getDatasetMeta(datasetIndex).data[index], datasetIndex, index }];
  });
};

function createChart(canvas, format) {
  const [grid, ticks] = ["rule", "muted"].map((name) => ({ color: getThemeColour(name) }));
  const formatReading = ({ dataset, raw }) => `${dataset.label}: ${formatExact(raw.value)} at step ${formatInteger(raw.step)}`;
  return new Chart(canvas, {
    type: "line",
    options: {
      animation: false, maintainAspectRatio: false, interaction: { mode: "nearestOfEach" },
      scales: {
        x: { type: "linear", min: 0, grid: { display: false }, ticks: { ...ticks, callback: formatNumber, maxTicksLimit: 6, includeBounds: false } },
        y: { beginAtZero: true, suggestedMax: format === formatPercent ? 1 : undefined, grid, ticks: { ...ticks, callback: format, maxTicksLimit: 6 } },
      },
      plugins: { legend: false, tooltip: { callbacks: { title: () => "", label: formatReading } } },
    },
  });
}

// A point is [step, mean, lowest, highest] of neighbouring values, followed by the step and the value of one of them.
function makeDatasets({ label, colour, dash, points }) {
  const selectColumn = (column) => points.map((point) => ({ x: point[0], y: point[column], step: point[4], value: point[5] }));
  const line = { label, data: selectColumn(1), borderColor: colour, backgroundColor: colour, borderDash: dash, borderWidth: 1.8, pointRadius: points.length > 1 ? 0 : 3 };
  const band = { borderWidth: 0, pointRadius: 0, backgroundColor: Chart.helpers.color(colour).alpha(0.15).rgbString() };
  const hasBand = points.some((point) => point[2] < point[3]);
  return hasBand ? [line, { ...band, data: selectColumn(2) }, { ...band, data: selectColumn(3), fill: "-1" }] : [line];
}

class CurvesCard {
  constructor(metrics) {
    Object.assign(this, { metrics: metrics.filter(({ key }) => !AXES.includes(key)), tab: "overview", runs: [] });
  }

  // Each run is {name, colour, series}.
  show(runs) {
    this.runs = runs;
    byId("legend").replaceChildren(...runs.map(({ name, colour }) => html("span", { style: { "--colour": colour } }, name)));
    this.draw();
  }

  draw() {
    const keys = new Set(this.runs.flatMap((run) => run.series.map(({ key }) => key)));
    const present = new Map(this.metrics.filter(({ key }) => keys.has(key)).map((metric) => [metric.key, metric]));
    const groups = ["overview", ...new Set(present.values().map(({ group }) => group))];
    const makeTab = (group) => html("button", { click: () => { this.tab = group; this.draw(); } }, group === "ppo" ? "PPO" : group);
    for (const tab of updateKeyedChildren(byId("tabs"), groups, makeTab)) tab.ariaPressed = tab.key === this.tab;

    const visibleKeys = this.tab === "overview"
      ? OVERVIEW.filter((key) => present.has(key))
      : [...present.keys()].filter((key) => present.get(key).group === this.tab);
    const text = keys.size ? "No episode has ended yet. The other tabs have curves." : "No update has been recorded yet.";
    Object.assign(byId("no-charts"), { textContent: visibleKeys.length ? "" : text, hidden: visibleKeys.length > 0 });
    for (const { key, chart } of byId("charts").children) if (!visibleKeys.includes(key)) chart.destroy();
    for (const figure of updateKeyedChildren(byId("charts"), visibleKeys, (key) => this.makeFigure(present.get(key)))) {
      this.updateFigure(figure, present.get(figure.key));
    }
  }

  makeFigure({ key, help }) {
    const title = key === "kl" ? "KL divergence" : key.replace("eval_", "evaluation ").replace("gpu", "GPU").replaceAll("_", " ");
    return html("figure", { "data-metric": key },
      html("figcaption", { title: help }, html("b", {}, title), html("span", { class: "keys" })),
      html("div", { class: "plot" }, html("canvas", { role: "img", "aria-label": title })));
  }

  // If one run has the metric, its labels differ in colour. Otherwise the runs do, and the labels in their dashes.
  updateFigure(figure, { key, exported_as: exported, label: labelName }) {
    const matches = this.runs.flatMap((run) => run.series.filter((series) => series.key === key).map((series) => ({ run, ...series })));
    const labels = [...new Set(matches.map(({ label }) => label))], isColoured = labels.length > 1 && matches.every(({ run }) => run === matches[0].run);
    const formatLabel = (label) => (labelName === "slot" ? `slot ${label}` : label.replaceAll("_", " "));
    const getStyle = (label, runColour) => {
      const index = labels.indexOf(label);
      return isColoured ? { colour: getColour(index), dash: [] } : { colour: runColour, dash: DASHES[index % DASHES.length] };
    };
    figure.querySelector(".keys").replaceChildren(...(labelName ? labels : []).map((label) => {
      const { colour, dash } = getStyle(label, "currentColor");
      const sample = svg("path", { d: "M1 4h18", stroke: colour, "stroke-width": 2, "stroke-dasharray": dash.join(" ") });
      return html("span", { class: "key" }, svg("svg", { width: 20, height: 8 }, sample), formatLabel(label));
    }));
    const format = exported?.endsWith("_ratio") ? formatPercent : key.endsWith("_bytes") ? formatBytes : formatNumber;
    figure.chart ??= createChart(figure.querySelector("canvas"), format);
    figure.chart.data.datasets = matches.flatMap(({ run, label, points }) =>
      makeDatasets({ label: labelName ? `${run.name}, ${formatLabel(label)}` : run.name, ...getStyle(label, run.colour), points }));
    figure.chart.update();
  }
}
