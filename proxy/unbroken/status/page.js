// Every value reaches the document as a text node, by way of `h`: models and error codes are others' text.

const LOOK_EVERY = 2000;
const AFTER_NEWS = 500;

// The query goes along, since it can carry the access token.
const own = (page) => `${location.origin}${location.pathname.replace(/\/*$/, "/")}${page}${location.search}`;
const $ = (id) => document.getElementById(id);
const words = (name) => String(name).replaceAll("_", " ");
const count = (number) => number.toLocaleString("en");
const percent = (part, whole) => `${(100 * part) / whole}%`;

function h(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return `${Math.floor(seconds / 60)}m ${String(Math.floor(seconds % 60)).padStart(2, "0")}s`;
}

const size = (bytes) => (bytes < 1000 ? `${bytes} B` : `${count(Math.round(bytes / 1000))} kB`);
const pill = (state, text) => h("span", `pill ${state}`, text ?? words(state));
const twoLines = (first, second, classes = "") =>
  h("div", classes, h("div", "clip", first), h("div", "clip faint", second));
const who = (turn) => twoLines(turn.model || turn.method || "request", turn.route || "no route");

function fill(id, items, render, whenEmpty) {
  $(id).replaceChildren(...(items.length ? items.map(render) : [h("p", "empty", whenEmpty)]));
}

// Totals ---------------------------------------------------------------------------------------------------

function showFigures({ running, outcomes, cuts }) {
  const total = Object.values(outcomes).reduce((a, b) => a + b, 0);
  const sum = (field) => cuts.reduce((a, row) => a + row[field], 0);
  const figure = (value, label, tone) => h("div", "figure", h("b", value ? tone : "", count(value)), h("small", "", label));
  $("figures").replaceChildren(
    figure(running, "running now"),
    figure(total, "recent turns"),
    figure(sum("cuts"), "cuts in them"),
    figure(outcomes.recovered ?? 0, "turns recovered", "recovered"),
    figure((outcomes.failed ?? 0) + (outcomes.interrupted ?? 0), "failed or interrupted", "failed"),
  );
}

// Live turns -----------------------------------------------------------------------------------------------

function activity(turn) {
  if (turn.stage === "backing_off") return ["quiet", "Waiting to try again"];
  if (turn.output_advanced) return ["answering", "Model output is advancing"];
  const silence = turn.since_output === null ? "no output yet" : `no output for ${duration(turn.since_output)}`;
  if (turn.connection_alive) return ["alive", `Connection alive, ${silence}`];
  if (turn.since_bytes === null) return ["quiet", "Waiting for the upstream"];
  return ["quiet", `Silent for ${duration(turn.since_bytes)}`];
}

function liveRow(turn) {
  const [tone, text] = activity(turn);
  const attempt = turn.upstream ? `attempt ${turn.attempt} to ${turn.upstream} · ${size(turn.bytes)}` : "";
  const pulse = h("span", `pulse ${tone}`, text);
  return h("div", "row", pill(turn.stage), who(turn), twoLines(pulse, attempt), h("div", "right", duration(turn.age)));
}

// Recent turns ---------------------------------------------------------------------------------------------

function failure({ cause, status, code, phase }) {
  const what = cause === "status" ? `HTTP ${status}` : words(cause);
  return `${what}${code ? ` (${code})` : ""}${cause === "status" ? "" : ` in ${words(phase)}`}`;
}

function track({ attempts = [], stages = [], duration: known }) {
  // An interrupted turn has no end, so it is drawn a little past the last thing known of it.
  const total = known || 1.1 * Math.max(0.001, ...stages.map(([time]) => time));
  const spans = stages.map(([from, stage], i) => ({ stage, from, to: stages[i + 1]?.[0] ?? total }));
  const place = (element, from, to) => styled(element, { left: percent(from, total), width: percent(to - from, total) });
  const element = h("div", "track");
  for (const { stage, from, to } of spans) {
    if (stage === "backing_off") element.append(place(h("i", stage), from, to));
  }
  for (const { start, age, cause } of attempts) {
    const end = Math.min(age || cause || known ? start + (age ?? 0) : total, total);
    const parts = spans
      .map(({ stage, from, to }) => [stage, Math.min(to, end) - Math.max(from, start)])
      .filter(([stage, length]) => length > 0 && stage !== "backing_off")
      .map(([stage, length]) => styled(h("i", stage), { width: percent(length, end - start) }));
    element.append(place(h("div", "attempt", ...parts), start, end));
    if (cause) element.append(styled(h("i", "cut"), { left: percent(end, total) }));
  }
  return element;
}

function gist(turn) {
  if (turn.rejection) return `HTTP ${turn.status ?? "error"}: ${words(turn.rejection)}`;
  if (turn.replay_of) return `from the generation of ${turn.replay_of}`;
  const steps = (turn.attempts ?? []).filter((attempt) => attempt.cause).map(failure);
  if (turn.attempts?.some((attempt) => attempt.hedge)) steps.push("hedged");
  if (turn.sealed) steps.push("sealed");
  if (turn.retracted) steps.push("text retracted");
  if (turn.upstream) steps.push(`answered by ${turn.upstream}`);
  if (turn.reason) steps.push(`not retried: ${words(turn.reason)}`);
  return steps.join(" → ");
}

