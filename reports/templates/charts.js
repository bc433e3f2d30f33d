// Draws the charts with Vega-Lite. Colours are CSS variables, so dark mode and print need no redrawing.

const SHAPES = { circle: "●", square: "■", "triangle-up": "▲", diamond: "◆", "triangle-down": "▼", cross: "✚" };
const ERRORS_ONLY = 1;
const CLEAN = 2; // This is the place of the clean images among a histogram's lines.
const MOST_BANDS = 4; // We chose this limit, because the bands of more models merge into one mass.
const DASHES = [[1, 0], [6, 4], [2, 3]];
const CONFIG = {
  aria: false,
  background: null,
  font: "system-ui, sans-serif",
  view: { stroke: null },
  axis: {
    labelColor: "var(--muted)", titleColor: "var(--muted)", domainColor: "var(--muted)", tickColor: "var(--muted)",
    gridColor: "var(--rule)", labelFontSize: 11, titleFontSize: 11, titleFontWeight: "normal",
  },
};
const asGiven = (field) => ({ field, type: "nominal", scale: null });

function shapeOf(model) {
  const i = placeOf(model);
  return Object.keys(SHAPES)[(i + Math.floor(i / 12)) % 6];
}

function pointsOf(chart, panel, series, seriesIndex) {
  const { model, line } = series;
  const colour = chart.form === "histograms" ? `var(--fill-${line})` : colourOf(model);
  return series.y.map((y, i) => {
    const [x, low, high, note] = [series.x ?? panel.x, series.low, series.high, series.notes].map((values) => values?.[i]);
    return { x, y, low, high, note, model, line, colour, seriesIndex, shape: shapeOf(model) };
  });
}

function shareAxis(field, title, { whole = true, format = "~%" } = {}) {
  const scale = whole ? { domain: [0, 1] } : {};
  return { field, type: "quantitative", title, scale, stack: null, axis: { format, tickCount: 5 } };
}

function lineSpec(chart, panel, points, eps, isAlone) {
  const isHistogram = chart.form === "histograms";
  const isSeries = chart.form === "checkpoints";
  const x = chart.form === "curves" ? shareAxis("x", panel.x_title)
    : isSeries ? { field: "x", type: "ordinal", title: panel.x_title, scale: { type: "point", domain: panel.x }, axis: { labelAngle: -40, labelOverlap: true } }
    : { field: "x", type: "quantitative", title: panel.x_title, scale: { zero: false, nice: false }, axis: { grid: false, tickCount: 5, format: "~g" } };
  const y = shareAxis("y", chart.y_title, { whole: !isHistogram, format: chart.is_share ? "~%" : ".1f" });
  const encoding = { x, y, color: asGiven("colour"), detail: { field: "seriesIndex" } };
  const strokeDash = { field: "line", type: "nominal", scale: { domain: [0, 1, 2], range: DASHES }, legend: null };
  const guide = (mark, values, more) => ({ data: { values }, mark: { type: mark, color: "var(--muted)", strokeWidth: 1 }, encoding: { x, ...more } });
  const isTraining = chart.form === "epochs";
  const marked = isHistogram || isSeries || isTraining ? panel.rule : chart.form === "curves" ? undefined : eps;
  const banded = new Set(points.filter((point) => point.low !== undefined).map((point) => point.model)).size;
  const layers = [
    banded > 0 && banded <= MOST_BANDS
      && { transform: [{ filter: "isValid(datum.low)" }], mark: { type: "area", opacity: 0.17 }, encoding: { ...encoding, y: { ...y, field: "low" }, y2: { field: "high" } } },
    isHistogram
      ? { mark: { type: "area", interpolate: "step", fillOpacity: 0.4, opacity: 1, strokeWidth: 1 }, encoding: { ...encoding, stroke: asGiven("colour") } }
      : { mark: { type: "line", interpolate: chart.form === "steps" ? "step-after" : "linear", strokeWidth: 1.8 }, encoding: { ...encoding, strokeDash } },
    // The outline of the clean images goes on top, so that the fills of the attacks cannot hide it.
    isHistogram && { transform: [{ filter: `datum.line == ${CLEAN}` }], mark: { type: "line", interpolate: "step", color: "var(--text)", strokeWidth: 1.3 }, encoding: { x, y } },
    marked !== undefined && guide("rule", [{ x: marked }]),
    chart.form === "curves" && guide("line", [{ x: 0, y: 0 }, { x: 1, y: 1 }], { y }),
    (chart.form === "budgets" || isSeries || isTraining) && { mark: { type: "point", filled: true, opacity: 1, size: isAlone ? 36 : 20 }, encoding: { ...encoding, shape: asGiven("shape") } },
  ];
  // A histogram's points are the centres of its bins, so its first and last bin need their outer halves.
  const halfBin = (point, side) => ({ ...point, x: point.x + (side * (panel.x.at(-1) - panel.x[0])) / (panel.x.length - 1) / 2 });
  const outer = isHistogram ? [[0, -1], [-1, 1]].flatMap(([i, side]) => points.filter((point) => point.x === panel.x.at(i)).map((point) => halfBin(point, side))) : [];
  return { height: isAlone ? 300 : isHistogram ? 230 : 200, layer: layers.filter(Boolean), data: { values: [...points, ...outer] } };
}

