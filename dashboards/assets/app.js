// Shows the view that the address names.

const FOLLOW_MS = 2000;
const byId = (id) => document.getElementById(id);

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

function partsOf(view) {
  const unknown = view.filters.find((key) => state.has(key) && !payload.choices[key].includes(state.get(key)));
  try {
    if (view.id !== state.get("view")) throw new NotFound(`This page has no view ${state.get("view")}.`);
    if (unknown) throw new NotFound(`This page has no ${FILTERS[unknown].toLowerCase()} ${state.get(unknown)}.`);
    return view.parts();
  } catch (error) {
    if (!(error instanceof NotFound)) throw error;
    return warning("Not found", error.message);
  }
}

async function show() {
  const [before, focused] = [state.get("view"), document.activeElement];
  delete document.body.dataset.shown;
  state = new URLSearchParams([...new URLSearchParams(location.hash.slice(1))].filter(([, value]) => value));
  if (!state.has("view")) state.set("view", VIEWS[0].id);
  const view = VIEWS.find(({ id }) => id === state.get("view")) ?? VIEWS[0];
  const parts = partsOf(view);
  isPicking = false;
  remember();
  const tab = ({ id, question }) =>
    h("a", { id: `view-${id}`, ...to({ view: id }), "aria-current": id === view.id && "page" }, question);
  const contents = {
    views: VIEWS.map(tab),
    question: view.question,
    filters: filterControls(view),
    view: [controls.length > 0 && h("div", { class: "pickers" }, controls.splice(0)), parts],
  };
  for (const [id, children] of Object.entries(contents)) byId(id).replaceChildren(...present([children]));
  document.title = `${view.question} · calib`;
  if (state.get("view") !== before) scrollTo(0, 0);
  byId("views").scrollLeft = byId(`view-${view.id}`).offsetLeft - 48; // on a phone, the views are one scrolling line
  if (!focused.isConnected) (byId(focused.id) ?? byId("question")).focus();
  const drawn = state;
  await Promise.all(pendingDraws.splice(0).map((draw) => draw()));
  if (drawn.get("view") === state.get("view")) document.body.dataset.shown = `#${state}`;
}

/** On a served page: load again once the warehouse has changed, and say so if that can't be known or done. */
async function follow(edition, since = new Date()) {
  const reply = await fetch("edition").then(
    async (answer) => ({ ok: answer.ok, text: await answer.text() }),
    () => ({ text: "The server doesn't answer." }),
  );
  if (reply.ok && reply.text !== edition) return location.reload();
  const notice = reply.ok ? [] : [warning("Out of date", `As of ${since.toLocaleString()}. ${reply.text}`)];
  if (byId("notice").textContent !== (notice[0]?.textContent ?? "")) byId("notice").replaceChildren(...notice);
  setTimeout(follow, FOLLOW_MS, edition, reply.ok ? new Date() : since);
}

addEventListener("hashchange", show);
if (payload.edition) follow(payload.edition);
await show();
