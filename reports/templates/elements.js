// The other scripts share these helpers. Names are users' text, so they only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A whole series of checkpoints is not among the models, and is drawn in the style of the first.
const placeOf = (model) => Math.max(data.models.indexOf(model), 0);
const colourOf = (model) => `var(--model-${placeOf(model) % 12})`;

function swatchOf(model) {
  const swatch = element("i", { className: "swatch" });
  swatch.style.color = colourOf(model);
  return swatch;
}
