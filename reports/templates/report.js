// Keeps the reader's choices in the address, after the #, and makes the page follow them.

const [picker, datasetPicker, threatPicker, epsPicker] = ["picker", "dataset", "threat", "eps"].map((id) => document.getElementById(id));
const state = { choice: undefined, eps: undefined, hidden: new Set(), orders: new Map() };
let turn = 0;

// A data set, threat or budget that the run lacks falls back to the default.
function choose(dataset, threat, eps) {
  const ofDataset = data.choices.filter((choice) => choice.dataset === dataset);
  const offered = ofDataset.length ? ofDataset : data.choices;
  state.choice = offered.find((choice) => choice.threat === threat) ?? offered[0];
  const isOffered = state.choice?.budgets.some(([budget]) => budget === eps);
  state.eps = isOffered ? eps : state.choice?.headline ?? undefined;
}

function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  choose(address.get("dataset"), address.get("threat"), parseFloat(address.get("eps")));
  state.hidden = new Set(address.getAll("hide"));
  const orders = address.getAll("sort").map((text) => text.match(/^(-?\d+) (.*)$/)).filter(Boolean);
  state.orders = new Map(orders.map(([, column, kind]) => [kind, Number(column)]));
}

function writeAddress() {
  const { choice, eps, hidden, orders } = state;
  const pairs = choice ? [["dataset", choice.dataset], ["threat", choice.threat]] : [];
  if (eps !== undefined) pairs.push(["eps", eps]);
  pairs.push(...[...hidden].map((model) => ["hide", model]));
  pairs.push(...[...orders].map(([kind, column]) => ["sort", `${column} ${kind}`]));
  history.replaceState(null, "", `#${new URLSearchParams(pairs)}`);
}

function offer(select, pairs, chosen) {
  select.replaceChildren(...pairs.map(([value, text]) => new Option(text, value, false, value === chosen)));
  select.parentNode.hidden = pairs.length < (select === epsPicker ? 1 : 2);
}

function showPicker() {
  const { choice, eps } = state;
  const datasets = new Set(data.choices.map((other) => other.dataset));
  const siblings = data.choices.filter((other) => other.dataset === choice.dataset);
  offer(datasetPicker, [...datasets].map((name) => [name, name]), choice.dataset);
  offer(threatPicker, siblings.map((other) => [other.threat, other.threat_label]), choice.threat);
  offer(epsPicker, choice.budgets, eps);
  picker.hidden = all(":scope > label", picker).every((label) => label.hidden);
}

function showBlocks() {
  for (const block of all("[data-dataset], [data-threat], [data-budgets]")) {
    const { dataset = state.choice.dataset, threat = state.choice.threat, budgets } = block.dataset;
    const hasBudget = budgets?.split(" ").map(Number).includes(state.eps) ?? true;
    block.hidden = !(dataset === state.choice.dataset && threat === state.choice.threat && hasBudget);
  }
  for (const link of all("nav a")) {
    const section = document.querySelector(link.hash);
    link.hidden = section.hidden = !section.querySelector(":is(section, details) > :not(h2, details, summary, [hidden])");
  }
}

// Fits the tables and the charts to the size that they have now.
async function layOut() {
  noteCutOffTables();
  const thisTurn = ++turn;
  const figures = all(".chart:not([hidden], details:not([open]) *)");
  const distance = (figure) => Math.abs(figure.getBoundingClientRect().top);
  document.body.dataset.charts = "drawing";
  for (const figure of figures.sort((a, b) => distance(a) - distance(b))) {
    await drawChart(figure, state.eps, state.hidden, () => thisTurn !== turn);
  }
  if (thisTurn === turn) document.body.dataset.charts = "drawn";
}

function show() {
  if (state.choice) {
    showPicker();
    showBlocks();
  }
  for (const table of all(".table:not([hidden])")) {
    fillTable(table, state.eps);
    keepIntervalsWhole(table);
    sortTable(table, state.orders.get(kindOf(table)) ?? 0);
  }
  filterModels(state.eps, state.hidden);
  valuesBox.hidden = true;
  return layOut();
}

// A choice changes the height of the blocks above the reader, so the page scrolls to keep their place.
function change(action) {
  const topOf = (block) => block.getBoundingClientRect().top;
  const focused = document.activeElement.closest(".table, .chart, .album");
  const underPicker = (block) => block.getBoundingClientRect().bottom > (picker?.offsetHeight ?? 0);
  const blockInUse = focused && underPicker(focused) && topOf(focused) < innerHeight && focused;
  const topBlock = all(":is(section, details) > :not(details)").find(underPicker);
  const topSection = all("section").find(underPicker);
  // The first of these that is still shown after the change is the one that stays in place.
  const tops = new Map([blockInUse, topBlock, topSection].filter(Boolean).map((block) => [block, topOf(block)]));
  action();
  show();
  writeAddress();
  const kept = [...tops.keys()].find((block) => block.offsetParent);
  if (kept && scrollY) scrollBy(0, topOf(kept) - tops.get(kept));
}

// An address such as #classes names a section. Charts above it grow as they are drawn, so it scrolls twice.
async function followAddress() {
  const section = all("section").find(({ id }) => `#${id}` === location.hash);
  if (!section || !state.choice) readAddress(); // A section's address holds no choices, so those that were made stay.
  const drawing = show();
  section?.scrollIntoView();
  await drawing;
  section?.scrollIntoView();
}

const toggleModel = (model) => change(() => state.hidden.delete(model) || state.hidden.add(model));

for (const select of all("#picker select")) {
  select.addEventListener("change", () => {
    const eps = select === threatPicker ? undefined : parseFloat(epsPicker.value);
    change(() => choose(datasetPicker.value, threatPicker.value, eps));
  });
}
modelBoxes.forEach((box, i) => box.addEventListener("change", () => toggleModel(data.models[i])));
for (const button of all("#model-filter button")) {
  button.addEventListener("click", () => change(() => (state.hidden = new Set(button.value === "all" ? [] : data.models))));
}
for (const heading of all("th")) {
  const [kind, column] = [kindOf(heading.closest(".table")), heading.cellIndex + 1];
  heading.addEventListener("click", () => change(() => state.orders.set(kind, state.orders.get(kind) === column ? -column : column)));
}
for (const figure of all(".chart")) makeLegend(figure, toggleModel);
for (const grid of all(".cards:not(#verdict *), .histograms .panels")) addShowAllButton(grid, change);
for (const fold of all("details")) fold.addEventListener("toggle", layOut);
for (const link of all("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault(); // Following the link would overwrite the choices in the address.
    document.querySelector(`${link.hash} h2`).focus({ preventScroll: true });
    document.querySelector(link.hash).scrollIntoView();
  });
}
addEventListener("hashchange", followAddress);
addEventListener("resize", layOut);
followAddress();
