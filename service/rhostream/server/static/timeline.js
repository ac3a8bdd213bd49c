// The timeline panel: rho, the reward rate and the cumulative advantage over a selected time range.
import { Poller } from "./api.js";
import { renderChart } from "./chart.js";
import { createHtml, renderLegend, renderNote, setChildren } from "./dom.js";

const RANGE_SECONDS = { hour: 3600, day: 86400, month: 30 * 86400, all: Infinity };
const SERIES_LABELS = { baseline: "your rule, estimated", earned: "earned", rho: "rho" };
const REWARD_CHART_HEIGHT_PX = 270;
const SAVINGS_CHART_HEIGHT_PX = 170;

export class TimelinePanel {
  range = "all";
  rangeButtons = createHtml("div", { class: "ranges" });
  charts = createHtml("div", { class: "charts" });

  constructor(fetchResource) {
    const title = createHtml("div", { class: "title" }, createHtml("h3", {}, "What happened"), this.rangeButtons);
    this.element = createHtml("div", {}, title, this.charts);
    this.poller = new Poller({
      fetchData: () => fetchResource("timeline", { since: Math.max(this.agent.now - RANGE_SECONDS[this.range], 0) }),
      onData: (curves) => this.updateCharts(curves),
      onError: (message) => setChildren(this.charts, renderNote(message)),
    });
    this.rangeButtons.addEventListener("click", ({ target }) => {
      this.range = target.value ?? this.range;
      this.poller.refresh();
    });
  }

  update(agent) {
    this.agent = agent;
    this.poller.refreshIfIdle();
  }

  updateCharts(curves) {
    const renderButton = (range) => createHtml("button", { value: range, "aria-pressed": range === this.range }, range);
    setChildren(this.rangeButtons, Object.keys(RANGE_SECONDS).map(renderButton));
    if (!curves.end.length) return setChildren(this.charts, renderNote("Nothing arrived in this while."));
    const end = Math.max(this.agent.now, curves.end.at(-1));
    const viewport = { start: this.range === "all" ? curves.start[0] : end - RANGE_SECONDS[this.range], end, width: this.charts.clientWidth };
    const hasValues = (name) => curves[name].some((value) => value !== null);
    const seriesNames = Object.keys(SERIES_LABELS).filter(hasValues);
    const legendEntries = seriesNames.toReversed().map((name) => ({ swatch: { class: name }, text: SERIES_LABELS[name] }));
    if (hasValues("low")) legendEntries.push({ swatch: { class: "band" }, text: "rho's 95% interval" });
    setChildren(this.charts,
      renderChart(curves, seriesNames, { ...viewport, height: REWARD_CHART_HEIGHT_PX, title: "rho and earnings over time" }),
      renderLegend(legendEntries),
      hasValues("saved") && [
        createHtml("h3", {}, "Saved so far"),
        renderChart(curves, ["saved"], { ...viewport, height: SAVINGS_CHART_HEIGHT_PX, title: "the total saved over time" }),
      ]);
  }
}
