// DOM and number formatting helpers. Strings are only inserted as text nodes, so a name cannot inject markup.
"use strict";

const byId = (id) => document.getElementById(id);

function populateElement(element, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

const html = (tag, attributes = {}, ...children) => populateElement(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const formatNumber = (value) => (value && Math.abs(value) < 1e-4 ? value.toExponential(1) : compact.format(value));
const formatInteger = (value) => value.toLocaleString("en");
const formatPercent = (value) => `${+(100 * value).toFixed(1)}%`;
const formatBytes = (value) => {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${+(value / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
};

const formatExact = (value) => value.toLocaleString("en", { maximumSignificantDigits: 15 });
const getThemeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// Replaces the children only if `content` has changed, so that polling closes no menu.
function updateChildren(element, content, makeChildren) {
  const contentKey = JSON.stringify(content);
  if (element.contentKey === contentKey) return;
  element.contentKey = contentKey;
  element.replaceChildren(...makeChildren());
}

// Gives `parent` one child for each key, in order. A key's child is made once and never moved, so it keeps the focus.
function updateKeyedChildren(parent, keys, makeChild) {
  const children = new Map([...parent.children].map((child) => [child.key, child]));
  for (const [key, child] of children) if (!keys.includes(key)) child.remove();
  return keys.map((key, index) => {
    const child = children.get(key) ?? Object.assign(makeChild(key), { key });
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    return child;
  });
}
