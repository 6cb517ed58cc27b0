"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const layers = report.layers.map((layer, index) => ({ ...layer, charts: report.charts[index] }));
const inOrder = [...layers].sort((a, b) => a.depth - b.depth);
const [BLUE, ORANGE, GREY, RED] = ["#2563b8", "#e08a1e", "#8794a3", "#c2410c"];
const PAGE = 100;
const view = { key: "share", direction: -1, limit: PAGE, chosen: layers[0] };

// Names come from the model. They reach the page only as textContent, and Plotly, which reads tags, only escaped.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

// The verdict

function showVerdict({ passed, headline, findings, flags, advice }) {
  document.title = `${report.model}: qcore analyze`;
  byId("about").textContent = `${report.model} · ${report.recipe} for ${report.backend} · ${report.samples} samples`;
  byId("verdict").classList.toggle("failed", !passed);
  byId("headline").textContent = headline;
  byId("outputs").replaceChildren(...report.lines.map((line) => element("p", { textContent: line })));
  byId("findings").textContent = findings.join(" ");
  byId("next").hidden = !flags;
  byId("lead").textContent = passed ? "For more, try" : "Try next";
  byId("flags").textContent = flags;
  byId("advice").textContent = advice;
  byId("notes").textContent = report.notes.join(" ");
}

// The table

const fixed = (digits, unit = "", factor = 1) => (value) => (value * factor).toFixed(digits) + unit;
const significant = (value) => String(Number(value.toPrecision(3)));
const COLUMNS = [
  ["depth", "#", "Its place in the graph", String],
  ["name", "Layer", "Its name"],
  ["type", "Type", "Its operator"],
  ["mode", "Format", "How it computes in the final model"],
  ["share", "Share", "Its part of the effects of all layers", fixed(1, "%", 100)],
  ["effect_db", "Effect", "The outputs' SQNR in dB, were only this layer quantized", fixed(1)],
  ["sqnr_db", "So far", "SQNR in dB at its output, with the error of all layers before it", fixed(1)],
  ["cosine", "Cosine", "Similarity of its output to float", fixed(4)],
  ["local_weights_db", "Weights", "SQNR in dB at its output, from its weights alone", fixed(1)],
  ["local_activations_db", "Activations", "SQNR in dB at its output, from its activations alone", fixed(1)],
  ["min", "Min", "Its least activation", significant],
  ["max", "Max", "Its greatest activation", significant],
  ["clipped", "Clipped", "Activations beyond the grid", fixed(3, "%", 100)],
  ["channel_spread", "Spread", "The largest channel's peak over the median one's", fixed(1, "×")],
  ["saturation", "Saturation", "The share of its width that it uses", fixed(0, "%")],
];
const collator = new Intl.Collator(undefined, { numeric: true });

