// The detail view of one agent.
import { fetchJson, Poller } from "./api.js";
import { createHtml, renderNote, setChildren } from "./dom.js";
import { renderHealthBadge, renderHealthIssues } from "./health.js";
import { PolicyPanel } from "./policy.js";
import { renderAdvantage, renderMetrics, renderOnboarding } from "./summary.js";
import { renderDecisions, renderStatusTables } from "./tables.js";
import { TimelinePanel } from "./timeline.js";

const MAX_DECISIONS = 8;

export class AgentCard {
  constructor(name) {
    const fetchResource = (resource, query) => fetchJson(["agents", name, resource], query);
    this.summary = createHtml("div");
    this.onboarding = createHtml("div");
    this.decisions = createHtml("div");
    this.statusTables = createHtml("div");
    this.timelinePanel = new TimelinePanel(fetchResource);
    this.policyPanel = new PolicyPanel(fetchResource);
    const decisionPanel = createHtml("div", { class: "decisions" }, createHtml("h3", {}, "Last decisions"), this.decisions);
    this.dataPanels = [this.timelinePanel.element, this.policyPanel.element, decisionPanel];
    const panels = createHtml("div", { class: "panels" }, this.dataPanels, this.statusTables);
    this.element = createHtml("section", { class: "card", "data-agent": name }, this.summary, this.onboarding, panels);
    const createPoller = (resource, query, container, render) => new Poller({
      fetchData: () => fetchResource(resource, query),
      onData: (data) => setChildren(container, render(this.agent, data)),
      onError: (message) => setChildren(container, renderNote(message)),
    });
    this.examplePoller = createPoller("example", [], this.onboarding, renderOnboarding);
    this.historyPoller = createPoller("history", { last: MAX_DECISIONS }, this.decisions, renderDecisions);
  }

  // Omits the issues that are also in `serviceHealth`, because the page already shows them.
  update(agent, serviceHealth) {
    this.agent = agent;
    const issues = agent.health.troubles.filter(({ kind }) => !serviceHealth.troubles.some((issue) => issue.kind === kind));
    const heading = createHtml("h2", {}, createHtml("a", { href: `#${encodeURIComponent(agent.name)}` }, agent.name));
    const algorithm = createHtml("span", { class: "muted" }, agent.algorithm);
    const title = createHtml("div", { class: "title" }, heading, algorithm, renderHealthBadge(agent.health));
    const hasTransitions = agent.transitions > 0;
    setChildren(this.summary, title, createHtml("div", {}, renderHealthIssues(issues)), hasTransitions && [renderAdvantage(agent), renderMetrics(agent)]);
    setChildren(this.statusTables, !agent.set_aside && renderStatusTables(agent));
    for (const panel of this.dataPanels) panel.hidden = !hasTransitions;
    this.onboarding.hidden = agent.transitions !== 0;
    if (agent.transitions === 0) this.examplePoller.refreshIfIdle();
    if (!hasTransitions) return;
    this.timelinePanel.update(agent);
    this.policyPanel.update();
    if (!agent.store_failing) this.historyPoller.refreshIfIdle();
  }
}
