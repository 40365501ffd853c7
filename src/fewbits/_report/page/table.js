// The table of all rows: filtering, sorting and paging.

const PAGE_ROWS = 100;
// The figure that ranks the rows stands beside the name, where a phone shows it without scrolling.
const tableColumns = [
  ["name", "name"],
  [rankingMetric, data.metrics[rankingMetric]],
  ...["cause", "layer", "operator"].filter((key) => key in labels).map((key) => [key, key]),
  labels.scheme.some(Boolean) && ["scheme", "scheme"],
  labels.type.some(Boolean) && ["type", "type"],
  labels.kind.length > 1 && ["kind", "kind"],
  ["shape", "shape"],
  columns.bits.some((bits) => !Number.isNaN(bits)) && ["bits", "bits"],
  ...Object.entries(data.metrics).filter(([key]) => key !== rankingMetric),
  columns.nonfinite.some(Boolean) && ["nonfinite", "non-finite"],
].filter(Boolean);
const searched = Object.fromEntries(["name", "scheme", "kind", "type", "cause", "layer", "operator"]
  .filter((key) => key in labels && (key !== "kind" || labels.kind.length > 1))
  .map((key) => [key, labels[key].map((text) => text.toLowerCase())]));
const table = { order: null, sorted: allRows, limit: PAGE_ROWS };

// As --include reads one. The parts between stars are found one after another, so that no glob can take long.
function globMatcher(glob) {
  const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const sourceOf = (part) => part.replace(/\[(!?)(.[^\]]*)\]|./gs, (piece, not, set) => (
    set ? `[${not && "^"}${escaped(set)}]` : piece === "?" ? "." : escaped(piece)));
  let parts;
  try {
    parts = glob.split(/\*+/).map((part, index, all) => (
      new RegExp(`${index ? "" : "^"}${sourceOf(part)}${index < all.length - 1 ? "" : "$"}`, "gs")));
  } catch {
    return () => false; // A range that runs backwards.
  }
  return (text) => {
    let place = 0;
    return parts.every((part) => {
      part.lastIndex = place;
      const isFound = part.test(text);
      place = part.lastIndex;
      return isFound;
    });
  };
}

// A row must fit every word. Words that are whole schemes mean just those, and a row may have any of them.
function rowMatcher(filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  const schemes = words.filter((word) => searched.scheme.includes(word));
  const tests = words.filter((word) => !schemes.includes(word)).map((word) => {
    const fitsGlob = /[*?[]/.test(word) ? globMatcher(word) : () => false;
    const fits = Object.entries(searched).map(([key, texts]) => [columns[key], texts.map((text) => text.includes(word) || fitsGlob(text))]);
    return (row) => fits.some(([column, fitting]) => fitting[column[row]]);
  });
  if (schemes.length) tests.push((row) => schemes.includes(searched.scheme[columns.scheme[row]]));
  return (row) => tests.every((test) => test(row));
}

// The worst first, or for text in natural order. Rows without the figure come last either way.
function sortedRows(key, isReversed) {
  let placeOf = (row) => -badness(key, row);
  if (key in labels) {
    const { compare } = new Intl.Collator("en", { numeric: true });
    const places = [];
    [...labels[key].keys()].sort((a, b) => compare(labels[key][a], labels[key][b])).forEach((text, place) => { places[text] = place; });
    placeOf = (row) => places[columns[key][row]];
  }
  const places = Float64Array.from(allRows, (row) => (isReversed ? -1 : 1) * placeOf(row));
  const [known, unknown] = [false, true].map((isUnknown) => allRows.filter((row) => Number.isNaN(places[row]) === isUnknown));
  const sorted = new Uint32Array(data.count);
  sorted.set(known.sort((a, b) => places[a] - places[b] || a - b));
  sorted.set(unknown, known.length);
  return sorted;
}

function drawTable({ filter, sort }) {
  const [isReversed, key] = [sort.startsWith("-"), sort.replace("-", "")];
  if (table.order !== sort) Object.assign(table, { order: sort, sorted: sortedRows(key || rankingMetric, isReversed) });
  tableColumns.forEach(([own], index) => {
    const isRising = (own in labels || isHigherBetter(own)) !== isReversed;
    byId("rows").tHead.rows[0].cells[index].ariaSort = own !== key ? "none" : isRising ? "ascending" : "descending";
  });
  const matching = filter.trim() ? table.sorted.filter(rowMatcher(filter)) : table.sorted;
  const lines = Array.from(matching.subarray(0, table.limit), (row) => {
    const line = Object.assign(document.createElement("tr"), { className: isSpoiled(row) ? "spoiled" : "" });
    for (const [own] of tableColumns) Object.assign(line.insertCell(), { textContent: shown(own, row), className: own in labels ? "text" : "" });
    return line;
  });
  byId("rows").tBodies[0].replaceChildren(...lines);
  byId("count").textContent = `${lines.length} of ${matching.length} rows`;
  byId("more").hidden = lines.length === matching.length;
}

function addHeadings(onClick) {
  const headings = byId("rows").tHead.insertRow();
  for (const [key, heading] of tableColumns) {
    const cell = Object.assign(document.createElement("th"), { scope: "col", className: key in labels ? "text" : "", onclick: () => onClick(key) });
    headings.appendChild(cell).append(Object.assign(document.createElement("button"), { type: "button", textContent: heading }));
  }
}
