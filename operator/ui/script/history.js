// What has happened, from this server's own copy, which needs no leader.

// past has the last events that the server gave, how many are wanted, whether there may be more, why it gives
// none now, and the incidents that the reader has opened.
const past = { history: null, wanted: 30, more: false, lost: "", asked: 0, unfolded: new Set() };

async function fetchHistory() {
  const asked = ++past.asked, { wanted } = past;
  const outcome = await ask(`history?last=${wanted}`).then(history => ({ history, lost: "", more: history.events.length >= wanted }), error => ({ lost: error.message }));
  if (asked === past.asked) Object.assign(past, outcome); // the button may have overtaken this answer
}

async function followHistory(changed) {
  for (;;) {
    if (!document.hidden) await fetchHistory();
    changed();
    await pause(2000);
  }
}

function historyPart(view) {
  const notices = [past.lost && `this server's history cannot be brought up to date: ${past.lost}`, ...past.history?.notices ?? []];
  return (past.history || past.lost) && section("history", "History, newest first",
    notices.filter(Boolean).map(text => keyed(text, el("p", "warn", sentence(text)))),
    past.history && rows(historyRows(view, past.history).toReversed(), "Nothing yet."),
    past.more && olderButton());
}

// historyRows has a row for each incident, in the place of its first event, and for each event that is in none.
function historyRows(view, { events, incidents = [] }) {
  const within = new Map(incidents.flatMap(incident => incident.events.map(i => [i, incident])));
  return events.map((event, i) => !within.has(i) ? eventRow(view, event)
    : within.get(i).events[0] === i && incidentRow(view, within.get(i), events)).filter(Boolean);
}

function timeCell(time) {
  return el("span", "soft", `${new Date(time).toLocaleDateString([], { month: "short", day: "numeric" })}, ${timeOfDay(time)}`);
}

function eventRow(view, event) {
  const trouble = ["unhealthy", "risk", "problem", "no-leader", "outage"].includes(event.kind);
  return row(`${event.time} ${event.summary}`, timeCell(event.time),
    el("b", !trouble ? "" : event.unmended ? "warn" : event.ended ? "good" : "bad", event.summary), el("span", "", withValues(view, event.reason, true)));
}

function incidentRow(view, incident, events) {
  const { time } = events[incident.events[0]];
  const details = keyed(time, el("details", "",
    el("summary", "row", timeCell(time), el("b", incident.open ? "bad" : "", incident.summary),
      el("span", "", incident.outcome && `${incident.outcome} `, el("span", "soft", `(${count(incident.events.length, "event")})`))),
    incident.events.toReversed().map(i => eventRow(view, events[i]))));
  details.toggleAttribute("open", past.unfolded.has(time));
  details.firstChild.addEventListener("click", event => {
    event.preventDefault();
    if (!past.unfolded.delete(time)) past.unfolded.add(time);
    draw();
  });
  return details;
}

function olderButton() {
  const button = el("button", "", "Show older events");
  button.addEventListener("click", () => {
    past.wanted = 4 * past.history.events.length;
    fetchHistory().then(draw);
  });
  return button;
}
