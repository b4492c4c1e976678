// Draws the page for the present state: the header, findings and curves, then the episode browser.

const POLL_MS = 1000;
let runs = [];
let latestStamp; // under --follow, changes whenever a run has written more

const chosenRun = () => (runs[Number(state.run)] ? Number(state.run) : 0);

function showHeader(differences) {
  const title = runs.length === 1 ? runs[0].title : `${runs.length} runs`;
  const name = (n) =>
    runs.length > 1 && [swatch({ colour: runColour(n) }, el("b", "", runs[n].name)), " "];
  const facts = ({ model, training }, n) => {
    const { algo, step, maxSteps } = training;
    const hint = data.served ? "following" : "unfinished; --follow shows new steps";
    const progress = `${algo} · step ${step} of ${maxSteps}${step < maxSteps ? ` (${hint})` : ""}`;
    return el("p", "", name(n), `${model} · ${training ? progress : "evaluation only"}`);
  };
  const findings = ({ findings, nonFinite, hasData, speed }, n) => {
    const link = ([step, names]) => [
      " ",
      button(`nan ${n} ${step}`, `step ${step}`, () => showEpisodes({ run: n, step })),
      ` (${names.join(", ")})`,
    ];
    const more = nonFinite.length > 5 && ` and ${count(nonFinite.length - 5)} more steps`;
    const steps = [nonFinite.slice(0, 5).map(link), more];
    const finding = (...parts) => el("p", "finding", name(n), parts);
    const isHealthy = hasData && !findings.length && !nonFinite.length;
    return [
      nonFinite.length > 0 && finding("NaN or infinity at", steps, ", marked in red."),
      findings.map(({ code, message }) => finding(el("b", "", code), " ", message)),
      isHealthy && el("p", "healthy", name(n), "The doctor found nothing wrong."),
      !hasData && notice(name(n), "No data yet: the run has logged no step."),
      Boolean(speed) && el("p", "speed", name(n), `Speed: ${speed}`),
    ];
  };
  document.title = visible(`${title} · roll view`);
  fill(byId("name"), title);
  fill(byId("facts"), runs.map(facts));
  fill(byId("findings"), runs.map(findings));
  byId("configs").hidden = runs.length === 1;
  const head = ["Key", ...runs.map((_, n) => name(n))];
  fill(byId("differences"), differences.length ? table(head, differences) : "None.");
}

function showCurves({ key, sections, thinned, omitted }) {
  const opened = () => new URLSearchParams(state.open).getAll("s");
  const section = ([prefix, charts]) => {
    const summary = el("summary", "", prefix, el("small", "", ` ${charts.length}`));
    const open = Boolean(state.metric) || opened().includes(prefix);
    summary.dataset.key = `section ${prefix}`;
    summary.onclick = (event) => {
      if (state.metric) return;
      event.preventDefault();
      const now = open ? opened().filter((other) => other !== prefix) : [...opened(), prefix];
      go({ open: String(new URLSearchParams(now.map((name) => ["s", name]))) }, true);
    };
    const body = open && el("div", "charts", charts.map((chart) => figures(chart, runs)));
    return Object.assign(el("details", "", summary, body), { open });
  };
  const remedy = data.served ? "Find a metric" : "Under roll view RUN --follow, Find a metric";
  const leftOut = `${count(omitted)} env metrics are left out. ${remedy} searches all.`;
  const none = state.metric ? "No metric matches." : "No metrics yet.";
  fill(byId("key"), key.map((chart) => figures(chart, runs)));
  fill(
    byId("more"),
    sections.map(section),
    thinned && el("small", "", "Long curves keep the lowest and highest point of each stretch."),
    omitted > 0 && el("small", "", leftOut),
    !key.length && !sections.length && el("p", "", none),
  );
}

const remembered = new Map();

// Calls `make` only if `inputs` have changed since the last call under this name, so that the parts
// of the page which stay the same keep their scroll position and whatever the user has unfolded.
async function ifChanged(name, inputs, make) {
  const key = JSON.stringify(inputs);
  if (remembered.get(name)?.key !== key) remembered.set(name, { key, value: await make() });
  return remembered.get(name).value;
}

// `stamp` is fixed for the whole drawing. If a poll changed it midway, old data would be remembered
// under the new stamp, and never be replaced.
async function drawOnce(stamp) {
  const { metric, open, episode, group, ...filters } = state;
  const overview = await ifChanged("overview", [metric, stamp], () => ask("overview", { metric }));
  runs = overview.runs;
  await ifChanged("header", runs, () => showHeader(overview.differences));
  await ifChanged("curves", [metric, open, stamp], () => showCurves(overview.curves));
  showField("metric");

  const query = { ...filters, run: chosenRun() };
  const list = await ifChanged("list", [query, stamp], () => ask("list", query));
  await ifChanged("rows", [query, stamp], () => showList(list));
  await ifChanged("tasks", list.catalog.tasks, () => showTasks(list.catalog));
  showFilters(list.catalog, runs);

  const [run, id] = [query.run, episode ?? list.rows[0]?.id];
  for (const row of byId("rows").children) row.classList.toggle("chosen", row.episode === id);
  const askForGroup = () => id && ask("group", { run, episode: id });
  const bundle = await ifChanged("group", [run, id, stamp], askForGroup);
  const notify = () => showNotices(list.catalog, data.served ? bundle : data.samples[run]);
  await ifChanged("notices", [run, data.served && id, stamp], notify);
  const turns = bundle?.episodes.map((member) => member.turns); // a resume may play them again
  await ifChanged("detail", [run, id, group, turns], () => showDetail(id, bundle));
}

let [isDrawing, isOutdated] = [false, false];

// Draws one state at a time. States that the user has left while the server was busy are skipped.
async function draw() {
  isOutdated = true;
  if (isDrawing) return;
  document.body.setAttribute("aria-busy", (isDrawing = true));
  while (isOutdated) {
    isOutdated = false;
    const focused = document.activeElement;
    await drawOnce(latestStamp).then(() => fill(byId("status")), showError);
    if (document.activeElement === document.body && focused.dataset.key) {
      const controls = [...document.querySelectorAll("[data-key]")];
      const successor = controls.find((node) => node.dataset.key === focused.dataset.key);
      successor?.focus({ preventScroll: true });
    }
  }
  document.body.setAttribute("aria-busy", (isDrawing = false));
}

function showError(error) {
  fill(byId("status"), el("p", "finding", error.message));
  if (!data.served) throw error; // without a server, only a bug can fail
}

async function poll() {
  try {
    const now = (await ask("stamp")).stamp;
    if (now !== latestStamp || byId("status").hasChildNodes()) {
      latestStamp = now;
      await draw();
    }
  } catch (error) {
    showError(error);
  }
  setTimeout(poll, POLL_MS);
}

// A link to an episode or to a filtered list opens at the episodes.
(data.served ? poll() : draw()).then(() => {
  const isLink = ["episode", ...FILTERS].some((name) => state[name]);
  if (isLink && scrollY === 0) byId("episodes").scrollIntoView();
});
