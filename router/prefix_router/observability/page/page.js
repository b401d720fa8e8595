// Names are untrusted input from clients and replicas, so all text is inserted as text nodes, never as HTML.

const REFRESH_INTERVAL_MS = 2000;
const FETCH_TIMEOUT_MS = 8000;
const MIN_DENSE_REPLICAS = 17;
const MIN_CHART_SPAN_S = 60;
const SOURCE_LABELS = { counters: "replicas' counters", replies: "replies' usage", estimate: "estimated" };
const TIER_TITLES = { gpu: "GPU", cpu: "CPU", store: "store" };
const PLACEHOLDER = "–";

const getById = (id) => document.getElementById(id);

function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function setStyle(node, property, value) {
  node.style.setProperty(property, value);
  return node;
}

const formatPercent = (ratio, digits = 1) =>
  ratio == null ? PLACEHOLDER : `${(ratio * 100).toFixed(digits)}%`;
const formatInteger = (number) => (number == null ? PLACEHOLDER : number.toLocaleString("en"));
const formatCompact = (number) =>
  number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

function formatDuration(seconds) {
  if (seconds == null) return PLACEHOLDER;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  const [unit, size] = seconds < 120 ? ["s", 1] : seconds < 7200 ? ["min", 60] : ["h", 3600];
  return `${formatCompact(Number((seconds / size).toFixed(1)))} ${unit}`;
}

// Empty unless a tier below the GPU had hits.
function listTierRates({ hit_rate_by_tier: rates }) {
  const tiers = rates.cpu || rates.store ? Object.keys(TIER_TITLES).filter((tier) => rates[tier]) : [];
  return tiers.map((tier) => `${TIER_TITLES[tier]} ${formatPercent(rates[tier])}`);
}

function renderStats(status, points) {
  const createStat = (title, value, unit, ...notes) =>
    createElement(
      "div",
      "card stat",
      createElement("h2", "", title),
      createElement("p", "value", value, createElement("small", "", unit)),
      createElement(
        "p",
        "muted",
        notes
          .filter(Boolean)
          .map((note) => note.replaceAll(" ", "\u00a0"))
          .join(" · "),
      ),
    );
  const source = status.hit_rate_source;
  const { saved } = status.since_start;
  const money = saved.estimated_money?.toLocaleString("en", {
    minimumFractionDigits: 2,
    maximumFractionDigits: 2,
  });
  const [title, latency] = hasTtft(status)
    ? ["First token", status.first_token_s]
    : ["Reply time", status.duration_s];
  getById("stats").replaceChildren(
    createStat(
      "Hit rate",
      source ? formatPercent(status.hit_rate) : PLACEHOLDER,
      SOURCE_LABELS[source] ?? "no traffic yet",
      ...listTierRates(status),
      `predicted ${formatPercent(status.predicted_hit_rate)}`,
      `best possible ${formatPercent(status.best_hit_rate)}`,
    ),
    createStat(
      "SLO met",
      formatPercent(status.slo_attainment),
      "of requests",
      `first token in ${formatDuration(status.slo.ttft)}`,
      `${formatDuration(status.slo.tpot)} a token`,
    ),
    createStat(
      title,
      formatDuration(latency.p50),
      "median",
      `p95 ${formatDuration(latency.p95)}`,
      `p99 ${formatDuration(latency.p99)}`,
    ),
    createStat(
      "Requests",
      formatCompact(points.at(-1)?.requests_per_s ?? 0),
      "a second",
      `${formatInteger(status.in_flight)} in flight`,
      `${formatInteger(status.held)} held`,
      formatCount(status.errors, "error"),
    ),
    createStat(
      "Prefill saved",
      formatCompact(saved.prefill_tokens),
      "tokens since start",
      `~${formatDuration(saved.estimated_gpu_s)} of GPU time`,
      money && `worth ~${money}`,
    ),
  );
}

// TTFT is measured only for streams. With none, the page shows the request duration.
const hasTtft = (status) => status.first_token_s.p50 != null || status.duration_s.p50 == null;

function renderFindings(findings) {
  getById("findings").replaceChildren(
    ...findings.map((finding) => {
      const scope = [
        finding.model && `Model ${finding.model}.`,
        finding.tenant && `Tenant ${finding.tenant}.`,
      ];
      return createElement(
        "div",
        "card finding",
        createElement("p", "", createElement("strong", "", "Finding"), finding.message),
        createElement("p", "muted", [finding.remedy, ...scope].filter(Boolean).join(" ")),
      );
    }),
  );
}