function story(turn) {
  const attempts = (turn.attempts ?? []).map((attempt) => {
    const ending = attempt.cause ? failure(attempt) : attempt.lost ? "lost the race" : turn.upstream ? "complete" : "unfinished";
    const decision = attempt.retried ? "; re-issued" : attempt.cause && turn.reason ? `; not retried: ${words(turn.reason)}` : "";
    return h("li", "", `${attempt.upstream}: ${ending} after ${duration(attempt.age ?? 0)} and ${size(attempt.bytes ?? 0)}${decision}`);
  });
  const { input_tokens: input, output_tokens: output } = turn.usage ?? {};
  const facts = [turn.dialect, turn.hold && `hold: ${turn.hold}`, turn.rung && `rung: ${words(turn.rung)}`, input && `${count(input)} tokens in`, output && `${count(output)} out`];
  return h(
    "div",
    "story",
    attempts.length ? h("ol", "", ...attempts) : null,
    h("div", "faint", facts.filter(Boolean).join(" · ")),
    h("code", "faint", `unbroken show ${turn.id}`),
  );
}

function turnRow(turn) {
  const timeline = h("div", "", turn.attempts ? track(turn) : null, h("div", "clip faint", gist(turn)));
  const started = new Date(turn.time * 1000).toLocaleTimeString("en-GB");
  const times = twoLines(turn.outcome === "interrupted" ? "–" : duration(turn.duration ?? 0), started, "right");
  const row = h("details", "", h("summary", "row", pill(turn.outcome), who(turn), timeline, times), story(turn));
  row.id = `${turn.id}-${turn.outcome}`;
  return row;
}

// Rows stay where they are, so that an open one stays open and a selection survives.
function showRecent(turns) {
  const list = $("recent");
  if (!turns.length) return fill("recent", [], null, "No turns yet. Each request will show here, with its attempts.");
  const rows = turns.map((turn) => $(`${turn.id}-${turn.outcome}`) ?? turnRow(turn));
  for (const child of [...list.children]) if (!rows.includes(child)) child.remove();
  rows.forEach((row, i) => list.children[i] === row || list.insertBefore(row, list.children[i] ?? null));
}

// The side column ------------------------------------------------------------------------------------------

const tip = ({ finding, remedy }) => h("div", "tip", h("b", "", finding), h("p", "faint", remedy));

function cutRow({ cause, phase, cuts, recovered }) {
  const meter = h("div", "meter", styled(h("i"), { width: percent(recovered, cuts) }));
  const name = h("div", "clip", words(cause), h("span", "faint", ` in ${words(phase)}`));
  return h("div", "row", name, meter, h("div", "right", `${recovered} of ${cuts}`));
}

function breakerRow({ route, upstream, model, state, wait }) {
  const text = state === "open" && wait ? `open, ${Math.ceil(wait)} s` : state;
  return h("div", "row", twoLines(upstream, [route, model].filter(Boolean).join(" · ")), pill(state, text));
}

// Staying current ------------------------------------------------------------------------------------------

let sideShown = "";

function show(status) {
  const { live, running, journal, advice, cuts, breakers } = status;
  $("version").textContent = status.version;
  $("journal").textContent = journal.store ? `Journal: ${journal.store}` : "The journal is off: these turns are from memory.";
  $("trouble").hidden = !journal.trouble;
  $("trouble").textContent = journal.trouble ? `The journal is failing, and requests go on without it: ${journal.trouble}` : "";
  $("live-note").textContent = running > live.length ? `the oldest ${live.length} of ${count(running)}` : "";
  showFigures(status);
  fill("live", live, liveRow, "Nothing is running.");
  showRecent(status.recent);
  if (sideShown === (sideShown = JSON.stringify([advice, cuts, breakers]))) return;
  fill("advice", advice, tip, "Nothing to advise.");
  fill("cuts", cuts, cutRow, "No stream has been cut.");
  fill("breakers", breakers, breakerRow, "Each appears with its first request.");
}

function showLink(state) {
  $("link").className = `pill ${state}`;
  $("link").textContent = state;
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
let events = null;
let wake = () => {};

// A hidden tab lets go of its connection: a browser has only six for each host.
function listen() {
  events?.close();
  events = document.hidden ? null : new EventSource(own("events"));
  for (const name of ["stage", "end"]) events?.addEventListener(name, () => wake());
}

async function look() {
  try {
    const response = await fetch(own("status"), { signal: AbortSignal.timeout(15000) });
    if (!response.ok) throw new Error(response.statusText);
    show(await response.json());
    showLink("connected");
  } catch {
    showLink("offline");
  }
}

document.addEventListener("visibilitychange", listen);
listen();
for (;;) {
  const news = new Promise((resolve) => (wake = resolve));
  if (!document.hidden) await look();
  await Promise.all([sleep(AFTER_NEWS), Promise.race([news, sleep(LOOK_EVERY)])]);
}
