// The plots, by plotly.js. Each is drawn when it comes near the window.

const GREY = "#7d8694"; // shows on white and on the dark theme
const MOST_MARKERS = 16; // on one curve
const PRINTED = { width: 330, height: 200 };
const figures = new Map($$(".plot").map((element) => [element, { ...DATA.plots[element.id], drawn: null }]));
const near = new Set();

// Plotly reads tags, entities, $LaTeX$ and %{templates} in its labels.
const literal = (text) => text.replace(/[&<>$%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const seriesOf = (figure) => figure.series.filter(({ run, points }) => shown.has(run) && points.length);
const xText = (figure, x) => figure.x_names?.[x] ?? x.toLocaleString("en");

async function loadPlotly() {
  const bytes = Uint8Array.from(atob($("plotly").textContent), (character) => character.charCodeAt(0));
  const script = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(make("script", "", script));
}
const plotlyLoaded = figures.size ? loadPlotly() : null;

function traceOf(figure, { run, points, intervals }) {
  const { colour, dash, marker } = STYLES.get(run);
  const trace = { name: literal(run), x: points.map(([x]) => x), y: points.map(([, y]) => y), hoverinfo: "none" };
  if (intervals) {
    const reach = (end) => intervals.map((ends, index) => Math.abs((ends[end] ?? trace.y[index]) - trace.y[index]));
    trace.error_y = { arrayminus: reach(0), array: reach(1), color: GREY, thickness: 1, width: 2 };
  }
  if (figure.kind === "bars") {
    return { ...trace, type: "bar", marker: { color: colour, pattern: { shape: dash === "solid" ? "" : "/" } } };
  }
  const maxdisplayed = points.length > MOST_MARKERS ? MOST_MARKERS / 2 : 0;
  const dots = { color: colour, symbol: marker, size: points.length > 1 ? 6 : 9, maxdisplayed };
  return { ...trace, mode: "lines+markers", cliponaxis: false, line: { color: colour, dash, width: 1.7 }, marker: dots };
}

function layoutOf(element) {
  const figure = figures.get(element);
  const xs = figure.series.flatMap(({ points }) => points.map(([x]) => x));
  const axis = { gridcolor: `${GREY}30`, zeroline: false, automargin: true, exponentformat: "SI" };
  const xaxis = { ...axis, type: figure.x_scale, showgrid: false };
  xaxis.title = { text: literal(figure.x_label), standoff: 4, font: { size: 12 } };
  if (figure.x_names) Object.assign(xaxis, { tickvals: [...figure.x_names.keys()], ticktext: figure.x_names.map(literal) });
  else if (figure.x_scale === "linear" && xs.every((x) => Number.isInteger(x) && x < 9)) xaxis.dtick = 1;
  const yaxis = { ...axis, type: figure.scale === "log" ? "log" : "linear", rangemode: "tozero" };
  if (figure.scale === "share") yaxis.tickformat = ".0%";
  else if (figure.series.every(({ points }) => points.every(([, y]) => y < 1))) yaxis.exponentformat = "e"; // not 5μ
  Object.assign(yaxis, { minexponent: 4, minorloglabels: "complete" });

  const zoom = view.get(`zoom.${element.id}`)?.split("_").map(Number);
  if (zoom?.length === 4 && zoom.every(Number.isFinite)) [xaxis.range, yaxis.range] = [zoom.slice(0, 2), zoom.slice(2)];
  return {
    xaxis,
    yaxis,
    font: { family: "system-ui, sans-serif", size: 11, color: GREY },
    margin: { l: 44, r: 14, t: 8, b: 38 },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    showlegend: false,
    hovermode: "x",
    hoverdistance: -1,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
  };
}

function drawPlot(element, size = { width: element.clientWidth, height: element.clientHeight }) {
  const figure = figures.get(element);
  const zoomKey = `zoom.${element.id}`;
  const wanted = JSON.stringify([seriesOf(figure).map(({ run }) => run), view.get(zoomKey), size]);
  if (!window.Plotly || wanted === figure.drawn) return;
  const traces = seriesOf(figure).map((series) => traceOf(figure, series));
  const config = { displayModeBar: false, showTips: false, doubleClick: "autosize", showAxisRangeEntryBoxes: false };
  Plotly.react(element, traces, { ...layoutOf(element), ...size }, config);
  if (figure.drawn === null) {
    element.on("plotly_hover", ({ points, xvals, event }) => {
      const x = figure.x_scale === "log" ? points[0].x : nearest(xsOf(figure), xvals[0]);
      showValues(figure, x, event.clientX, event.clientY);
    });
    element.on("plotly_relayout", () => {
      const { xaxis, yaxis } = element.layout;
      const ends = [...xaxis.range, ...yaxis.range].map((end) => +end.toPrecision(6));
      change(element, { [zoomKey]: xaxis.autorange && yaxis.autorange ? "" : ends.join("_") });
    });
  }
  figure.drawn = wanted;
}

const xsOf = (figure) => [...new Set(seriesOf(figure).flatMap(({ points }) => points.map(([x]) => x)))].sort((a, b) => a - b);
const nearest = (xs, x) => xs.reduce((best, own) => (Math.abs(own - x) < Math.abs(best - x) ? own : best));

// Not plotly's own label, which is cut to the height of the plot and leaves out runs that logged at other steps.
function showValues(figure, x, left, top) {
  const number = (y) => (figure.scale === "share" ? `${(100 * y).toFixed(1)}%` : `${+y.toPrecision(4)}`);
  const rows = seriesOf(figure).flatMap(({ run, points }) => {
    const xs = points.map(([own]) => own);
    const [at, y] = points[xs.indexOf(nearest(xs, x))];
    const covers = at === x || (figure.kind === "line" && Math.min(...xs) < x && x < Math.max(...xs));
    return covers ? [{ run, at, y }] : [];
  });
  const lines = rows.sort((a, b) => b.y - a.y).map(({ run, at, y }) => {
    const key = $$(".legend button").find((entry) => entry.value === run)?.firstChild.cloneNode(true);
    const place = make("small", "", at === x ? "" : `at ${xText(figure, at)}`);
    return make("div", "", key ?? "", make("span", "", run), place, make("b", "", number(y)));
  });
  const tip = $("values");
  tip.replaceChildren(make("b", "", `${figure.x_label} ${xText(figure, x)}`), ...lines);
  tip.hidden = false;
  tip.style.left = "0";
  const beside = left + 16 + tip.offsetWidth < innerWidth ? left + 16 : left - 16 - tip.offsetWidth;
  tip.style.left = `${Math.max(4, beside)}px`;
  tip.style.top = `${Math.max(4, Math.min(top + 12, innerHeight - tip.offsetHeight - 4))}px`;
}

// With its title and legend, on white, so that it stands alone.
async function downloadPlot(element, format) {
  const figure = figures.get(element);
  const series = seriesOf(figure);
  if (format === "csv") {
    const rows = series.flatMap(({ run, points }) => points.map(([x, y]) => [run, figure.x_names?.[x] ?? x, y]));
    return downloadCsv(figure.title, [["run", figure.x_label, figure.y_label], ...rows]);
  }
  await plotlyLoaded;
  const layout = { ...layoutOf(element), title: { text: literal(figure.title) }, showlegend: true };
  Object.assign(layout, { paper_bgcolor: "#fff", plot_bgcolor: "#fff", margin: { l: 70, r: 20, t: 50, b: 50 } });
  layout.font = { family: "Helvetica, Arial, sans-serif", size: 13, color: "#1b2029" };
  layout.yaxis.title = { text: literal(figure.y_label) };
  layout.xaxis.title = { text: literal(figure.x_label) };
  const width = 720 + 8 * Math.max(0, ...series.map(({ run }) => run.length));
  const size = { width, height: Math.max(440, 120 + 21 * series.length), scale: format === "png" ? 2 : 1 };
  const data = series.map((own) => traceOf(figure, own));
  download(figure.title, format, await Plotly.toImage({ data, layout }, { format, ...size }));
}

const drawNear = () => near.forEach((element) => drawPlot(element));
const hideValues = () => ($("values").hidden = true);
const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) near[isIntersecting ? "add" : "delete"](target);
    drawNear();
  },
  { rootMargin: "200px" },
);

for (const [element, figure] of figures) {
  let place = -1; // of the keyboard, among the x values
  watcher.observe(element);
  element.onmouseleave = element.onblur = hideValues;
  element.onkeydown = (event) => {
    const xs = xsOf(figure);
    const to = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: xs.length }[event.key];
    if (event.key === "Escape") hideValues();
    if (to === undefined || event.altKey || event.metaKey || !xs.length) return;
    event.preventDefault();
    place = Math.max(0, Math.min(to, xs.length - 1));
    const { left, top, width } = element.getBoundingClientRect();
    showValues(figure, xs[place], left + width / 2, top);
  };
  for (const button of $$(".tools button", element.parentElement)) button.onclick = () => downloadPlot(element, button.value);
}

painters.push(drawNear);
plotlyLoaded?.then(drawNear);
addEventListener("resize", drawNear);
addEventListener("wheel", hideValues);
addEventListener("beforeprint", () => figures.forEach((_, element) => drawPlot(element, PRINTED)));
addEventListener("afterprint", drawNear);
