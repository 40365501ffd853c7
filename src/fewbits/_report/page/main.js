// The controls. Their state lives in the address, so that Back and a reload bring back both controls and content.

const choices = {
  kind: labels.kind.map((kind) => [kind, kind]),
  scheme: labels.scheme.map((scheme) => [scheme, scheme]),
  metric: Object.entries(data.metrics),
  layer: [["", "none"], ...expertLayers.map((layer) => [layer, layer])],
};
const defaults = { kind: data.kind, scheme: labels.scheme[0], metric: rankingMetric, layer: "", filter: "", sort: "" };
const state = {};

function stateInAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const isValid = (key, value) => (key === "filter" ? value !== null
    : (choices[key] ?? tableColumns).some(([own]) => value === own || (key === "sort" && value === `-${own}`)));
  return Object.fromEntries(Object.entries(defaults).map(([key, usual]) => [key, isValid(key, given.get(key)) ? given.get(key) : usual]));
}

function drawCharts() {
  const rows = chosenRows(state);
  const cells = cellsOf(rows, state.metric, { folds: true });
  drawLadders();
  drawKl();
  drawBits(state);
  drawHeat(cells, state, (layer) => change({ layer }));
  drawExperts(rows, state);
  drawDepth(cells, state);
}

function show(wanted) {
  const changed = Object.keys(wanted).filter((key) => wanted[key] !== state[key]);
  Object.assign(state, wanted);
  for (const key of [...Object.keys(choices), "filter"]) if (byId(key).value !== state[key]) byId(key).value = state[key];
  if (changed.some((key) => !(key in choices))) {
    table.limit = PAGE_ROWS;
    drawTable(state);
  }
  if (changed.some((key) => key in choices)) drawCharts();
}

function change(wanted) {
  show(wanted);
  const address = new URLSearchParams(Object.entries(state).filter(([key, value]) => value !== defaults[key]));
  history.replaceState(null, "", `${location.href.split("#")[0]}#${address}`);
}

for (const [key, options] of Object.entries(choices)) {
  byId(key).append(...options.map(([value, text]) => new Option(text, value)));
  byId(key).closest("label").hidden = options.length < 2;
  byId(key).onchange = () => change({ [key]: byId(key).value });
}
byId("experts-choice").hidden = !expertLayers.length;
byId("filter").oninput = () => change({ filter: byId("filter").value });
byId("more").onclick = () => {
  table.limit += 5 * PAGE_ROWS;
  drawTable(state);
};
addHeadings((key) => change({ sort: state.sort === key ? `-${key}` : key }));
for (const event of ["hashchange", "pageshow"]) addEventListener(event, () => show(stateInAddress()));
for (const query of ["(prefers-color-scheme: dark)", "(max-width: 600px)"]) matchMedia(query).addEventListener("change", drawCharts);
show(stateInAddress());
