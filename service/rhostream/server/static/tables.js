// The tables of an agent's card.
import { createHtml, renderNote, renderTable } from "./dom.js";
import { formatAge, formatCount, formatLabel, formatNumber } from "./format.js";

const MAX_ROWS = 8;
const ACTOR_LABELS = { baseline: "your rule", learner: "learner", source: "source" };

export function renderDecisions(agent, { records }) {
  if (!records.length) return renderNote("Its history is empty, or is not kept.");
  const columns = { when: "", state: "wrap", action: "wrap", "chosen by": "", reward: "number wide" };
  return renderTable(columns, records.toReversed().map((record) => [
    formatAge(agent.now - record.time),
    Object.entries(record.state).map(([name, value]) => `${name} ${formatLabel(value, 4)}`).join(", "),
    formatLabel(record.action),
    ACTOR_LABELS[record.chosen_by],
    formatNumber(record.reward, 3),
  ]));
}

const renderTablePanel = ({ name, title, columns, rows, note }) => rows.length > 0 &&
  createHtml("div", { "data-key": name, class: name }, createHtml("h3", {}, title), renderTable(columns, rows), note && renderNote(note));

const renderInputValue = ({ problem, value }) => (problem ? createHtml("span", { class: "warning" }, problem) : formatLabel(value));

export function renderStatusTables(agent) {
  const formatTimeSince = (time) => formatAge(agent.now - time);
  const sources = agent.inputs.length ? [] : agent.sources.slice(0, MAX_ROWS);
  return [
    renderTablePanel({
      name: "refusals",
      title: "Refused since the service started",
      columns: { when: "", times: "", source: "wrap", message: "wrap" },
      rows: agent.refusals.map(({ time, count, source, message }) => [formatTimeSince(time), formatCount(count), source, message]),
    }),
    renderTablePanel({
      name: "inputs",
      title: "Inputs",
      columns: { name: "wrap", value: "wrap", heard: "", topic: "wrap wide" },
      rows: agent.inputs.map((input) => [input.name, renderInputValue(input), input.age === null ? "never" : formatAge(input.age), input.topic]),
    }),
    renderTablePanel({
      name: "gaps",
      title: "Steps that were not learned",
      columns: { when: "", steps: "", cause: "wrap" },
      rows: agent.gaps.slice(0, MAX_ROWS).map((gap) => [formatTimeSince(gap.end), formatCount(gap.steps), gap.cause]),
    }),
    renderTablePanel({
      name: "sources",
      title: "Sources",
      columns: { name: "wrap", transitions: "number", "last heard": "number" },
      rows: sources.map((source) => [source.name, formatCount(source.transitions), formatTimeSince(source.seen)]),
      note: agent.active_sources > MAX_ROWS && `${formatCount(agent.active_sources)} are active.`,
    }),
  ];
}
