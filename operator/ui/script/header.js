// The header stays in sight, and says whether the page is live.

// doubt names what keeps the page from being live.
function doubt({ live, lost, status }) {
  if (live) return "";
  if (lost) return access.refused ? "A token is needed" : "Lost contact with this server";
  if (!status?.notice) return "Waiting for an answer";
  if (status.diagnosis?.removed) return "No longer a member";
  return status.standing.reason ? "No leader" : "No word from the leader";
}

function drawHeader(view) {
  const { state, live, age } = view, header = document.querySelector("header");
  header.className = live || !view.status && !view.lost ? "" : "old";
  patch(document.getElementById("link"), [live ? el("span", "soft", "● live")
    : el("span", "", el("b", "", `✕ ${doubt(view)}`), state && [" · the state shown is ", `${span(age)} old`])]);
  document.title = `${live ? headline(view).sign : "?"} autopilot`;
}

// announce tells a screen reader of each notice once: their titles have no clock in them.
function announce() {
  const titles = [...document.querySelectorAll(":not(.old) > .notice h3")].map(title => el("p", "", title.textContent));
  patch(document.getElementById("alert"), titles.map(title => keyed(title.textContent, title)));
}