// `series` maps each line's class name to a function that returns its value for a point.
function renderChart(svg, points, series, yMax, formatLabel) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, top, bottom] = [56, width - 4, 8, height - 22];
  const end = points.at(-1)?.time ?? 0;
  const span = Math.max(MIN_CHART_SPAN_S, end - (points.find((point) => point.requests_per_s)?.time ?? end));
  const visiblePoints = points.filter((point) => point.time >= end - span);
  const scaleX = (time) => (right - ((end - time) / span) * (right - left)).toFixed(1);
  const scaleY = (value) => (bottom - (value / yMax) * (bottom - top)).toFixed(1);
  const parts = [0, yMax / 2, yMax].flatMap((value) => [
    createSvgElement("line", { x1: left, x2: right, y1: scaleY(value), y2: scaleY(value) }),
    createSvgElement(
      "text",
      { x: left - 8, y: scaleY(value), dy: 4, "text-anchor": "end" },
      value ? formatLabel(value) : "0",
    ),
  ]);
  parts.push(createSvgElement("text", { x: left, y: height - 4 }, `${formatDuration(span)} ago`));
  parts.push(createSvgElement("text", { x: right, y: height - 4, "text-anchor": "end" }, "now"));
  for (const [name, getValue] of Object.entries(series)) {
    for (const segment of splitAtGaps(visiblePoints, getValue)) {
      const d = `M${segment.map((point) => `${scaleX(point.time)},${scaleY(getValue(point))}`).join("L")}h0`;
      if (name === "primary")
        parts.push(
          createSvgElement("path", { class: "area", d: `${d}V${bottom}H${scaleX(segment[0].time)}Z` }),
        );
      parts.push(createSvgElement("path", { class: name, d }));
    }
  }
  if (visiblePoints.every((point) => series.primary(point) == null)) {
    parts.push(
      createSvgElement(
        "text",
        { x: (left + right) / 2, y: scaleY(yMax * 0.72), "text-anchor": "middle" },
        "No recent traffic",
      ),
    );
  }
  svg.replaceChildren(...parts);
}

function splitAtGaps(points, getValue) {
  const segments = [[]];
  for (const point of points) getValue(point) == null ? segments.push([]) : segments.at(-1).push(point);
  return segments.filter((segment) => segment.length);
}

function renderCharts(status, points) {
  const rates = {
    best: (p) => p.best_hit_rate,
    secondary: (p) => p.predicted_hit_rate,
    primary: (p) => p.hit_rate,
  };
  renderChart(getById("hit-chart"), points, rates, 1, (ratio) => formatPercent(ratio, 0));
  const key = hasTtft(status) ? "first_token_s" : "duration_s";
  const maxLatency = Math.max(0.01, ...points.map((point) => point[key][1] ?? 0));
  const yMax = [1, 2, 4, 6, 10]
    .map((step) => step * 10 ** Math.floor(Math.log10(maxLatency)))
    .find((s) => s >= maxLatency);
  getById("latency-title").textContent = hasTtft(status) ? "Time to first token" : "Time to the whole reply";
  renderChart(
    getById("latency-chart"),
    points,
    { secondary: (p) => p[key][1], primary: (p) => p[key][0] },
    yMax,
    formatDuration,
  );
}

function renderMissCauses(uncached) {
  const causes = Object.entries(uncached)
    .filter(([, cause]) => cause.tokens)
    .sort((a, b) => b[1].tokens - a[1].tokens);
  const setColor = (name, node) => setStyle(node, "--color", `var(--${name})`);
  const bars = causes.map(([name, cause]) =>
    setStyle(setColor(name, createElement("span", "")), "flex", cause.share * 100),
  );
  const entries = causes.map(([name, cause]) =>
    setColor(
      name,
      createElement(
        "div",
        "",
        createElement("p", "dot", cause.title, createElement("b", "", formatPercent(cause.share))),
        createElement("p", "muted", `${formatCompact(cause.tokens)} tokens. ${cause.remedy}`),
      ),
    ),
  );
  getById("causes").replaceChildren(
    ...(causes.length
      ? [createElement("div", "stack", ...bars), createElement("div", "causes", ...entries)]
      : [createElement("p", "muted", "Nothing has missed the cache.")]),
  );
}

// `parts` maps the class name of each part of the bar to its ratio.
function createMeter(ratio, className, prefix = "", parts = { whole: ratio }) {
  if (ratio == null) return PLACEHOLDER;
  const createBar = ([name, part]) => setStyle(createElement("span", name), "width", formatPercent(part));
  const track = createElement("span", "track", ...Object.entries(parts).map(createBar));
  return createElement(
    "span",
    `meter ${className}`,
    track,
    createElement("span", "", prefix + formatPercent(ratio)),
  );
}

function createHitRateMeter(row) {
  const prefix = row.hit_rate_source === "estimate" ? "~" : "";
  const meter = createMeter(row.hit_rate, "primary", prefix, row.hit_rate_by_tier);
  return createWithTooltip(meter, listTierRates(row).join(", "));
}

