// The explanation of an agent's action in one state.
import { createHtml, renderNote, renderTable } from "./dom.js";
import { capitalizeText, formatCount, formatLabel, formatNumber, formatPercent } from "./format.js";

const COLUMNS = { action: "wrap", value: "number", "±": "number", tries: "number", chance: "number" };
const MAX_ACTIONS = 8;
const PLACEHOLDER_BY_REASON = { "the rule": "your rule's action", nobody: "no action", exploring: "any action" };

const renderAction = (action) => createHtml("strong", {}, formatLabel(action));

export function renderExplanation({ action, actions, because, best, reason, rule, unsure }) {
  const isActionUnknown = action === null || (best === null && reason === "exploring");
  const isPinned = (entry) => [action, best, rule].includes(entry.action);
  const topEntries = actions
    .toSorted((a, b) => isPinned(b) - isPinned(a) || b.probability - a.probability || (b.value ?? -1e300) - (a.value ?? -1e300))
    .slice(0, MAX_ACTIONS);
  const rows = actions.filter((entry) => topEntries.includes(entry)).map((entry) => [
    [formatLabel(entry.action), entry.action === rule && createHtml("span", { class: "muted" }, " · your rule")],
    formatNumber(entry.value),
    formatNumber(entry.uncertainty, 2),
    entry.tries === null ? "–" : formatCount(entry.tries),
    entry.allowed ? formatPercent(entry.probability, 3) : "not allowed",
  ]);
  return [
    createHtml("p", {}, "Here it would take ", isActionUnknown ? PLACEHOLDER_BY_REASON[reason] : renderAction(action), " ",
      createHtml("span", { class: "badge" }, reason), ` ${capitalizeText(because)}.`,
      best !== null && best !== action && [" The learner recommends ", renderAction(best), "."]),
    unsure && createHtml("p", { class: "warning" }, `The learner is unsure of ${formatLabel(best)}, since ${unsure}.`),
    renderTable(COLUMNS, rows),
    actions.length > MAX_ACTIONS && renderNote(`${formatCount(actions.length - MAX_ACTIONS)} more actions are no likelier than these.`),
  ];
}
