// The charts. None zooms or pans, so that a swipe over one scrolls the page.

const DECIBELS_PER_BIT = 6.02;
const MOST_MARKERS = 1500;
const MOST_PARTS = 300;
const SERIES_COLOURS = ["#3385cc", "#e8790c", "#2a9d5c", "#d6404e", "#946fd0", "#a9795d", "#cf5fa8", "#7f8a9b", "#17a5b5", "#a3a31f"];

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const isDark = () => matchMedia("(prefers-color-scheme: dark)").matches;
const isNarrow = () => matchMedia("(max-width: 600px)").matches;
const seriesColour = (index) => SERIES_COLOURS[index % SERIES_COLOURS.length];
// Plotly reads tags and entities in any label.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text, most = isNarrow() ? 20 : 40) => plain(text.length > most ? `...${text.slice(3 - most)}` : text);
const tickFormatOf = (metric) => (isShare(metric) ? ".3~%" : "~g");
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

function plot(id, description, traces, { xaxis, yaxis, height = 320, ...layout }) {
  const axis = { fixedrange: true, automargin: true, zeroline: false, gridcolor: themed("rule") };
  Object.assign(byId(id), { ariaLabel: description }).style.height = `${height}px`;
  Plotly.react(id, traces, {
    margin: { l: 10, r: 10, t: 10, b: 10 }, showlegend: false, hovermode: "closest", dragmode: false, height,
    legend: { orientation: "h", y: 1.02, yanchor: "bottom" }, paper_bgcolor: themed("page"), plot_bgcolor: themed("page"),
    font: { family: "system-ui, sans-serif", color: themed("ink") }, xaxis: { ...axis, ...xaxis }, yaxis: { ...axis, ...yaxis }, ...layout,
  }, { displayModeBar: false, responsive: true });
  // The description stands for the drawing. Plotly also keeps one off the page, in which it measures text.
  for (const drawing of [byId(id).firstElementChild, byId("js-plotly-tester")]) drawing.ariaHidden = true;
}

// Decibels span at least a bit's worth, and other figures start from no error, so that small differences look small.
function rangeOf(metric, cells) {
  const figures = cells.map((cell) => cell.figure).filter((figure) => figure !== null);
  const [low, high] = figures.length ? [least(figures), most(figures)] : [0, 0];
  if (isDecibels(metric)) return [Math.min(low, high - DECIBELS_PER_BIT), high];
  return metric === "cosine" ? [Math.min(low, 1 - 1e-6), 1] : [0, high || 1];
}

function schemeMark({ scheme, bits, caveat }, y, hovertemplate) {
  const marker = { size: 10, color: seriesColour(labels.scheme.indexOf(scheme)), symbol: caveat ? "circle-open" : "circle", line: { width: caveat ? 2 : 0 } };
  return { x: [bits], y: [y], name: plain(scheme) + (caveat ? ` (${caveat})` : ""), mode: "markers", marker, hovertemplate };
}

function drawBits(state) {
  const kind = state.kind.replace("alone", "accumulated");
  const atOutput = data.totals.some((total) => kind !== "tensor" && kind in total.sqnr);
  const points = data.totals.map((total) => ({ ...total, y: total.sqnr[atOutput ? kind : "tensor"] })).filter((point) => point.y != null);
  byId("bits-section").hidden = !points.length;
  if (!points.length) return;
  const best = most(points.map((point) => point.y - DECIBELS_PER_BIT * point.bits));
  const ends = [least(points.map((point) => point.bits)) - 0.2, most(points.map((point) => point.bits)) + 0.2];
  const guide = {
    x: ends, y: ends.map((bits) => best + DECIBELS_PER_BIT * bits),
    mode: "lines", line: { dash: "dot", color: themed("quiet"), width: 1 }, hoverinfo: "skip", showlegend: false,
  };
  const marks = points.map((point) => schemeMark(point, point.y, "%{y:.2f} dB, %{x:.2f} bits"));
  plot("bits", "SQNR against bits a value, for each scheme", [guide, ...marks], {
    showlegend: true, xaxis: { title: { text: "bits a value" } }, height: isNarrow() ? 400 : 340,
    yaxis: { title: { text: atOutput ? "SQNR of the model's output, dB" : "SQNR, dB" } },
  });
}

