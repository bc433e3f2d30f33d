// Hides the models that the reader has filtered out, and shows only the first few of many pictures.

const FEW = 6; // We chose this many cards or histograms, which fill about one screen of a desktop.
const modelBoxes = all("#model-filter input");
const opened = new WeakSet();

function filterTable(table, hidden) {
  const titles = all("th", table).map((heading) => heading.textContent);
  for (const row of all("tr", table)) {
    if (titles[0] === "Model") row.hidden = row.rowIndex > 0 && hidden.has(row.cells[0].textContent);
    else for (const cell of row.cells) cell.hidden = cell.cellIndex > 0 && hidden.has(titles[cell.cellIndex]);
  }
}

function addShowAllButton(grid, refresh) {
  const toggle = () => refresh(() => opened.delete(grid) || opened.add(grid));
  grid.after(element("button", { type: "button", className: "more", onclick: toggle }));
}

function filterGrid(grid, isWanted) {
  const wanted = [...grid.children].filter(isWanted);
  const button = grid.parentNode.querySelector(".more");
  const shown = button && !opened.has(grid) ? wanted.slice(0, FEW) : wanted;
  for (const child of grid.children) child.classList.toggle("filtered", !shown.includes(child));
  if (!button) return;
  button.hidden = wanted.length <= FEW;
  button.textContent = opened.has(grid) ? "Show fewer" : `Show all ${wanted.length}`;
}

function filterModels(eps, hidden) {
  for (const table of all(".table:not([hidden])")) filterTable(table, hidden);
  for (const grid of all(".cards:not(#verdict *)")) filterGrid(grid, (card) => !card.hidden && !hidden.has(card.dataset.model));
  for (const figure of all(".chart:not([hidden])")) {
    const { panels } = data.charts[figure.dataset.block];
    filterGrid(figure.querySelector(".panels"), (_, i) => seriesOf(panels[i], eps, hidden).length);
  }
  for (const note of all("[data-models]")) note.classList.toggle("filtered", JSON.parse(note.dataset.models).every((model) => hidden.has(model)));
  for (const button of all(".legend button")) button.ariaPressed = !hidden.has(button.value);
  modelBoxes.forEach((box, i) => (box.checked = !hidden.has(data.models[i])));
  const [label, count] = [document.getElementById("model-count"), modelBoxes.filter((box) => box.checked).length];
  if (label) label.textContent = count < modelBoxes.length ? `${count} of ${modelBoxes.length}` : `All ${count}`;
}
