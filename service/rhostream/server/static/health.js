// Renders the health that the service reports. The page does not assess health itself.
import { createHtml } from "./dom.js";
import { capitalizeText } from "./format.js";

const LEVELS = ["failing", "warning", "ok"];

export const compareHealth = (a, b) => LEVELS.indexOf(a.health.level) - LEVELS.indexOf(b.health.level);

export const renderHealthBadge = (health) => createHtml("span", { class: `badge ${health.level}` }, health.state);

export const renderHealthIssues = (issues) =>
  issues.map(({ level, text, remedy }) =>
    createHtml("div", { class: `trouble ${level}` }, createHtml("strong", {}, capitalizeText(text)), createHtml("p", {}, remedy)));
