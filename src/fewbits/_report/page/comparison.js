// The chart of a comparison: each file's loss against its size.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function drawSizes() {
  const files = data.files.toSorted((a, b) => a.bytes - b.bytes);
  const [unit, unitBytes] = most(files.map((file) => file.bytes)) < 1e9 ? ["MB", 1e6] : ["GB", 1e9];
  const points = (chosen) => ({ x: chosen.map((file) => file.bytes / unitBytes), y: chosen.map((file) => file.figure) });
  const isBetter = (a, b) => (data.isDecibels ? a.figure > b.figure : a.figure < b.figure);
  const unbeaten = files.filter((file) => !files.some((other) => other.bytes <= file.bytes && isBetter(other, file)));
  const line = { ...points(unbeaten), mode: "lines", line: { dash: "dot", color: themed("quiet"), width: 1 }, hoverinfo: "skip" };
  const marks = {
    ...points(files), mode: "markers+text", cliponaxis: false, marker: { size: 9, color: seriesColour(0) },
    text: files.map((file) => shortened(file.name)), textfont: { size: isNarrow() ? 10 : 12 },
    // Neighbours may lie close together, so their names take turns on the two sides of the line.
    textposition: files.map((_, place) => (place % 2 ? "bottom center" : "top center")),
    hovertext: files.map((file) => plain(file.words)), hoverinfo: "text",
  };
  // The names need room beside the outermost points.
  const margin = (most(marks.x) - least(marks.x) || most(marks.x)) * (isNarrow() ? 0.35 : 0.12);
  const decades = Math.log10(most(marks.y) / least(marks.y));
  plot("sizes", `${data.figure} against file size. The table above has its figures.`, [line, marks], {
    height: 420,
    xaxis: { title: { text: `file size, ${unit}` }, range: [least(marks.x) - margin, most(marks.x) + margin] },
    yaxis: { title: { text: data.figure }, tickformat: "~g", ...(!data.isDecibels && { type: "log" }), ...(!data.isDecibels && decades > 1 && { dtick: decades < 3 ? "D2" : 1 }) },
  });
}

for (const query of ["(prefers-color-scheme: dark)", "(max-width: 600px)"]) matchMedia(query).addEventListener("change", drawSizes);
drawSizes();
