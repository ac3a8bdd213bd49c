// A time-series chart whose lines break at gaps in the data.
import { createSvg } from "./dom.js";
import { formatDate, formatNumber, formatTime } from "./format.js";

const MARGIN_PX = { top: 8, bottom: 34, right: 6 };
const CHARACTER_WIDTH_PX = 6.5;
const TIME_LABEL_WIDTH_PX = 80;
const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const TICK_INTERVALS = [[1, 1, 2, 5, 15, 30], [MINUTE, 1, 2, 5, 15, 30], [HOUR, 1, 3, 6, 12], [DAY, 1, 2, 7, 14, 28, 56, 91, 182, 365, 1461]]
  .flatMap(([unit, ...counts]) => counts.map((count) => count * unit));
const TAIL_FRACTION = 0.02;

// Returns round tick values that span `values`. It excludes outliers, which would flatten the lines.
function computeValueTicks(values) {
  const sortedValues = values.filter((value) => value !== null).sort((a, b) => a - b);
  const tailCount = Math.floor(TAIL_FRACTION * sortedValues.length);
  const lowQuantile = sortedValues[tailCount] ?? 0;
  const highQuantile = sortedValues.at(-1 - tailCount) ?? 0;
  const spread = highQuantile - lowQuantile;
  const padding = Math.max(-lowQuantile, highQuantile) / 200 || 1;
  const low = (sortedValues.find((value) => value >= lowQuantile - spread) ?? 0) - padding;
  const high = (sortedValues.findLast((value) => value <= highQuantile + spread) ?? 0) + padding;
  const minStep = (high - low) / 4;
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= minStep);
  const firstIndex = Math.floor(low / step + 0.05);
  const lastIndex = Math.ceil(high / step - 0.05);
  return Array.from({ length: lastIndex - firstIndex + 1 }, (_, index) => (firstIndex + index) * step);
}

// Returns ticks at round local times. A label's second line has the date or year, where that changes.
function computeTimeTicks(start, end, maxCount) {
  const step = TICK_INTERVALS.find((interval) => (end - start) / interval <= maxCount) ?? end - start;
  const zoneOffset = MINUTE * new Date(end * 1000).getTimezoneOffset();
  const ticks = [];
  for (let time = Math.ceil((start - zoneOffset) / step) * step + zoneOffset; time <= end; time += step) {
    const noon = time + DAY / 2; // a daylight saving shift cannot change its date
    const label = step < DAY ? formatTime(time, step < MINUTE ? "medium" : "short") : formatDate(noon);
    const period = step < DAY ? formatDate(time) : String(new Date(noon * 1000).getFullYear());
    ticks.push({ time, period, labelLines: [label, period === ticks.at(-1)?.period ? "" : period] });
  }
  return ticks;
}

// Splits the series `name` at null values and at gaps. Each segment is a list of { time, row }.
function splitIntoSegments(curves, name) {
  const rowGroups = [[]];
  curves[name].forEach((value, row) => {
    if (value === null || curves.after_silence[row]) rowGroups.push([]);
    if (value !== null) rowGroups.at(-1).push(row);
  });
  return rowGroups.filter((rows) => rows.length).map((rows) =>
    [{ time: curves.start[rows[0]], row: rows[0] }, ...rows.map((row) => ({ time: curves.end[row], row }))]);
}

const normalizeValue = (value, low, high) => Math.min(1, Math.max(0, (value - low) / (high - low)));

export function renderChart(curves, seriesNames, { start, end, width, height, title }) {
  const hasBand = seriesNames.includes("rho");
  // Early confidence intervals are wide enough to flatten the lines, so only the latest sets the scale.
  const bandLimits = hasBand ? [curves.low.at(-1), curves.high.at(-1)] : [];
  const valueTicks = computeValueTicks([...seriesNames.flatMap((name) => curves[name]), ...bandLimits]);
  const valueLabels = valueTicks.map((value) => formatNumber(value, 10));
  const left = 10 + CHARACTER_WIDTH_PX * Math.max(...valueLabels.map((label) => label.length));
  const bottom = height - MARGIN_PX.bottom;
  start = Math.min(start, end - 1);
  const scaleX = (time) => (left + (width - left - MARGIN_PX.right) * normalizeValue(time, start, end)).toFixed(1);
  const scaleY = (value) => (bottom - (bottom - MARGIN_PX.top) * normalizeValue(value, valueTicks[0], valueTicks.at(-1))).toFixed(1);
  const formatPoints = (segment, name) => segment.map(({ time, row }) => `${scaleX(time)},${scaleY(curves[name][row])}`).join(" ");
  const valueAxis = valueTicks.map((value, index) => [
    createSvg("line", { class: "gridline", x1: left, x2: width, y1: scaleY(value), y2: scaleY(value) }),
    createSvg("text", { class: "level", x: left - 6, y: scaleY(value), dy: 4, "text-anchor": "end" }, valueLabels[index]),
  ]);
  const timeAxis = computeTimeTicks(start, end, (width - left) / TIME_LABEL_WIDTH_PX).map(({ time, labelLines }) => {
    const anchor = scaleX(time) > width - TIME_LABEL_WIDTH_PX / 3 ? "end" : "middle";
    return labelLines.map((text, index) =>
      createSvg("text", { class: "time", x: scaleX(time), y: height - 18 + 13 * index, "text-anchor": anchor }, text));
  });
  const bands = hasBand && splitIntoSegments(curves, "low").map((segment) =>
    createSvg("polygon", { class: "band", points: `${formatPoints(segment, "low")} ${formatPoints(segment.toReversed(), "high")}` }));
  const lines = seriesNames.map((name) => splitIntoSegments(curves, name).map((segment) => {
    const isDot = scaleX(segment.at(-1).time) - scaleX(segment[0].time) < 2;
    return createSvg("polyline", { class: isDot ? `${name} dot` : name, points: formatPoints(segment, name) });
  }));
  return createSvg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, valueAxis, timeAxis, bands, lines);
}
