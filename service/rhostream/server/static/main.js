// Polls the service once a second. Up to MAX_CARDS agents each get a card; more get a table to select from.
import { fetchJson } from "./api.js";
import { AgentCard } from "./card.js";
import { createHtml, renderNote, renderTable, setChildren } from "./dom.js";
import { formatCount, formatNumber, formatTime } from "./format.js";
import { compareHealth, renderHealthBadge, renderHealthIssues } from "./health.js";

const MAX_CARDS = 3;
const REFRESH_MS = 1000;
const COLUMNS = { agent: "wrap", health: "wrap", rho: "number wide", earning: "number wide", saved: "number wide", "steps a second": "number wide" };
const getElement = (id) => document.getElementById(id);
const cardsByName = new Map();
let service, agents;

function getSelectedName() {
  return new URLSearchParams(`name=${location.hash.slice(1)}`).get("name");
}

function describeUnhealthyAgents(unhealthyAgents) {
  if (agents.length === 1) return `${unhealthyAgents[0].name} needs attention`;
  return `${unhealthyAgents.length} of ${agents.length} agents ${unhealthyAgents.length === 1 ? "needs" : "need"} attention`;
}

function updateHeader(level, text) {
  setChildren(getElement("connection"), text);
  getElement("connection").className = `badge ${level}`;
}

function updateHealth() {
  const unhealthyAgents = agents.filter((agent) => agent.health.troubles.length);
  const worstLevel = [service, ...agents].sort(compareHealth)[0].health.level;
  const serviceSummary = service.health.troubles.length > 0 && service.health.state;
  const agentSummary = unhealthyAgents.length > 0 && describeUnhealthyAgents(unhealthyAgents);
  const summary = [serviceSummary, agentSummary].filter(Boolean).join("; ");
  updateHeader(worstLevel, summary || (agents.length ? "all is well" : "standing by"));
  setChildren(getElement("count"), agentSummary || `${formatCount(agents.length)} agents`);
  setChildren(getElement("issues"), renderHealthIssues(service.health.troubles));
}

function updateAgentTable() {
  const filterText = getElement("filter").value.toLowerCase();
  const matches = agents.filter((agent) => agent.name.toLowerCase().includes(filterText));
  const rows = matches.map(({ name, health, ...agent }) => [
    createHtml("a", { href: `#${encodeURIComponent(name)}`, "aria-current": name === getSelectedName() }, name),
    [renderHealthBadge(health), createHtml("span", { class: "cause" }, health.troubles[0]?.text)],
    ...[agent.rho, agent.reward_rate, agent.cumulative_advantage, agent.rate].map((value) => formatNumber(value ?? null)),
  ]);
  // A row must not move between the press and the release of a click.
  if (!getElement("agents").matches(":active")) setChildren(getElement("agents"), renderTable(COLUMNS, rows, (index) => matches[index].name));
}

function getEmptyStateMessage(name) {
  if (service.elsewhere.includes(name)) return `The agent “${name}” is not running on this instance now.`;
  if (name) return `There is no agent “${name}” here.`;
  if (!agents.length) return `This instance runs no agent now. It stands by for ${service.elsewhere.join(", ")}.`;
  return "Choose an agent to see what it does, and why.";
}

function updateCards() {
  const selectedName = getSelectedName();
  const defaultAgents = agents.length > MAX_CARDS ? [] : agents;
  const visibleAgents = selectedName ? agents.filter((agent) => agent.name === selectedName) : defaultAgents;
  const backLink = selectedName && defaultAgents.length > visibleAgents.length && createHtml("a", { href: "#" }, "All agents");
  const message = !visibleAgents.length && `${getEmptyStateMessage(selectedName)} `;
  setChildren(getElement("notice"), (backLink || message) && renderNote(message, backLink));
  for (const [name, card] of cardsByName) {
    if (!visibleAgents.some((agent) => agent.name === name) && cardsByName.delete(name)) card.element.remove();
  }
  visibleAgents.forEach((agent, index) => {
    if (!cardsByName.has(agent.name)) cardsByName.set(agent.name, new AgentCard(agent.name));
    const card = cardsByName.get(agent.name);
    const currentElement = getElement("cards").children[index] ?? null;
    if (currentElement !== card.element) getElement("cards").insertBefore(card.element, currentElement);
    card.update(agent, service.health);
  });
}

function updateAgentViews() {
  if (!service) return;
  getElement("overview").hidden = agents.length <= MAX_CARDS;
  updateAgentTable();
  updateCards();
}

async function refreshPage() {
  const responses = await Promise.all([fetchJson(["service"]), fetchJson(["agents"])]).catch(console.warn);
  document.body.classList.toggle("stale", !responses);
  if (!responses) return updateHeader("failing", `the service does not answer${service ? `; last update at ${formatTime(service.now)}` : ""}`);
  [service, agents] = responses;
  agents.sort((a, b) => compareHealth(a, b) || a.name.localeCompare(b.name, "en", { numeric: true }));
  updateHealth();
  updateAgentViews();
}

addEventListener("hashchange", () => {
  updateAgentViews();
  getElement("cards").querySelector(".title")?.scrollIntoView({ block: "nearest" });
});
getElement("filter").addEventListener("input", updateAgentViews);
for (;;) {
  await refreshPage();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
