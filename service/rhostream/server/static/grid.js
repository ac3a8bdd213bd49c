// A slice of the policy as a table of buttons. A cell without a recommended action shows its value.
import { createHtml, renderLegend } from "./dom.js";
import { formatLabel, formatNumber } from "./format.js";

const PALETTE = ["#a9c5f7", "#8fd3b0", "#f6b27a", "#e3b3e6", "#ede28a", "#94dbe6", "#f4a9b0", "#c5d98f"];
const MAX_UNWRAPPED_COLUMNS = 30;
const WRAPPED_COLUMN_COUNT = 25;
const MAX_LEGEND_ACTIONS = 12;
const CHARACTER_WIDTH_PX = 6.8;

const interpolateColor = (fraction) => `hsl(${215 - 190 * fraction} 70% 74%)`;
const isBaselineOverridden = (cell) => cell.action !== null && cell.rule !== null && cell.action !== cell.rule;
const getMaxLabelLength = (values) => Math.max(...values.map((value) => formatLabel(value).length));

// Returns a function from a cell to its { text, style }. Both are empty for an unvisited state.
function createCellFormatter({ actions, rows }) {
  const values = rows.flat().map((cell) => cell.value).filter((value) => value !== null);
  const minValue = Math.min(...values);
  const valueRange = Math.max(...values) - minValue || 1;
  const getActionColor = (action) => (actions.length > PALETTE.length ? interpolateColor(action / (actions.length - 1)) : PALETTE[action]);
  return ({ action, value }) => {
    if (action !== null) return { text: formatLabel(actions[action]), style: `--fill: ${getActionColor(action)}` };
    if (value === null) return { text: "", style: "" };
    return { text: formatNumber(value, 2), style: `--fill: ${interpolateColor((value - minValue) / valueRange)}` };
  };
}

function renderGridLegend(cells, formatCell) {
  const actions = [...new Set(cells.map((cell) => cell.action))].filter((action) => action !== null).sort((a, b) => a - b);
  const legendActions = actions.filter((_, index) => index % Math.ceil(actions.length / MAX_LEGEND_ACTIONS) === 0);
  const valueCells = cells.filter((cell) => cell.action === null && cell.value !== null).sort((a, b) => a.value - b.value);
  const extremeCells = [...new Set([valueCells[0], valueCells.at(-1)])].filter(Boolean);
  return renderLegend([
    ...legendActions.map((action) => formatCell({ action })).map(({ text, style }) => ({ swatch: { style }, text })),
    ...extremeCells.map(formatCell).map(({ text, style }) => ({ swatch: { style }, text: `value ${text}` })),
    cells.some((cell) => cell.unsure) && { swatch: { class: "unsure" }, text: "unsure" },
    cells.some(isBaselineOverridden) && { swatch: { class: "departs" }, text: "departs from your rule" },
    cells.some((cell) => !formatCell(cell).style) && { swatch: { class: "untried" }, text: "untried" },
  ].filter(Boolean));
}

function renderPagination(axes) {
  const renderButton = (field, value, text) => value !== null && createHtml("button", { "data-key": text, "data-field": field, value }, text);
  return createHtml("div", { class: "controls" }, axes.map(({ name, before, after }) =>
    [renderButton(name, before, `Lower ${name}`), renderButton(name, after, `Higher ${name}`)]));
}

const renderHeading = (scope, value) => createHtml("th", { scope, title: formatLabel(value), class: typeof value }, formatLabel(value));

export function renderGrid(policySlice, width) {
  const { axes, rows, actions } = policySlice;
  const [xAxis, yAxis] = axes;
  const cells = rows.flat();
  const formatCell = createCellFormatter(policySlice);
  const isWrapped = xAxis.values.length > MAX_UNWRAPPED_COLUMNS;
  const columnCount = isWrapped ? WRAPPED_COLUMN_COUNT : xAxis.values.length;
  const rowLabels = yAxis ? [yAxis.name, ...yAxis.values] : xAxis.values;
  const rowLabelWidth = Math.min(CHARACTER_WIDTH_PX * (1 + getMaxLabelLength(rowLabels)), width / 4);
  const charactersPerCell = (width - rowLabelWidth) / columnCount / CHARACTER_WIDTH_PX;
  const canFitText = cells.every((cell) => formatCell(cell).text.length <= charactersPerCell);

  // `indices` has one index per axis.
  function renderCell(...indices) {
    const cell = rows[indices[1] ?? 0][indices[0]];
    const { text, style } = formatCell(cell);
    const stateLabel = axes.map((axis, dimension) => `${axis.name} ${formatLabel(axis.values[indices[dimension]])}`).join(", ");
    const descriptions = [
      (cell.action === null && text ? `value ${formatNumber(cell.value)}` : text) || "untried",
      cell.unsure && "unsure",
      isBaselineOverridden(cell) && `your rule takes ${formatLabel(actions[cell.rule])}`,
    ];
    const title = `${stateLabel}: ${descriptions.filter(Boolean).join(", ")}`;
    const isSelected = axes.every((axis, dimension) => axis.selected === indices[dimension]);
    const className = [!style && "untried", cell.unsure && "unsure", isBaselineOverridden(cell) && "departs"].filter(Boolean).join(" ");
    const attributes = { title, style, class: className, "aria-label": title, "aria-pressed": isSelected, tabindex: isSelected ? 0 : -1 };
    return createHtml("td", {}, createHtml("button", { ...attributes, "data-cell": JSON.stringify(indices) }, canFitText && text));
  }

  const xIndices = [...xAxis.values.keys()];
  let tableRows;
  if (isWrapped) {
    tableRows = xIndices.filter((x) => x % columnCount === 0).map((firstX) =>
      [renderHeading("row", xAxis.values[firstX]), xIndices.slice(firstX, firstX + columnCount).map((x) => renderCell(x))]);
  } else {
    const labelStride = typeof xAxis.values[0] === "number" ? Math.ceil((getMaxLabelLength(xAxis.values) + 1) / charactersPerCell) : 1;
    const header = [renderHeading("row", yAxis?.name ?? ""), xAxis.values.map((value, x) => renderHeading("col", x % labelStride ? "" : value))];
    const body = yAxis
      ? yAxis.values.map((value, y) => [renderHeading("row", value), xIndices.map((x) => renderCell(x, y))])
      : [[renderHeading("row", ""), xIndices.map((x) => renderCell(x))]];
    tableRows = [header, ...body];
  }
  const table = createHtml("table", { class: tableRows.length > 9 ? "policy dense" : "policy", style: `--row-label-width: ${rowLabelWidth}px` },
    createHtml("caption", {}, xAxis.name), tableRows.map((row) => createHtml("tr", {}, row)));
  return [table, renderGridLegend(cells, formatCell), renderPagination(axes)];
}
