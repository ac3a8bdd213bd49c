// The top of an agent's card: its advantage and metrics, or instructions if it has no transitions.
import { createHtml, renderNote } from "./dom.js";
import { capitalizeText, formatCount, formatDate, formatInterval, formatNumber, formatPercent, formatTime, joinClauses } from "./format.js";

const UNIT_LABELS = { step: "a step", time: "a unit of time", episode: "an episode" };

const renderTile = (name, value, note, level = "") => createHtml("div", {},
  createHtml("span", { class: "muted" }, name), createHtml("strong", { class: level }, value), createHtml("small", {}, note));

export function renderAdvantage(agent) {
  if (agent.advantage_verdict === null) return null;
  const [low, high] = agent.advantage_interval ?? [0, 0];
  const level = low > 0 ? "ok" : high < 0 ? "failing" : "";
  const [verdict, cause] = agent.advantage_verdict.split(/: |, since /);
  const shareNote = agent.learner_share !== null && `it gets ${formatPercent(agent.learner_share)} of the turns`;
  return createHtml("div", { class: `figures advantage ${level}` },
    renderTile("the learner", capitalizeText(verdict), cause ?? shareNote, level),
    renderTile("saved so far", formatNumber(agent.cumulative_advantage), "against your rule, learning included"),
    renderTile(`advantage ${UNIT_LABELS[agent.rho_unit]}`, formatNumber(agent.advantage, 3), formatInterval(agent.advantage_interval)));
}

export function renderMetrics(agent) {
  const startTime = `${formatDate(agent.counted_since)}, ${formatTime(agent.counted_since, "short")}`;
  const lossNote = `${formatCount(agent.missing)} missing; ${formatCount(agent.rejected)} refused since the start on ${startTime}`;
  const lossIssue = agent.health.troubles.find(({ kind }) => ["refusing", "missing"].includes(kind));
  return createHtml("div", { class: "figures" },
    renderTile(`rho, ${UNIT_LABELS[agent.rho_unit]}`, formatNumber(agent.rho), joinClauses(agent.verdict, formatInterval(agent.rho_interval))),
    renderTile("earning", formatNumber(agent.reward_rate), agent.transitions > 10000 ? "over about the last 10,000 steps" : "over all its steps"),
    renderTile("acting", agent.acting === "baseline" ? "your rule" : agent.acting, agent.reason ?? `the mode is ${agent.mode}`),
    renderTile("transitions", formatCount(agent.transitions), joinClauses(
      `${formatNumber(agent.rate, 3)} a second`,
      agent.relearning !== null && `relearning, ${formatPercent(agent.relearning)} done`,
      agent.out_of_range && `${formatCount(agent.out_of_range)} readings out of range`,
      agent.outliers && `${formatCount(agent.outliers)} wild values set aside`)),
    renderTile("lost", formatCount(agent.missing + agent.rejected), lossNote, lossIssue?.level));
}

export function renderOnboarding(agent, example) {
  const introduction = createHtml("p", {}, createHtml("strong", {}, "Rho"),
    " is the reward that this agent expects to earn for each step, on average and in the long run. " +
    "It appears with the first transition: a state, the action taken in it, the reward, and the next state.");
  if (agent.inputs.length) return [introduction, createHtml("p", {}, "This agent makes its own from the inputs below, one at each tick.")];
  const placeholderNote = example.placeholders.length > 0 && ` Put your own in place of ${example.placeholders.join(" and ")}.`;
  return [
    introduction,
    createHtml("h3", {}, "Publish a message like this to ", createHtml("code", {}, example.topic)),
    createHtml("pre", { class: "message" }, example.message),
    createHtml("h3", {}, "From a shell"),
    createHtml("pre", { class: "command" }, example.command),
    renderNote("It is learned like any other, so give a real agent real values.", placeholderNote),
  ];
}
