// What to ship: the buttons that copy a command, and the chart of each runtime's ladder.

async function copyCommand(button) {
  const command = button.closest(".command").querySelector("code");
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served without HTTPS has no clipboard, but it may still copy a selection.
    getSelection().selectAllChildren(command);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  byId("copied").textContent = `${button.textContent}: ${command.textContent}`;
  setTimeout(() => { button.textContent = "Copy"; }, 2000);
}

function drawLadders() {
  if (!data.ladders.length) return;
  const rungs = data.ladders.flatMap((ladder) => ladder.rungs);
  const hasKl = rungs.some((rung) => rung.kl !== null);
  const lossOf = (rung) => (hasKl ? rung.kl : 100 * rung.error);
  const [unit, unitBytes] = most(rungs.map((rung) => rung.bytes)) < 1e9 ? ["MB", 1e6] : ["GB", 1e9];
  const lines = data.ladders.map((ladder, index) => {
    const rising = ladder.rungs.toSorted((a, b) => a.bytes - b.bytes);
    return {
      name: plain(ladder.runtime), x: rising.map((rung) => rung.bytes / unitBytes), y: rising.map(lossOf),
      mode: "lines+markers+text", cliponaxis: false, line: { color: seriesColour(index), width: 1.5 },
      text: rising.map((rung) => plain(rung.name)), textfont: { size: isNarrow() ? 10 : 12 },
      // Neighbours may lie close together, so their names take turns on the two sides of the line.
      // A third line runs close to the first, so its names keep below it.
      textposition: rising.map((_, place) => (index > 1 ? "bottom center" : place % 2 ? "bottom left" : "top right")),
      hovertext: rising.map((rung) => plain(rung.words)), hoverinfo: "text",
      marker: {
        size: rising.map((rung) => (rung.isRecommended ? 16 : 7)), opacity: 1,
        symbol: rising.map((rung) => (rung.isRecommended ? "star" : "circle")),
      },
    };
  });
  // The names need room beside the outermost points.
  const sizes = lines.flatMap((line) => line.x);
  const margin = (most(sizes) - least(sizes) || most(sizes)) * (isNarrow() ? 0.35 : 0.12);
  const figure = hasKl ? "predicted KL" : "error, %";
  plot("ladders", `${figure} against file size, for each runtime. The tables above have its figures.`, lines, {
    showlegend: true, height: 360,
    xaxis: { title: { text: `file size, ${unit}` }, range: [least(sizes) - margin, most(sizes) + margin] },
    yaxis: { title: { text: figure }, type: "log", dtick: "D2", tickformat: "~g" },
  });
}

for (const button of document.querySelectorAll(".command button")) {
  button.hidden = false;
  button.onclick = () => copyCommand(button);
}