function drawKl() {
  const marks = data.totals.filter((total) => total.kl > 0).map((total) => schemeMark(total, total.kl, "KL %{y:.3g}, %{x:.2f} bits"));
  byId("kl-section").hidden = !marks.length;
  if (!marks.length) return;
  plot("kl", "Predicted KL against bits a value, for each scheme", marks, {
    showlegend: true, xaxis: { title: { text: "bits a value" } }, height: isNarrow() ? 400 : 340,
    yaxis: { title: { text: "nats per token" }, type: "log", dtick: "D2", tickformat: "~g" },
  });
}

// A row for each part, and a column for each value of a place's `across`: its layer or its expert.
function drawMap(id, cells, metric, across) {
  const parts = new Map(distinct(cells.map((cell) => partOf(cell.place))).map((part, index) => [part, index]));
  const numbers = new Map(distinct(cells.map((cell) => cell.place[across])).sort((a, b) => a - b).map((number, index) => [number, index]));
  const grid = Array.from(parts, () => Array(numbers.size).fill(null));
  for (const cell of cells) grid[parts.get(partOf(cell.place))][numbers.get(cell.place[across])] = cell;
  const [zmin, zmax] = rangeOf(metric, cells);
  const shadeOf = (cell) => {
    if (!cell || cell.isExact) return null;
    if (cell.isSpoiled) return isHigherBetter(metric) ? zmin : zmax;
    return cell.figure;
  };
  const layerWith = (valueOf) => ({
    type: "heatmap", x: [...numbers.keys()].map(String), y: [...parts.values()], z: grid.map((line) => line.map(valueOf)),
    text: grid.map((line) => line.map((cell) => plain(cell?.words ?? ""))), hoverinfo: "text", hoverongaps: false,
    xgap: numbers.size < (isNarrow() ? 40 : 130) ? 1 : 0, ygap: 1,
  });
  const colours = isDark() ? data.darkColours : data.colours;
  const layers = [{
    ...layerWith(shadeOf), zmin, zmax, colorbar: { thickness: 10, outlinewidth: 0, tickformat: tickFormatOf(metric) },
    colorscale: colours.map((colour, index) => [index / (colours.length - 1), colour]), reversescale: isHigherBetter(metric),
  }];
  // An exact cell lies off any scale of decibels, so it has a colour of its own.
  if (cells.some((cell) => cell.isExact)) {
    layers.push({ ...layerWith((cell) => (cell?.isExact ? 1 : null)), colorscale: [[0, themed("exact")], [1, themed("exact")]], showscale: false });
  }
  plot(id, `Heat map of ${data.metrics[metric]} by ${across} and projection. The table of all rows has its figures.`, layers, {
    height: Math.max(200, Math.min(300, 40 * parts.size), 18 * parts.size + 50),
    xaxis: { title: { text: across }, type: "category", showgrid: false, tickangle: 0, nticks: isNarrow() ? 6 : 32 },
    yaxis: { tickvals: [...parts.values()], ticktext: [...parts.keys()].map((part) => shortened(part)), autorange: "reversed", showgrid: false },
  });
  return grid;
}

function drawHeat(cells, state, onExperts) {
  const layered = cells.filter((cell) => "layer" in cell.place);
  byId("heat-section").hidden = !layered.length;
  if (!layered.length) return;
  const parts = distinct(layered.toSorted((a, b) => b.badness - a.badness || 0).map((cell) => partOf(cell.place)));
  const kept = new Set(parts.slice(0, MOST_PARTS));
  const others = cells.filter((cell) => !("layer" in cell.place)).map((cell) => cell.name);
  byId("heat-remarks").textContent = [
    parts.length > MOST_PARTS && `Only the worst ${MOST_PARTS} of ${parts.length} projections are drawn; the table has all.`,
    others.length && `In no layer, so only shown below: ${others.slice(0, 3).join(", ")}${others.length > 3 ? ` and ${others.length - 3} more` : ""}.`,
  ].filter(Boolean).join(" ");
  const grid = drawMap("heat", layered.filter((cell) => kept.has(partOf(cell.place))), state.metric, "layer");
  byId("heat").removeAllListeners("plotly_click");
  byId("heat").on("plotly_click", ({ points: [{ pointIndex: [row, column] }] }) => {
    if (grid[row][column] && hasExpert(grid[row][column].place)) onExperts(layerOf(grid[row][column].place));
  });
}

