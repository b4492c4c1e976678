// Keeps what the user has chosen in the address after "#", so that Back, a reload and a link work.

const FILTERS = ["q", "split", "step", "env", "end", "success", "solved", "seed", "least", "most"];
const withoutEmpty = (entries) => [...entries].filter(([, value]) => value !== "");
const readAddress = () =>
  Object.fromEntries(withoutEmpty(new URLSearchParams(location.hash.slice(1))));
let state = readAddress(); // each value is a string, and an empty value is left out

// Changes the state and draws the page. With `replace`, Back skips the state before.
function go(changes, replace = false) {
  const entries = withoutEmpty(Object.entries({ ...state, ...changes }));
  const hash = `#${new URLSearchParams(entries)}`;
  if (replace) history.replaceState(null, "", hash);
  else if (hash !== (location.hash || "#")) history.pushState(null, "", hash);
  state = readAddress();
  draw();
}

// Changes the episode list, which then starts from its first page and first episode.
const filterBy = (changes, replace) => go({ start: "", episode: "", ...changes }, replace);

// Lists the episodes that match just these filters, and moves the focus to the list.
function showEpisodes(filters) {
  filterBy({ ...Object.fromEntries([...FILTERS, "order"].map((name) => [name, ""])), ...filters });
  byId("episodes").focus({ preventScroll: true });
  byId("episodes").scrollIntoView();
}

addEventListener("popstate", () => {
  state = readAddress();
  draw();
});
