// Draws the `data-chart` of each <figure> with uPlot. Users' names are only in the HTML legend, so
// this script never handles their text.
const digits = { maximumSignificantDigits: 5 };
const compact = new Intl.NumberFormat("en", { notation: "compact", ...digits });
const number = (v) =>
  v && (Math.abs(v) < 1e-3 || Math.abs(v) >= 1e12) ? v.toExponential(1) : compact.format(v);
const LABELS = {
  number,
  steps: number,
  seconds: (v) => `${number(v)} s`,
  share: (v) => `${Math.round(100 * v)}%`,
  bytes: (v) => `${number(v / 1e6)} MB`,
};
const paint = (element, name) => () => getComputedStyle(element).getPropertyValue(name).trim();

// Returns uPlot's data. One of our series takes three columns: its line, and its band's two edges.
function columns(chart, hidden) {
  if (!chart.stacked) return uPlot.join(chart.series);
  let tops = chart.series[0][0].map(() => 0);
  const layers = chart.series.flatMap(([, shares], n) => {
    const bottoms = tops;
    tops = tops.map((top, at) => top + (hidden.has(n) ? 0 : shares[at]));
    return [tops, bottoms, tops];
  });
  return [chart.series[0][0], ...layers];
}

function draw(figure) {
  const chart = JSON.parse(figure.dataset.chart);
  const box = figure.querySelector(".plot");
  const marks = [...box.querySelectorAll(".mark")];
  const buttons = [...figure.querySelectorAll("button")];
  const keys = buttons.map((button) => button.querySelector(".key"));
  const values = buttons.map((button) => button.querySelector("b"));
  const summaries = values.map((value) => value.textContent);
  const note = figure.querySelector("figcaption").appendChild(document.createElement("output"));
  const hidden = new Set();
  const paths = chart.stacked ? uPlot.paths.stepped({ align: -1 }) : uPlot.paths.linear();
  const edge = { paths, spanGaps: true, stroke: "transparent", points: { show: false } };
  const line = (key, n) => ({
    ...edge,
    stroke: paint(key, "--hue"),
    width: chart.stacked ? 0 : 1.75,
    dash: key.matches(".dashed") ? [5, 4] : [],
    points: { show: chart.series[n][0].length <= 12 && !chart.stacked, fill: paint(key, "--hue") },
  });
  const axis = (label, size) => ({
    size,
    font: "11px system-ui, sans-serif",
    stroke: paint(figure, "--quiet"),
    grid: { stroke: paint(figure, "--rule"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : label(tick))),
  });
  const range = (_, low, high) => {
    if (chart.stacked || low == null) return [0, 1];
    if (chart.log) return uPlot.rangeLog(low, high, 10, true);
    const ends = [low, high, ...chart.includes];
    return uPlot.rangeNum(Math.min(...ends), Math.max(...ends), 0.05, true);
  };
  const showValues = (plot) => {
    const at = plot.cursor.idx == null ? null : plot.data[0][plot.cursor.idx];
    note.textContent = at == null ? "" : `at ${LABELS[chart.against](at)}`;
    chart.series.forEach(([xs, means], n) => {
      const near = xs.findIndex((x) => x >= at);
      const text = near < 0 ? "–" : LABELS[chart.unit](means[near]);
      values[n].textContent = at == null ? summaries[n] : text;
    });
  };
  const placeMarks = (plot) => {
    for (const mark of marks) {
      const at = Number(mark.dataset.at);
      mark.hidden = at < plot.scales.x.min || at > plot.scales.x.max;
      mark.style.left = `${plot.valToPos(at, "x")}px`;
    }
  };
  const options = {
    width: box.clientWidth,
    height: box.clientHeight,
    padding: [16, 16, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false } },
    scales: { x: { time: false }, y: { distr: chart.log ? 3 : 1, range } },
    axes: [axis(LABELS[chart.against], 26), axis(LABELS[chart.unit], 58)],
    series: [{}, ...keys.flatMap((key, n) => [line(key, n), { ...edge }, { ...edge }])],
    bands: keys.map((key, n) => ({
      series: [3 * n + 3, 3 * n + 2],
      fill: () => paint(key, "--hue")() + (chart.stacked ? "" : "33"),
    })),
    hooks: { setCursor: [showValues], draw: [placeMarks] },
  };
  const plot = (figure.plot = new uPlot(options, columns(chart, hidden), box));
  plot.over.append(...marks);
  buttons.forEach((button, n) =>
    button.addEventListener("click", () => {
      const show = hidden.delete(n) || !hidden.add(n);
      button.setAttribute("aria-pressed", !show);
      if (chart.stacked) plot.setData(columns(chart, hidden));
      for (const part of [1, 2, 3]) plot.setSeries(3 * n + part, { show });
    }),
  );
  new ResizeObserver(() => plot.setSize({ width: box.clientWidth, height: box.clientHeight })).observe(box);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
}

document.querySelectorAll("figure[data-chart]").forEach(draw);