function dotSpec(chart, points, width) {
  const models = new Set(points.map((point) => point.seriesIndex)).size;
  const names = new Set(points.map((point) => point.x)).size;
  const encoding = {
    x: shareAxis("y", chart.y_title),
    y: { field: "x", type: "nominal", title: null, sort: null, axis: { labelLimit: width / 3, grid: true, tickBand: "extent" } },
    yOffset: { field: "seriesIndex", type: "ordinal" },
    color: asGiven("colour"),
  };
  return {
    height: 50 + names * Math.min(14 + 6 * models, 64),
    layer: [
      { transform: [{ filter: "isValid(datum.low)" }], mark: { type: "rule", opacity: 0.6, strokeWidth: 1.5 }, encoding: { ...encoding, x: { ...encoding.x, field: "low" }, x2: { field: "high" } } },
      { mark: { type: "point", filled: true, opacity: 1, size: 55 }, encoding: { ...encoding, shape: asGiven("shape") } },
    ],
    data: { values: points },
  };
}

// The legend is made only once, so that a button keeps the keyboard's focus.
function makeLegend(figure, toggle) {
  const chart = data.charts[figure.dataset.block];
  const series = chart.form === "histograms" ? [] : chart.panels.flatMap((panel) => panel.series);
  const drawn = new Set(series.map(({ model }) => model));
  const buttons = data.models.filter((model) => drawn.has(model)).map((model) => {
    const mark = element("span", { ariaHidden: "true" }, `${SHAPES[shapeOf(model)]} `);
    mark.style.color = colourOf(model);
    return element("button", { type: "button", value: model, title: "Hide or show this model", disabled: data.models.length < 2, onclick: () => toggle(model) }, mark, model);
  });
  const keys = chart.lines.flatMap((name, i) => (name ? [element("span", {}, keyOf(chart, i), name)] : []));
  figure.querySelector(".legend").append(...buttons, ...keys);
  const cells = chart.panels.map((panel) => element("div", {}, element("p", {}, panel.title), element("div", { className: "plot", ariaHidden: "true" })));
  figure.querySelector(".panels").append(...cells);
  figure.classList.toggle("several", cells.length > 1 || chart.form === "histograms");
}

const seriesOf = (panel, eps, hidden) => panel.series.filter((series) => !hidden.has(series.model) && [undefined, eps].includes(series.eps));

function remarksOn(chart, shown) {
  const remarks = shown.filter((series) => series.remark).map(({ model, line, remark }) => (
    element("span", { title: model }, keyOf(chart, line, model), remark)
  ));
  return element("div", { className: "remarks" }, ...remarks);
}

async function drawChart(figure, eps, hidden, isOutdated) {
  const chart = data.charts[figure.dataset.block];
  for (const [i, panel] of chart.panels.entries()) {
    const cell = figure.querySelector(".panels").children[i];
    const [host, width, shown] = [cell.lastChild, cell.clientWidth, seriesOf(panel, eps, hidden)];
    const drawn = JSON.stringify([eps, shown.map((series) => series.model), width]);
    if (isOutdated()) return;
    if (!width || drawings.get(host)?.drawn === drawn) continue;
    const points = shown.flatMap((series, seriesIndex) => pointsOf(chart, panel, series, seriesIndex));
    const isAlone = !figure.classList.contains("several");
    const form = chart.form === "dots" ? dotSpec(chart, points, width) : lineSpec(chart, panel, points, eps, isAlone);
    const spec = { ...form, width, autosize: { type: "fit", contains: "padding" }, config: CONFIG };
    const target = element("div", {});
    const options = { mode: "vega-lite", renderer: "svg", actions: false, defaultStyle: false, tooltip: false, logLevel: ERRORS_ONLY };
    const { view } = await vegaEmbed(target, spec, options);
    if (isOutdated()) return view.finalize();
    drawings.get(host)?.view.finalize();
    drawings.set(host, { drawn, view, chart, panel, points });
    host.replaceChildren(target, remarksOn(chart, shown));
    await new Promise((resolve) => setTimeout(resolve)); // The page can respond between panels.
  }
}
