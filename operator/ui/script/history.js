// What has happened, from this server's own copy, which needs no leader.

// past has the last events that the server gave, how many were asked for, and why it gives none now.
const past = { history: null, wanted: 30, lost: "", asked: 0 };

async function fetchHistory() {
  const asked = ++past.asked;
  const outcome = await ask(`history?last=${past.wanted}`).then(history => ({ history, lost: "" }), error => ({ lost: error.message }));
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
  const events = past.history?.events ?? [];
  const notices = [past.lost && `this server's history cannot be brought up to date: ${past.lost}`, ...past.history?.notices ?? []];
  return (past.history || past.lost) && section("history", "History, newest first",
    notices.filter(Boolean).map(text => keyed(text, el("p", "warn", sentence(text)))),
    past.history && rows(events.toReversed().map(event => eventRow(view, event)), "Nothing yet."),
    events.length >= past.wanted && olderButton());
}

function eventRow(view, event) {
  const trouble = ["unhealthy", "risk", "problem", "no-leader"].includes(event.kind);
  const day = new Date(event.time).toLocaleDateString([], { month: "short", day: "numeric" });
  return row(`${event.time} ${event.summary}`, el("span", "soft", `${day}, ${timeOfDay(event.time)}`),
    el("b", !trouble ? "" : event.ended ? "good" : "bad", event.summary), el("span", "", withValues(view, event.reason, true)));
}

function olderButton() {
  const button = el("button", "", "Show older events");
  button.addEventListener("click", () => {
    past.wanted *= 4;
    fetchHistory().then(draw);
  });
  return button;
}
