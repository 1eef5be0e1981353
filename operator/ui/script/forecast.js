// What will happen, or would if a server or a zone stopped.

// ahead has the reader's choice, and the last outlook or error with the choice and the cursor that it is for.
const ahead = { choice: "", answer: null };

// suppositions maps each choice to the servers that stop.
function suppositions(s) {
  const up = byID(s.servers.filter(x => isMember(x) && x.answering)), zones = Map.groupBy(up.filter(x => x.zone), x => x.zone);
  return new Map([
    ...[...zones.keys()].sort(byName).map(name => [`if the zone ${name} stops`, zones.get(name).map(x => x.id)]),
    ...up.map(x => [`if the server ${x.id} stops`, [x.id]])]);
}

// A forecast can cost the leader seconds, so the same is asked for again only after a change, and after a
// rest of ten times what it took.
async function followForecast(changed) {
  for (let rested = 0; ; await pause(200)) {
    const { live, state, status } = currentView(), { choice, answer } = ahead, began = Date.now();
    if (!live || document.hidden || answer?.choice === choice && (began < rested || answer.outlook && answer.cursor === status.cursor)) continue;
    const query = new URLSearchParams(suppositions(state).get(choice)?.map(id => ["stop", id]));
    const outcome = await ask(`forecast?${query}`).then(outlook => ({ outlook }), error => ({ lost: error.message }));
    ahead.answer = { choice, cursor: status.cursor, ...outcome };
    rested = Date.now() + Math.min(30_000, 10 * (Date.now() - began) + (outcome.lost ? 2000 : 0));
    changed();
  }
}

function forecast(view) {
  const choices = suppositions(view.state);
  if (!choices.has(ahead.choice)) ahead.choice = "";
  const answer = ahead.answer?.choice === ahead.choice && ahead.answer;
  return section("forecast", "Forecast", keyed("choice", el("p", "", chooser([...choices.keys()]))),
    !view.live ? el("p", "soft", "There is no forecast while the state is old.")
      : !answer ? el("p", "soft", "Asking the leader…")
      : answer.lost ? el("p", "warn", `This server gives no forecast: ${answer.lost}.`) : outlookParts(view, answer.outlook));
}

function chooser(choices) {
  const option = (value, text) => keyed(value, new Option(text, value, false, value === ahead.choice));
  const select = el("select", "", option("", "if nothing else changes"), choices.map(choice => option(choice, choice)));
  select.addEventListener("change", () => {
    ahead.choice = select.value;
    draw();
  });
  return el("label", "", "What happens ", select);
}

function outlookParts(view, o) {
  const line = (mood, text) => keyed(text, el("p", mood, text)), e = o.election, end = o.end;
  const voters = byID(end.servers.filter(isVoter)).map(x => x.id).join(", ");
  return [
    o.no_quorum && line("bad", "✕ The responsive voters are no majority, so the cluster has no quorum."),
    rows(course(view, o), "No step follows."),
    !o.no_quorum && (e || o.steps.length > 0) && line("", `In the end${e ? `, if ${e.candidates[0]} wins,` : ""} ${end.leader} leads, the voters are ${voters}, and it can lose ${end.failure_tolerance || "none"}.`),
    byID(Object.entries(e?.otherwise ?? {}).map(([id, other]) => ({ id, steps: other.steps.slice(e.after) })))
      .map(({ id, steps }) => line("", `If ${id} wins: ${steps.map(x => `${x.action} ${x.id}`).join(", ") || "no step"}.`)),
    end.risks.filter(() => ahead.choice || o.steps.length > 0).map(r => line("warn", `! Risk in the end: ${r.reason}.`)),
    (o.assumptions ?? []).map(text => line("soft", text)),
    keyed("age", el("p", "soft", "Worked out ", ago(view, o.start), "."))];
}

// course times a step from the election before it, if there is one, as nobody knows how long that takes.
function course(view, o) {
  const e = o.election, after = (start, from, to) => between(from, to) < .5 ? start : `${start} + ${span(between(from, to))}`;
  const real = !ahead.choice && !view.state.config.paused;
  const when = time => real && between(view.state.time, time) > 0 ? until(view, time) : after("now", o.start, time);
  const entry = (key, time, what, why) => row(key, el("span", "soft", time), el("b", "", what), el("span", "", withValues(view, why)));
  const list = o.steps.map((x, i) => entry(x.number, e && i >= e.after ? after("elected", e.time, x.time) : when(x.time), `${x.action} ${x.id}`, x.reason));
  return !e ? list : list.toSpliced(e.after, 0, entry("election", when(e.time), "election",
    `no forecast can know how long it takes, or which of ${e.candidates.join(", ")} wins; what follows is if ${e.candidates[0]} does`));
}
