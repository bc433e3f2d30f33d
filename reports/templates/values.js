// Lists every series of a chart at the position that is nearest to the pointer, on hover or on a tap.

const drawings = new WeakMap();
const valuesBox = document.getElementById("values");

// Python wrote the tables and rounds a half to the even digit. toFixed differs only where a value ends in .25.
function percent(share) {
  const points = 100 * share;
  return `${(points % 1 === 0.25 ? points - 0.05 : points).toFixed(1)}%`;
}

// The key to a series is a piece of its line, or for a histogram a patch of its fill.
function keyOf(chart, line, model) {
  const isFilled = chart.form === "histograms";
  const key = element("i", { className: isFilled ? "patch" : `line line-${line}` });
  key.style.color = isFilled ? `var(--fill-${line})` : model === undefined ? "" : colourOf(model);
  return key;
}

function nearestX({ view, chart, points }, plot, event) {
  const toChart = plot.querySelector("svg > g").getScreenCTM().inverse();
  const axis = chart.form === "dots" ? "y" : "x";
  const [scale, pointer] = [view.scale(axis), new DOMPoint(event.clientX, event.clientY).matrixTransform(toChart)[axis]];
  const distance = ({ x }) => Math.abs(scale(x) + (scale.bandwidth?.() ?? 0) / 2 - pointer);
  return points.reduce((best, point) => (distance(point) < distance(best) ? point : best)).x;
}

// A budget is written as the picker writes it, such as 8/255.
function positionLabel(chart, x) {
  if (chart.form === "curves") return percent(x);
  if (chart.form === "checkpoints") return x;
  const budget = chart.form === "budgets" && state.choice?.budgets.find(([eps]) => Math.abs(eps - x) <= 1e-5 * eps);
  return budget ? budget[1] : Number(x.toPrecision(3));
}

function linesAt({ chart, panel, points }, x) {
  const format = (y) => (y === null ? "–" : chart.is_share ? percent(y) : y.toFixed(3));
  const lines = [element("b", {}, chart.form === "dots" ? x : `${panel.x_title}: ${positionLabel(chart, x)}`)];
  const here = points.filter((point) => point.x === x);
  for (const line of new Set(here.map((point) => point.line))) {
    lines.push(element("p", { className: "caption" }, [chart.y_title, chart.lines[line]].filter(Boolean).join(", ")));
    for (const { model, y, low, high, note } of here.filter((point) => point.line === line)) {
      const range = low === undefined ? "" : ` (${format(low)} to ${format(high)})`;
      lines.push(element("p", {}, keyOf(chart, line, model), `${model}: ${format(y)}${range}${note ? `, ${note}` : ""}`));
    }
  }
  return lines;
}

function showValues(event) {
  const plot = event.target.closest?.(".plot");
  valuesBox.hidden = !drawings.has(plot);
  if (valuesBox.hidden) return;
  valuesBox.replaceChildren(...linesAt(drawings.get(plot), nearestX(drawings.get(plot), plot, event)));
  // The box goes under the pointer, or over it if there is no room, and stays on the screen.
  const [{ offsetWidth, offsetHeight }, gap] = [valuesBox, 16];
  const left = Math.min(event.clientX + gap, document.documentElement.clientWidth - offsetWidth - gap);
  const top = event.clientY + gap + offsetHeight < innerHeight ? event.clientY + gap : event.clientY - gap - offsetHeight;
  valuesBox.style.translate = `${Math.max(left, 0) + scrollX}px ${Math.max(top, 0) + scrollY}px`;
}

for (const type of ["pointermove", "pointerdown"]) document.addEventListener(type, showValues);
for (const type of ["pointercancel", "keydown"]) document.addEventListener(type, () => (valuesBox.hidden = true));
