// The report's rows, as one array for each column. columns.py packs them.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

async function inflated(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function floatsIn(planes, count) {
  // Every processor that runs a browser is little-endian.
  const bytes = new Uint8Array(8 * count);
  for (let plane = 0; plane < planes.length / count; plane++) {
    for (let row = 0; row < count; row++) bytes[8 * row + 7 - plane] = planes[plane * count + row];
  }
  return new Float64Array(bytes.buffer);
}

const { positions, ...labels } = JSON.parse(new TextDecoder().decode(await inflated(data.labels)));
const columns = Object.fromEntries(await Promise.all(
  Object.entries(data.columns).map(async ([key, text]) => [key, floatsIn(await inflated(text), data.count)]),
));
const allRows = Uint32Array.from({ length: data.count }, (_, row) => row);
const rankingMetric = ["kl", "cosine_loss", "effect", "sqnr"].find((key) => key in columns);

const textOf = (key, row) => labels[key][columns[key][row]];
const isDecibels = (key) => key.endsWith("sqnr");
const isPredictedLoss = (key) => key.endsWith("kl") || key === "cosine_loss";
const isShare = (key) => key === "effect" || key === "clipped";
const isHigherBetter = (key) => isDecibels(key) || key === "cosine";
// Only `exact` means no error: any other row without an SQNR is the worst.
const isSpoiled = (row) => Number.isNaN(columns.sqnr[row]) && !columns.exact[row];

// Larger is worse. NaN where a row has no such figure.
function badness(key, row) {
  const figure = columns[key][row];
  if (Number.isNaN(figure)) return isSpoiled(row) ? Infinity : key === "sqnr" ? -Infinity : NaN;
  return isHigherBetter(key) ? -figure : figure;
}

function spelled(key, figure) {
  if (Number.isNaN(figure)) return "";
  if (isDecibels(key) || key === "bits") return figure.toFixed(2);
  if (key === "cosine") return figure.toFixed(5);
  if (isShare(key)) return `${Number((100 * figure).toPrecision(3))}%`;
  if (key === "zeroed") return `${(100 * figure).toFixed(1)}%`;
  const isPlain = !figure || (Math.abs(figure) >= 1e-3 && Math.abs(figure) < 1e5);
  return isPlain ? String(Number(figure.toPrecision(4))) : figure.toExponential(2);
}

function shown(key, row) {
  if (key in labels) return textOf(key, row);
  if (key !== "sqnr" || !Number.isNaN(columns.sqnr[row])) return spelled(key, columns[key][row]);
  return columns.exact[row] ? "exact" : columns.nonfinite[row] ? "NaN" : "-inf";
}
