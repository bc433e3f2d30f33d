// Fills each table with the rows of the chosen budget, in the chosen order.

// The same table of another data set or threat has the same headings, and shares its order.
function kindOf(table) {
  const titles = all("th", table).slice(0, 2).map((heading) => heading.textContent);
  return [table.id.match(/^(by-)?[a-z0-9]+/)[0], ...titles].join(" ");
}

const unsortedRows = new Map(all(".table").map((table) => [table, all("tbody tr", table)]));

function fillTable(table, eps) {
  const byBudget = data.tables[table.dataset.block];
  if (!byBudget) return table.querySelector("tbody").append(...unsortedRows.get(table));
  const headings = all("th", table);
  const cellOf = (cell, i) => {
    const swatch = headings[i].textContent === "Model" ? [swatchOf(cell)] : [];
    const content = Array.isArray(cell) ? element("b", {}, ...cell) : cell;
    return element("td", { className: headings[i].className }, ...swatch, content);
  };
  const rows = new Map(byBudget).get(eps) ?? [];
  table.querySelector("tbody").replaceChildren(...rows.map((row) => element("tr", {}, ...row.map(cellOf))));
}

// On a phone a cell may wrap, and would otherwise do so at the dash inside its interval.
function keepIntervalsWhole(table) {
  for (const holder of all("td.number, td.number > b", table)) {
    const [, figure, interval] = (!holder.children.length && holder.textContent.match(/^(.+ )(\([\d.]+–[\d.]+\))$/)) || [];
    if (interval) holder.replaceChildren(figure, element("span", { className: "interval" }, interval));
  }
}

function numberIn(cell) {
  const [, top, bottom] = cell.textContent.replaceAll(",", "").match(/^([-+]?\d[\d.]*(?:e[-+]?\d+)?)(?:\/(\d+))?/) ?? [];
  return top === undefined ? Infinity : top / (bottom ?? 1);
}

// `column` counts from 1, and is negative for descending order.
function sortTable(table, column) {
  const headings = all("th", table);
  const i = Math.abs(column) - 1;
  for (const heading of headings) heading.removeAttribute("aria-sort");
  if (!headings[i]) return;
  headings[i].setAttribute("aria-sort", column > 0 ? "ascending" : "descending");
  // Cells that start with a number go by its value, and come before those that hold words.
  // Two cells of words differ by Infinity - Infinity, which is NaN, so their text decides.
  const order = (a, b) => numberIn(a) - numberIn(b) || a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  const body = table.querySelector("tbody");
  const isAbsent = (row) => row.cells[i].textContent === "–"; // Empty cells come last in either order.
  const compare = (a, b) => isAbsent(a) - isAbsent(b) || Math.sign(column) * order(a.cells[i], b.cells[i]);
  body.append(...[...body.rows].sort(compare));
}

// Phones hide scroll bars, so a table that is cut off would look complete without this note.
function noteCutOffTables() {
  const cutOff = all(".table:not([hidden]) .scroll").map((box) => {
    const more = [box.scrollHeight > box.clientHeight + 1 && "rows", box.scrollWidth > box.clientWidth + 1 && "columns"];
    return [box.parentNode, more.filter(Boolean).join(" and ")];
  });
  for (const [table, more] of cutOff) {
    if (more) table.dataset.more = more;
    else delete table.dataset.more;
  }
}
