const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function applyPicks() {
  const dataset = document.getElementById("dataset").value;
  for (const block of all("[data-dataset]")) {
    block.classList.toggle("unpicked", block.dataset.dataset !== dataset);
  }
  const eps = document.querySelector("#picker label:not(.unpicked) .eps").value;
  for (const row of all(".table:not(.unpicked) tr[data-eps]")) row.hidden = row.dataset.eps !== eps;
}

function sortKey(cell) {
  const [, top, bottom] = cell.textContent.replaceAll(",", "").match(/^([-+]?[\d.]+(?:e[-+]?\d+)?)(?:\/(\d+))?/) ?? [];
  return top === undefined ? -Infinity : top / (bottom ?? 1);
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const rising = heading.getAttribute("aria-sort") !== "ascending";
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
  const order = heading.classList.contains("number")
    ? (a, b) => sortKey(a) - sortKey(b) || 0
    : (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  const at = heading.cellIndex;
  body.append(...[...body.rows].sort((a, b) => (rising ? 1 : -1) * order(a.cells[at], b.cells[at])));
}

for (const heading of all("th")) heading.addEventListener("click", () => sortBy(heading));
const picker = document.getElementById("picker");
if (picker) {
  picker.hidden = false;
  picker.addEventListener("change", applyPicks);
  applyPicks();
}
