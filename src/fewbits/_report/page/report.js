"use strict";
(() => {
  const PAGE_ROWS = 100;
  const MOST_MARKERS = 300;
  const MOST_PARTS = 40;
  const DECIBELS_PER_BIT = 6.02;
  const SERIES_COLOURS = ["#1f6fb2", "#e8790c", "#2a9d5c", "#c42d3b", "#7d57b5", "#7a5240", "#cf5fa8", "#5b6575"];

  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const distinct = (values) => [...new Set(values)];
  const kinds = distinct(data.rows.map((row) => row.kind));
  const schemes = distinct(data.rows.map((row) => row.scheme));
  const colourOf = (scheme) => SERIES_COLOURS[schemes.indexOf(scheme) % SERIES_COLOURS.length];
  // Plotly reads tags and entities in any label.
  const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const rank = (row) => row.sqnr ?? (row.shown === "exact" ? Infinity : -Infinity);
  const hasKl = "kl" in data.metrics;
  const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
  const ofKind = () => data.rows.filter((row) => row.kind === byId("kind").value);

  function plot(id, traces, layout) {
    const margin = { l: 50, r: 10, t: 10, b: 40 };
    const common = { margin, showlegend: false, hovermode: "closest", font: { family: "system-ui, sans-serif" } };
    Plotly.react(id, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true });
  }

  function drawBits() {
    const kind = byId("kind").value.replace("alone", "accumulated");
    const atOutput = data.totals.some((total) => kind !== "tensor" && kind in total.sqnr);
    const points = data.totals
      .map((total) => ({ ...total, y: total.sqnr[atOutput ? kind : "tensor"] }))
      .filter((point) => point.y != null);
    byId("bits-section").hidden = !points.length;
    if (!points.length) return;
    const best = -least(points.map((point) => DECIBELS_PER_BIT * point.bits - point.y));
    const ends = [least(points.map((point) => point.bits)) - 0.2, -least(points.map((point) => -point.bits)) + 0.2];
    const guide = {
      x: ends, y: ends.map((bits) => best + DECIBELS_PER_BIT * bits),
      mode: "lines", line: { dash: "dot", color: "#aab2bf", width: 1 }, hoverinfo: "skip", showlegend: false,
    };
    const marks = points.map((point) => ({
      x: [point.bits], y: [point.y], name: plain(point.scheme), mode: "markers",
      marker: { size: 10, color: colourOf(point.scheme) }, hovertemplate: "%{y:.2f} dB, %{x:.2f} bits",
    }));
    plot("bits", [guide, ...marks], {
      showlegend: true, legend: { x: 0.02, y: 1, bordercolor: "#aab2bf", borderwidth: 1 },
      xaxis: { title: { text: "bits per value" } },
      yaxis: { title: { text: atOutput ? "SQNR of the model's output, dB" : "SQNR, dB" } },
    });
  }

  function drawKl() {
    byId("kl-section").hidden = !data.plans;
    if (!data.plans) return;
    const hovertemplate = "KL %{y:.3g}, %{x:.2f} bits";
    const mixes = {
      x: data.plans.mixes.map(([bits]) => bits), y: data.plans.mixes.map(([, kl]) => kl), name: "best mix",
      mode: "lines", line: { color: "#5b6575", width: 1.5 }, hovertemplate,
    };
    const marks = Object.entries(data.plans.alone).map(([scheme, [bits, kl]]) => ({
      x: [bits], y: [kl], name: plain(scheme), mode: "markers", marker: { size: 10, color: colourOf(scheme) }, hovertemplate,
    }));
    plot("kl", [mixes, ...marks], {
      showlegend: true, xaxis: { title: { text: "bits per value" } },
      yaxis: { title: { text: "nats per token" }, type: "log", dtick: "D2", tickformat: "~g", automargin: true },
    });
  }

  function drawHeat() {
    const rows = ofKind().filter((row) => row.scheme === byId("scheme").value && "layer" in row);
    byId("heat-section").hidden = !rows.length;
    if (!rows.length) return;
    const isOneStack = distinct(rows.map((row) => row.stack)).length === 1;
    const partOf = (row) => (isOneStack ? row.part : `${row.stack}*.${row.part}`);
    // Where there are too many parts to read, the worst are kept.
    const kept = new Set(distinct([...rows].sort(ascending(rank)).map(partOf)).slice(0, MOST_PARTS));
    const parts = distinct(rows.map(partOf)).filter((part) => kept.has(part));
    const layers = distinct(rows.map((row) => row.layer)).sort((a, b) => a - b);
    const columns = new Map(layers.map((layer, index) => [layer, index]));
    const cells = parts.map(() => layers.map(() => null));
    for (const row of rows) if (kept.has(partOf(row))) cells[parts.indexOf(partOf(row))][columns.get(row.layer)] = row;
    const floor = Math.min(least(rows.map((row) => row.sqnr ?? Infinity)), 1000) - 1;
    const value = (row) => (!row || row.shown === "exact" ? null : hasKl ? row.kl : (row.sqnr ?? floor));
    const height = Math.max(300, 18 * parts.length + 50);
    byId("heat").style.height = `${height}px`;
    plot("heat", [{
      type: "heatmap", x: layers.map(String), y: parts.map((_, index) => index),
      z: cells.map((line) => line.map(value)),
      text: cells.map((line) => line.map((row) => (row ? `${plain(row.name)}: ${hasKl ? row.kl : row.shown}` : ""))),
      reversescale: hasKl, hoverinfo: "text", hoverongaps: false, xgap: layers.length < 100 ? 1 : 0, ygap: 1, colorbar: { thickness: 12 },
      colorscale: [...data.colours].reverse().map((colour, index, all) => [index / (all.length - 1), colour]),
    }], {
      height,
      xaxis: { title: { text: "layer" }, type: "category", showgrid: false, tickangle: 0, nticks: 16 },
      yaxis: {
        tickvals: parts.map((_, index) => index), autorange: "reversed", automargin: true, showgrid: false, zeroline: false,
        ticktext: parts.map((part) => plain(part.length > 40 ? `...${part.slice(-37)}` : part)),
      },
    });
  }

  function drawDepth() {
    const rows = ofKind();
    const places = new Map(distinct(rows.map((row) => row.name)).map((name, index) => [name, index + 1]));
    const points = (chosen, y) => ({
      x: chosen.map((row) => places.get(row.name)), y: chosen.map(y), hoverinfo: "text",
      text: chosen.map((row) => plain(`${row.name} ${row.scheme}: ${row.shown}`)),
    });
    const traces = schemes.map((scheme) => ({
      ...points(rows.filter((row) => row.scheme === scheme), (row) => row.sqnr),
      name: plain(scheme), mode: places.size > MOST_MARKERS ? "lines" : "lines+markers",
      line: { width: 1.3, color: colourOf(scheme) }, marker: { size: 4 },
    }));
    const floor = Math.min(least(rows.map((row) => row.sqnr ?? Infinity)), 1000) - 3;
    traces.push({
      ...points(rows.filter((row) => rank(row) === -Infinity).slice(0, MOST_MARKERS), () => floor),
      mode: "markers", marker: { symbol: "x", size: 9, color: "#bd0026" }, showlegend: false,
    });
    plot("depth", traces, {
      showlegend: schemes.length > 1, legend: { orientation: "h", y: 1.12 },
      xaxis: { title: { text: "position" }, zeroline: false }, yaxis: { title: { text: "SQNR, dB" } },
    });
  }

  function ascending(key) {
    return (a, b) => (key(a) < key(b) ? -1 : key(a) > key(b) ? 1 : 0);
  }

  const number = (value) => (value == null ? "" : value && !(Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5)
    ? value.toExponential(2) : String(Number(value.toPrecision(4))));
  const formats = {
    sqnr: (row) => row.shown,
    cosine: (row) => row.cosine?.toFixed(5) ?? "",
    zeroed: (row) => (row.zeroed == null ? "" : `${(100 * row.zeroed).toFixed(1)}%`),
    bits: (row) => row.bits?.toFixed(2) ?? "",
  };
  const textColumn = (key) => ({ key, heading: key, isText: true, show: (row) => row[key] });
  const numberColumn = ([key, heading]) => ({ key, heading, show: formats[key] ?? ((row) => number(row[key])) });
  const columns = [
    ...["name", schemes.some(Boolean) && "scheme", kinds.length > 1 && "kind", "shape"].filter(Boolean).map(textColumn),
    ...(data.rows.some((row) => row.bits != null) ? [["bits", "bits"]] : []).map(numberColumn),
    ...Object.entries(data.metrics).map(numberColumn),
    ...(data.rows.some((row) => row.nonfinite) ? [["nonfinite", "non-finite"]] : []).map(numberColumn),
  ];
  const table = { key: hasKl ? "kl" : "sqnr", direction: hasKl ? -1 : 1, limit: PAGE_ROWS, sorted: [] };

  function sortRows() {
    const { key, direction } = table;
    let value = key === "sqnr" ? rank : (row) => row[key] ?? -Infinity;
    if (columns.find((column) => column.key === key).isText) {
      const order = distinct(data.rows.map(value)).sort(new Intl.Collator("en", { numeric: true }).compare);
      const places = new Map(order.map((text, index) => [text, index]));
      value = (row) => places.get(row[key]);
    }
    const compare = ascending(value);
    table.sorted = [...data.rows].sort((a, b) => direction * compare(a, b));
    columns.forEach((column, index) => {
      const order = column.key !== key ? "none" : direction > 0 ? "ascending" : "descending";
      byId("rows").tHead.rows[0].cells[index].setAttribute("aria-sort", order);
    });
    drawRows();
  }

  function drawRows() {
    const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
    const matching = table.sorted.filter((row) => words.every((word) => row.searched.includes(word)));
    const lines = matching.slice(0, table.limit).map((row) => {
      const line = document.createElement("tr");
      if (rank(row) === -Infinity) line.className = "spoiled";
      for (const column of columns) {
        Object.assign(line.insertCell(), { textContent: column.show(row), className: column.isText ? "text" : "" });
      }
      return line;
    });
    byId("rows").tBodies[0].replaceChildren(...lines);
    byId("count").textContent = `${lines.length} of ${matching.length} rows`;
    byId("more").hidden = lines.length === matching.length;
  }

  function setUpTable() {
    for (const row of data.rows) row.searched = `${row.name} ${row.scheme} ${kinds.length > 1 ? row.kind : ""}`.toLowerCase();
    const headings = byId("rows").tHead.insertRow();
    for (const { key, heading, isText } of columns) {
      const cell = headings.appendChild(document.createElement("th"));
      cell.className = isText ? "text" : "";
      cell.appendChild(document.createElement("button")).textContent = heading;
      cell.onclick = () => {
        Object.assign(table, { key, direction: table.key === key ? -table.direction : 1, limit: PAGE_ROWS });
        sortRows();
      };
    }
    byId("filter").oninput = () => { table.limit = PAGE_ROWS; drawRows(); };
    byId("more").onclick = () => { table.limit += 5 * PAGE_ROWS; drawRows(); };
    sortRows();
  }

  function drawCharts() {
    drawKl();
    drawBits();
    drawHeat();
    drawDepth();
  }

  byId("kind").append(...kinds.map((kind) => new Option(kind, kind, false, kind === data.kind)));
  byId("scheme").append(...schemes.map((scheme) => new Option(scheme, scheme)));
  byId("kind-choice").hidden = kinds.length < 2;
  byId("scheme").hidden = schemes.length < 2;
  byId("kind").onchange = drawCharts;
  byId("scheme").onchange = drawHeat;
  setUpTable();
  drawCharts();
})();
