// Where each name lies in the model, and the cells that the charts draw: one for a tensor, or for a layer's experts.

const places = labels.name.map((name, number) => {
  if (!positions[number]) return { name };
  const [stack, layer, part, expert] = positions[number];
  if (expert === null) return { name, stack, layer, part };
  return { name: `${stack}${layer}.${part}`, stack, layer, part, expert };
});
const distinct = (values) => [...new Set(values)];
const isOneStack = distinct(places.filter((place) => "layer" in place).map((place) => place.stack)).length === 1;
const partOf = (place) => (isOneStack ? place.part : `${place.stack}*.${place.part}`);
const layerOf = (place) => (isOneStack ? `${place.layer}` : `${place.stack}${place.layer}`);
const hasExpert = (place) => place.expert !== undefined;
const expertLayers = distinct(places.filter(hasExpert).map(layerOf));

function chosenRows({ scheme, kind }) {
  const [schemeNumber, kindNumber] = [labels.scheme.indexOf(scheme), labels.kind.indexOf(kind)];
  return allRows.filter((row) => columns.scheme[row] === schemeNumber && columns.kind[row] === kindNumber);
}

// In the model's order. Experts' KLs add up; any other figure is that of the worst expert.
function cellsOf(rows, metric, { folds }) {
  const cells = new Map();
  for (const row of rows) {
    const place = places[columns.name[row]];
    const name = folds ? place.name : textOf("name", row);
    if (!cells.has(name)) cells.set(name, { name, place, worst: row, count: 0, sum: NaN, isExact: true });
    const cell = cells.get(name);
    cell.count++;
    cell.isExact &&= Boolean(columns.exact[row]);
    if (!Number.isNaN(columns[metric][row])) cell.sum = (cell.sum || 0) + columns[metric][row];
    if (badness(metric, row) > badness(metric, cell.worst) || Number.isNaN(badness(metric, cell.worst))) cell.worst = row;
  }
  return [...cells.values()].map(({ name, place, worst, count, sum, isExact }) => {
    const isSum = count > 1 && isPredictedLoss(metric);
    const figure = isSum ? sum : columns[metric][worst];
    const among = count > 1 ? `, the ${isSum ? "sum" : "worst"} of ${count} experts` : "";
    const where = "layer" in labels && textOf("layer", worst) ? ` (${textOf("operator", worst)}, ${textOf("layer", worst)})` : "";
    const words = `${name}${where}: ${(isSum ? spelled(metric, sum) : shown(metric, worst)) || "no figure"}${among}`;
    return { name, place, words, isExact, figure: Number.isNaN(figure) ? null : figure, isSpoiled: isSpoiled(worst), badness: badness(metric, worst) };
  });
}
