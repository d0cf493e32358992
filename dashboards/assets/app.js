// Shows the view that the address names.

const FOLLOW_MS = 2000;

function filterControls(view) {
  const control = ([key, label]) => {
    const choices = new Set(present([payload.choices[key], state.get(key)]));
    return picker(key, label, [...choices], { any: "All", disabled: !view.filters.includes(key) || !choices.size });
  };
  return [
    Object.entries(FILTERS).map(control),
    Object.keys(FILTERS).some((key) => state.has(key)) && link(noFilters(), "Clear"),
  ];
}

async function show() {
  const [hash, before, focused] = [location.hash, state.get("view"), document.activeElement?.id];
  state = new URLSearchParams(hash.slice(1));
  const view = VIEWS.find(({ id }) => id === state.get("view")) ?? VIEWS[0];
  const tab = ({ id, question }) =>
    h("a", { href: address({ view: id }), "aria-current": id === view.id && "page" }, question);
  const contents = {
    views: VIEWS.map(tab),
    question: view.question,
    filters: filterControls(view),
    view: view.parts(),
  };
  for (const [id, children] of Object.entries(contents))
    document.getElementById(id).replaceChildren(...present([children]));
  document.title = `${view.question} · calib`;
  if (state.get("view") !== before) scrollTo(0, 0);
  if (focused) document.getElementById(focused)?.focus();
  await Promise.all(pendingDraws.splice(0).map((draw) => draw()));
  document.body.dataset.shown = hash;
}

/** On a served page: load again once the warehouse has changed. The address keeps the reader's place. */
async function follow(edition) {
  const latest = await fetch("edition").then(
    (reply) => (reply.ok ? reply.text() : edition),
    () => edition,
  );
  if (latest === edition) setTimeout(follow, FOLLOW_MS, edition);
  else location.reload();
}

addEventListener("hashchange", show);
if (payload.edition) follow(payload.edition);
await show();