function drawExperts(rows, state) {
  const inLayer = rows.filter((row) => hasExpert(places[columns.name[row]]) && layerOf(places[columns.name[row]]) === state.layer);
  byId("experts").hidden = !inLayer.length;
  if (inLayer.length) drawMap("experts", cellsOf(inLayer, state.metric, { folds: false }), state.metric, "expert");
}

function drawDepth(cells, state) {
  const [low, high] = rangeOf(state.metric, cells);
  // KLs span several powers of ten.
  const floor = least(cells.map((cell) => cell.figure).filter((figure) => figure > 0));
  const isLog = isPredictedLoss(state.metric) && floor < high / 10;
  const worst = isHigherBetter(state.metric) ? low : high;
  const placed = cells.map((cell, x) => ({ ...cell, x, part: "layer" in cell.place ? partOf(cell.place) : "in no layer" }));
  const points = (chosen, y = (cell) => cell.figure) => ({
    x: chosen.map((cell) => cell.x), y: chosen.map(y), text: chosen.map((cell) => plain(cell.words)), hoverinfo: "text",
  });
  const parts = distinct(placed.map((cell) => cell.part));
  // A stored tensor's error has nothing to do with its neighbour's, but outputs follow from one another.
  const isByPart = state.kind === "tensor" && parts.length <= SERIES_COLOURS.length + 2 && placed.length <= MOST_MARKERS;
  const traces = isByPart
    ? parts.map((part, index) => ({
      ...points(placed.filter((cell) => cell.part === part)), name: shortened(part), mode: "markers",
      marker: { size: 6, color: seriesColour(index), symbol: index < SERIES_COLOURS.length ? "circle" : "diamond" },
    }))
    : [{ ...points(placed), mode: placed.length > MOST_MARKERS ? "lines" : "lines+markers", line: { width: 1.2, color: seriesColour(0) }, marker: { size: 4 } }];
  const spoiled = placed.filter((cell) => cell.isSpoiled);
  const crosses = spoiled.filter((_, index) => index % Math.ceil(spoiled.length / MOST_MARKERS) === 0);
  traces.push({ ...points(crosses, () => worst), mode: "markers", marker: { symbol: "x", size: 9, color: themed("alarm") }, showlegend: false });
  const starts = placed.filter(({ place }, x) => "layer" in place && !(x && "layer" in placed[x - 1].place && layerOf(placed[x - 1].place) === layerOf(place)));
  const ticks = starts.filter((_, index) => index % Math.ceil(starts.length / (isNarrow() ? 8 : 32)) === 0);
  const [bottom, top] = isLog ? [Math.max(floor, high / 1e8), high].map(Math.log10) : [low, high];
  const margin = (top - bottom) / 20;
  plot("depth", `${data.metrics[state.metric]} along the model's depth. The table of all rows has its figures.`, traces, {
    showlegend: isByPart && parts.length > 1, height: isNarrow() ? 420 : 320,
    xaxis: ticks.length
      ? { title: { text: "layer" }, tickvals: ticks.map((cell) => cell.x), ticktext: ticks.map((cell) => `${cell.place.layer}`), tickangle: 0 }
      : { title: { text: "position" }, tickformat: "d" },
    yaxis: { title: { text: data.metrics[state.metric] }, range: [bottom - margin, top + margin], tickformat: tickFormatOf(state.metric), ...(isLog && { type: "log", dtick: top - bottom < 3 ? "D2" : 1 }) },
  });
}
