// Building the page from users' text, which only ever enters it as text nodes and attributes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function press(buttons, chosen) {
  [...buttons].forEach((button, place) => button.setAttribute("aria-pressed", place === chosen));
}

const withSign = (value, text) => (Number(text) === 0 ? "" : value < 0 ? "−" : "+") + text;

export const signed = (value) => withSign(value, Math.abs(value).toFixed(2));

/** Two significant digits, since one patch in 100,000 contributes very little. */
export function small(value) {
  const size = Math.abs(value);
  if (size === 0 || size >= 0.1) return signed(value);
  return withSign(value, size < 1e-4 ? size.toExponential(1) : size.toPrecision(2));
}

export const times = (value) => `${value.toFixed(value < 10 ? 2 : 0)}×`;

export const duration = (time) => time.toFixed(time < 1 ? 2 : time < 100 ? 1 : 0);

export const headName = (head) => (head ? `head ${head}` : "all heads");

/** In the order in which the server stacks them. */
export const MEASURES = [
  { name: "Contribution", format: small, ends: ["lowers risk", "raises risk"] },
  { name: "Attention", format: times, ends: ["ignored", "uniform", "attended"] },
  { name: "Patch risk", format: small, ends: ["lower risk", "higher risk"] },
];
export const ATTENTION = 1;
