// Tables: the rows of the chosen budget, in the chosen order.

// The same table of another data set or threat has the same headings, and shares its order.
function kindOf(table) {
  const titles = all("th", table).slice(0, 2).map((heading) => heading.textContent);
  return [table.id.match(/^(by-)?[a-z0-9]+/)[0], ...titles].join(" ");
}

function fillTable(table, eps) {
  const byBudget = data.tables[table.dataset.block];
  if (!byBudget) return;
  const headings = all("th", table);
  const cellOf = (cell, at) => {
    const swatch = headings[at].textContent === "Model" ? [swatchOf(cell)] : [];
    const content = Array.isArray(cell) ? element("b", {}, ...cell) : cell;
    return element("td", { className: headings[at].className }, ...swatch, content);
  };
  const rows = new Map(byBudget).get(eps) ?? [];
  table.querySelector("tbody").replaceChildren(...rows.map((row) => element("tr", {}, ...row.map(cellOf))));
}

function numberIn(cell) {
  const [, top, bottom] = cell.textContent.replaceAll(",", "").match(/^([-+]?[\d.]+(?:e[-+]?\d+)?)(?:\/(\d+))?/) ?? [];
  return top === undefined ? -Infinity : top / (bottom ?? 1);
}

// `column` counts from 1, and is negative for a falling order.
function sortTable(table, column) {
  const headings = all("th", table);
  const at = Math.abs(column) - 1;
  for (const heading of headings) heading.removeAttribute("aria-sort");
  if (!headings[at]) return;
  headings[at].setAttribute("aria-sort", column > 0 ? "ascending" : "descending");
  const order = headings[at].classList.contains("number")
    ? (a, b) => numberIn(a) - numberIn(b) || 0
    : (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  const body = table.querySelector("tbody");
  const isAbsent = (row) => row.cells[at].textContent === "–"; // last in either order
  const compare = (a, b) => isAbsent(a) - isAbsent(b) || Math.sign(column) * order(a.cells[at], b.cells[at]);
  body.append(...[...body.rows].sort(compare));
}
