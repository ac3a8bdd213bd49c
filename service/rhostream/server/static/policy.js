// The policy panel. One selected state determines both the policy slice and the explanation.
import { Poller } from "./api.js";
import { createHtml, renderNote, setChildren } from "./dom.js";
import { renderExplanation } from "./explanation.js";
import { formatLabel } from "./format.js";
import { renderGrid } from "./grid.js";

const REFRESH_MS = 2500;
const ARROW_KEY_OFFSETS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const MAX_SELECT_OPTIONS = 200;

export class PolicyPanel {
  state = new Map(); // field name to text; while it is empty, the service selects a state that has data
  axisNames = [];
  nextRefreshTime = 0;
  isStateTyped = false; // entered in the form, rather than selected in the grid or by the service
  isFormCurrent = false;
  axisSelectors = createHtml("div", { class: "controls" });
  grid = createHtml("div");
  form = createHtml("form", { class: "controls" });
  explanation = createHtml("div", { class: "why", "aria-live": "polite" });

  constructor(fetchResource) {
    const title = createHtml("div", { class: "title" }, createHtml("h3", {}, "What it does, and why"), this.axisSelectors);
    this.element = createHtml("div", {}, title, this.grid, this.form, this.explanation);
    this.slicePoller = new Poller({
      fetchData: () => fetchResource("picture", [
        ...[...this.state].map(([name, value]) => [`at.${name}`, value]),
        ...this.axisNames.map((name) => ["axis", name]),
      ]),
      onData: (policySlice) => this.handleSlice(policySlice),
      onError: (message) => this.handleError(message),
    });
    this.explanationPoller = new Poller({
      fetchData: () => fetchResource("explain", [...this.state]),
      onData: (explanation) => setChildren(this.explanation, renderExplanation(explanation)),
      onError: (message) => this.handleError(message),
    });
    this.addEventListeners();
  }

  addEventListeners() {
    for (const type of ["focusin", "click"]) this.grid.addEventListener(type, ({ target }) => target.dataset.cell && this.selectCell(target));
    this.grid.addEventListener("click", ({ target }) => {
      if (target.dataset.field) this.requestState([...this.state, [target.dataset.field, target.value]]);
    });
    this.grid.addEventListener("keydown", (event) => {
      if (!(event.key in ARROW_KEY_OFFSETS && event.target.dataset.cell)) return;
      const [rowOffset, columnOffset] = ARROW_KEY_OFFSETS[event.key];
      const cell = event.target.parentElement;
      const row = cell.closest("table").rows[cell.parentElement.rowIndex + rowOffset];
      row?.cells[cell.cellIndex + columnOffset]?.querySelector("button")?.focus();
      event.preventDefault();
    });
    this.axisSelectors.addEventListener("change", () => {
      this.axisNames = [...this.axisSelectors.querySelectorAll("select")].map((select) => select.value);
      this.requestState(this.isStateTyped ? this.policySlice.state : this.state);
    });
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.isStateTyped = event.submitter.value === "typed";
      this.requestState(this.isStateTyped ? [...new FormData(this.form)].map(([name, text]) => [name.slice(1), text]) : []);
    });
  }

  update() {
    if (performance.now() < this.nextRefreshTime) return;
    this.nextRefreshTime = performance.now() + REFRESH_MS;
    this.slicePoller.refreshIfIdle();
  }

  // Requests the slice for a state that the service has not validated yet.
  requestState(entries) {
    this.state = new Map(entries);
    this.isFormCurrent = false;
    this.slicePoller.refresh();
  }

  // Selects a state whose values came from the service, and requests its explanation.
  selectState(entries) {
    this.state = new Map(entries.map(([name, value]) => [name, String(value)]));
    this.isStateTyped = false;
    this.updateForm();
    this.explanationPoller.refresh();
  }

  // A typed state is retained for correction. Any other state was invalidated by new settings.
  handleError(message) {
    setChildren(this.explanation, createHtml("p", { class: "failing" }, message));
    if (this.isStateTyped) return;
    this.state = new Map();
    this.isFormCurrent = false;
  }

  selectCell(button) {
    const indices = JSON.parse(button.dataset.cell);
    const { axes, state } = this.policySlice;
    if (!this.isStateTyped && axes.every((axis, dimension) => axis.selected === indices[dimension])) return;
    axes.forEach((axis, dimension) => (axis.selected = indices[dimension]));
    this.selectState([...state, ...axes.map((axis) => [axis.name, axis.values[axis.selected]])]);
    this.updateGrid();
    this.slicePoller.refresh(); // supersedes a pending response, which would revert the selection
  }

  handleSlice(policySlice) {
    this.isFormCurrent &&= JSON.stringify(policySlice.fields) === JSON.stringify(this.policySlice.fields);
    this.policySlice = policySlice;
    this.updateGrid();
    this.updateAxisSelectors(policySlice);
    if (this.isFormCurrent) this.explanationPoller.refreshIfIdle();
    else this.selectState(policySlice.state);
  }

  updateGrid() {
    setChildren(this.grid, renderGrid(this.policySlice, this.grid.clientWidth), renderRelevantFields(this.policySlice));
  }

  updateAxisSelectors({ state, axes }) {
    const renderSelector = (_, dimension) => createHtml("label", {}, ["across ", "down "][dimension],
      createHtml("select", {}, state.map(([name]) => createHtml("option", { value: name }, name))));
    setChildren(this.axisSelectors, state.length > axes.length && axes.map(renderSelector));
    this.axisSelectors.querySelectorAll("select").forEach((select, dimension) => {
      if (select.value !== axes[dimension].name) select.value = axes[dimension].name;
    });
  }

  updateForm() {
    const renderField = ([name], index) => {
      const declaration = this.policySlice.fields[index];
      const hasOptions = Array.isArray(declaration) && declaration.length <= MAX_SELECT_OPTIONS;
      const options = hasOptions && declaration.map((value) => createHtml("option", { value }, formatLabel(value)));
      // The "." prefix prevents a field from shadowing the form's property of the same name.
      return createHtml("label", {}, `${name} `, createHtml(hasOptions ? "select" : "input", { name: `.${name}` }, options));
    };
    setChildren(this.form, this.policySlice.state.map(renderField),
      createHtml("button", { value: "typed" }, "Explain"), createHtml("button", { value: "latest" }, "Latest"));
    for (const input of this.form.querySelectorAll("[name]")) input.value = this.state.get(input.name.slice(1));
    this.isFormCurrent = true;
  }
}

function renderRelevantFields({ state, matter: relevantFields }) {
  if (relevantFields === null) return null;
  if (!relevantFields.length) return renderNote("It has found no field that matters yet.");
  const ignoredFields = state.map(([name]) => name).filter((name) => !relevantFields.includes(name));
  return renderNote(`It found that these matter: ${relevantFields.join(", ")}.`, ignoredFields.length > 0 && ` It ignores ${ignoredFields.join(", ")}.`);
}