function formatTierSize([tier, { tokens, kind }]) {
  if (tokens == null) return `${kind} store`;
  return `${TIER_TITLES[tier]} ${kind === "estimated" ? "~" : ""}${formatCompact(tokens)}`;
}

const createErrorCount = (count) => createElement("span", count ? "error" : "muted", formatInteger(count));
const createWithTooltip = (text, title, className = "") =>
  Object.assign(createElement("span", className, text), { title });

function createStateLabel(replica) {
  const drainState = replica.in_flight ? "draining" : "drained";
  const label = replica.draining && replica.state === "up" ? drainState : replica.state;
  return createWithTooltip(label, replica.problem ?? "", `dot ${label}`);
}

// Each column is [title, className, renderCell].
function fillTable(table, columns, rows) {
  const head = createElement(
    "tr",
    "",
    ...columns.map(([title, className]) => createElement("th", className, title)),
  );
  const body = rows.map((row) =>
    createElement(
      "tr",
      "",
      ...columns.map(([, className, renderCell]) => createElement("td", className, renderCell(row))),
    ),
  );
  table.replaceChildren(createElement("thead", "", head), createElement("tbody", "", ...body));
  return table;
}

function renderReplicas(replicas) {
  const isUp = (replica) => replica.state === "up";
  getById("replica-count").textContent = `${replicas.filter(isUp).length} of ${replicas.length} up`;
  getById("replicas").className = replicas.length >= MIN_DENSE_REPLICAS ? "dense" : "";
  fillTable(
    getById("replicas"),
    [
      ["Name", "text", (r) => createWithTooltip(r.name, r.name)],
      ["State", "text", createStateLabel],
      ["In flight", "", (r) => formatInteger(r.in_flight)],
      ["Requests", "wide-only", (r) => formatInteger(r.requests)],
      ["Hit rate", "", createHitRateMeter],
      ["Predicted", "wide-only", (r) => formatPercent(r.predicted_hit_rate)],
      ["Cache tokens", "text wide-only", (r) => Object.entries(r.tiers).map(formatTierSize).join(" · ")],
      ["KV events", "text wide-only", (r) => createElement("span", `dot events-${r.kv_events}`, r.kv_events)],
      ["KV in use", "wide-only", (r) => createMeter(r.kv_usage, "secondary")],
      ["First token", "wide-only", (r) => formatDuration(r.mean_first_token_s)],
      ["Preemptions", "wide-only", (r) => createErrorCount(r.preemptions)],
      ["Errors", "", (r) => createErrorCount(r.errors)],
    ],
    [...replicas].sort((a, b) => isUp(a) - isUp(b)),
  );
}

function renderGroups(status) {
  const groups = [
    ["Models", status.models],
    ["Tenants", status.tenants],
  ].filter(([, rows]) => rows.length > 1);
  getById("groups").replaceChildren(
    ...groups.map(([title, rows]) =>
      createElement(
        "section",
        "card",
        createElement("div", "title", createElement("h2", "", title)),
        fillTable(
          createElement("table", ""),
          [
            ["Name", "text", (row) => createWithTooltip(row.name, row.name)],
            ["Prompt tokens", "", (row) => formatCompact(row.prompt_tokens)],
            ["SLO met", "", (row) => formatPercent(row.slo_attainment)],
            ["Hit rate", "", createHitRateMeter],
          ],
          rows,
        ),
      ),
    ),
  );
}

function renderPage(status, points) {
  const fields = [
    `${status.policy} policy`,
    formatCount(status.replicas.length, "replica"),
    formatCount(status.workers.configured, "worker"),
    status.redis && `Redis ${status.redis}`,
  ];
  getById("overview").textContent = fields.filter(Boolean).join(" · ");
  getById("window").textContent =
    `Figures cover the last ${formatDuration(Math.ceil(status.window_s))}. A ~ marks an estimate.`;
  renderStats(status, points);
  renderFindings(status.findings);
  renderCharts(status, points);
  renderMissCauses(status.uncached);
  renderReplicas(status.replicas);
  renderGroups(status);
}

async function fetchJson(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
  if (!response.ok) throw new Error(`${path} returned HTTP ${response.status}`);
  return response.json();
}

async function refreshPage() {
  setTimeout(refreshPage, REFRESH_INTERVAL_MS);
  if (document.hidden && lastResponses) return;
  const responses = await Promise.all([fetchJson("status"), fetchJson("history")]).catch(() => null);
  document.body.className = responses ? "live" : "stale";
  getById("connection").textContent = responses ? "Live" : "The router does not answer";
  if (responses) renderPage(...(lastResponses = responses));
}

let lastResponses = null;
addEventListener("resize", () => lastResponses && renderCharts(...lastResponses));
refreshPage();