function compare(first, second) {
  const [a, b] = [first[view.key], second[view.key]];
  if (a === null || b === null) return (a === null) - (b === null);
  return view.direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

function sortBy(key) {
  Object.assign(view, { key, direction: view.key === key ? -view.direction : 1, limit: PAGE });
  showTable();
}

function tableRow(layer) {
  const row = element("tr", { tabIndex: 0, onclick: () => choose(layer), layer });
  row.onkeydown = (event) => event.key === "Enter" && choose(layer);
  row.classList.toggle("stepped", Boolean(layer.stepped_back));
  row.classList.toggle("chosen", layer === view.chosen);
  for (const [key, , , format] of COLUMNS) {
    const value = key === "mode" && layer.stepped_back ? `stepped back: ${layer.mode}` : layer[key];
    const text = { textContent: value, title: value, className: "text" };
    row.append(element("td", format ? { textContent: value === null ? "–" : format(value) } : text));
  }
  return row;
}

function showTable() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const found = layers.filter(({ name, type, mode, weights, activations, stepped_back }) => {
    const text = [name, type, mode, weights, activations, stepped_back && "stepped back"].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const titles = COLUMNS.map(([key, textContent, title, format]) => {
    const cell = element("th", { title, className: format ? "" : "text", onclick: () => sortBy(key) });
    if (key === view.key) cell.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
    cell.append(element("button", { textContent }));
    return cell;
  });
  byId("titles").replaceChildren(...titles);
  byId("rows").replaceChildren(...found.sort(compare).slice(0, view.limit).map(tableRow));
  byId("more").hidden = found.length <= view.limit;
  const stepped = layers.some((layer) => layer.stepped_back) ? " Rows in red show the error before stepping back." : "";
  byId("count").textContent = `${found.length} of ${layers.length}.${stepped}`;
}

// The charts

function plot(id, traces, x, y, layout = {}) {
  const axis = ({ title, ...rest }) => ({ title: { text: title }, gridcolor: "#edf0f4", zeroline: false, ...rest });
  const common = {
    margin: { l: 56, r: 8, t: 28, b: 40 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#42505f" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    showlegend: true,
    hovermode: "closest",
  };
  const options = { responsive: true, displayModeBar: false };
  return Plotly.react(id, traces, { ...common, xaxis: axis(x), yaxis: axis(y), ...layout }, options);
}

function alongDepth(name, y, style) {
  const hovertext = inOrder.map((layer, at) => `${escaped(layer.name)}<br>${name}: ${y[at]}`);
  return { name, x: inOrder.map((layer) => layer.depth), y, hovertext, hoverinfo: "text", ...style };
}

async function showOverviews() {
  const column = (key) => inOrder.map((layer) => layer[key]);
  const dots = (color, symbol) => ({ mode: "markers", marker: { color, symbol, size: layers.length > 300 ? 4 : 7 } });
  const line = (color, dash) => ({ mode: "lines", connectgaps: true, line: { color, dash, width: 2 } });
  const { final, earlier } = report.built_up;
  const errors = [
    alongDepth("Built up so far", final, line(BLUE)),
    ...(earlier ? [alongDepth("Before stepping back", earlier, line(RED, "dot"))] : []),
    alongDepth("Added by the layer alone", column("local_db"), dots(GREY, "circle-open")),
    alongDepth("Its effect on the outputs", column("effect_db"), dots(ORANGE, "diamond")),
  ];
  const few = inOrder.map(({ observations, width }) => observations <= width);
  const part = (wanted) => column("saturation").map((value, at) => (few[at] === wanted ? value : null));
  const bars = [alongDepth("Saturation", part(false), { type: "bar", marker: { color: BLUE } })];
  if (part(true).some((value) => value !== null)) {
    bars.push(alongDepth("Lower bound: too few samples", part(true), { type: "bar", marker: { color: GREY } }));
  }
  const x = { title: "Layer, in running order", range: [-1, layers.length] };
  const percent = { title: "% of the width", range: [0, 100] };
  const charts = [
    await plot("depth", errors, x, { title: "SQNR, dB" }),
    await plot("saturation", bars, x, percent, { barmode: "overlay" }),
  ];
  for (const chart of charts) chart.on("plotly_click", (event) => choose(inOrder[event.points[0].x]));
}

function gridTraces({ low, high, step }) {
  // Its ends as tall lines, and each level as a tick where there are few enough to tell apart by zooming.
  const count = step ? Math.round((high - low) / step) + 1 : 0;
  const levels = count <= 256 ? Array.from({ length: count }, (_, at) => low + at * step) : [];
  const strokes = (xs, top) => ({ x: xs.flatMap((x) => [x, x, null]), y: xs.flatMap(() => [0, top, null]) });
  const style = (width) => ({ mode: "lines", yaxis: "y2", hoverinfo: "x", line: { color: ORANGE, width } });
  const name = count ? `Grid: ${count} levels, ${significant(step)} apart` : "Ends of the grid";
  return [{ ...strokes([low, high], 1), ...style(2), name }, { ...strokes(levels, 0.06), ...style(1), showlegend: false }];
}

async function showDistribution(layer) {
  const tensor = byId("tensor").value;
  const { span, counts, grid, group, lows, highs } = layer.charts[tensor];
  const width = (span[1] - span[0]) / counts.length;
  const centres = counts.map((_, at) => span[0] + (at + 0.5) * width);
  const bins = { type: "bar", name: "Float values", x: centres, y: counts, width, marker: { color: BLUE } };
  const title = tensor === "weights" ? "Weight, in steps of its grid" : `Value of the layer's ${layer.value}`;
  const yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  const count = { title: "Count", type: "log", dtick: 1 };
  await plot("histogram", [bins, ...(grid ? gridTraces(grid) : [])], { title }, count, { yaxis2 });
  const ranges = {
    type: "bar",
    name: group > 1 ? `Range of every ${group} channels` : "Range of each channel",
    x: lows.map((_, at) => at * group),
    base: lows,
    y: highs.map((high, at) => high - lows[at]),
    hovertext: lows.map((low, at) => `${at * group}: ${low} to ${highs[at]}`),
    hoverinfo: "text",
    marker: { color: BLUE },
  };
  await plot("channels", [ranges], { title: "Channel" }, { title: "Value" });
}

async function choose(layer) {
  view.chosen = layer;
  for (const row of byId("rows").children) row.classList.toggle("chosen", row.layer === layer);
  const before = layer.stepped_back ? ` Its figures and charts are those with ${layer.stepped_back}.` : "";
  const weights = layer.weights === "none" ? "" : `weights ${layer.weights}, `;
  byId("name").textContent = layer.name;
  byId("format").textContent = `${layer.type} with ${weights}activations ${layer.activations}: ${layer.reason}.${before}`;
  byId("tensor").disabled = !layer.charts.weights;
  if (!layer.charts.weights) byId("tensor").value = "values";
  await library;
  await showDistribution(view.chosen);
}

async function loadLibrary() {
  const text = atob(byId("library").textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const source = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(element("script", { textContent: source }));
}

// The words and the table need no library, and so come first.
showVerdict(report.verdict);
showTable();
if (report.partitions) {
  byId("turns").src = `data:image/svg+xml,${encodeURIComponent(report.partitions)}`;
  byId("partitions").hidden = false;
}
byId("search").oninput = () => (Object.assign(view, { limit: PAGE }), showTable());
byId("more").onclick = () => (Object.assign(view, { limit: 3 * view.limit }), showTable());
byId("tensor").onchange = () => choose(view.chosen);
byId("layer").hidden = !layers.length;
const library = loadLibrary();
Promise.all([library.then(showOverviews), layers.length && choose(view.chosen)]).then(() => {
  document.body.dataset.ready = "true";
});
