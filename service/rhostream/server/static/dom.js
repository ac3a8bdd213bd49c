// Element construction and DOM reconciliation.

// Children are appended as nodes or as text and never parsed, so user input cannot inject HTML.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) setAttribute(element, name, value);
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// The page's content security policy forbids style attributes, but allows `style.cssText`.
function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

export const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const renderNote = (...children) => createHtml("p", { class: "muted" }, children);

// Each entry is { swatch, text }, where `swatch` has the attributes of the color sample.
export const renderLegend = (entries) =>
  createHtml("div", { class: "legend" }, entries.map(({ swatch, text }) => createHtml("span", {}, createHtml("i", swatch), text)));

// `columns` maps each heading to its CSS classes. A row with a key keeps its elements when it moves.
export function renderTable(columns, rows, getRowKey = () => "") {
  const classNames = Object.values(columns);
  const renderRow = (tag, cells, key) =>
    createHtml("tr", { "data-key": key }, cells.map((cell, index) => createHtml(tag, { class: classNames[index] }, cell)));
  const header = renderRow("th", Object.keys(columns), "");
  return createHtml("table", { class: "list" }, header, rows.map((cells, index) => renderRow("td", cells, getRowKey(index))));
}

// Patches only the nodes that differ, so that a refresh loses no click, focus or selection.
export function setChildren(parent, ...children) {
  const focusedElement = document.activeElement;
  patchChildren(parent, createHtml("div", {}, children));
  if (focusedElement !== document.activeElement && focusedElement.isConnected) focusedElement.focus({ preventScroll: true });
}

const getKey = (node) => node.dataset?.key;

function patchChildren(parent, template) {
  const oldNodes = [...parent.childNodes];
  const nodesByKey = new Map(oldNodes.map((node) => [getKey(node), node]));
  const unkeyedNodes = oldNodes.filter((node) => !getKey(node));
  const newNodes = [...template.childNodes].map((node) => patchNode(getKey(node) ? nodesByKey.get(getKey(node)) : unkeyedNodes.shift(), node));
  const newNodeSet = new Set(newNodes);
  for (const node of oldNodes) if (!newNodeSet.has(node)) node.remove();
  newNodes.forEach((node, index) => parent.childNodes[index] === node || parent.insertBefore(node, parent.childNodes[index] ?? null));
}

// Returns `node` updated to match `template`, or `template` itself if their node names differ.
function patchNode(node, template) {
  if (node?.nodeName !== template.nodeName) return template;
  if (template instanceof Text) return node.data === template.data ? node : Object.assign(node, { data: template.data });
  for (const name of node.getAttributeNames()) if (!template.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of template.attributes) if (node.getAttribute(name) !== value) setAttribute(node, name, value);
  patchChildren(node, template);
  return node;
}
