// The page, from top to bottom. A part is a function from currentView's result to elements, or to
// nothing, and has a file in this folder. The files are served as one script.

function draw() {
  const view = currentView(), show = (id, parts) => patch(document.getElementById(id), parts.map(part => part(view)));
  drawHeader(view);
  show("notices", [linkNotice, stateNotices, standing]);
  // These need a state. Holds come before the servers: they are what an operator is here for.
  show("cluster", view.state ? [oldTitle, risks, figures, strangers, upgrade, holds, servers, forecast, steps] : []);
  document.getElementById("cluster").className = view.live || !view.state ? "" : "old";
  show("past", [historyPart]);
  announce();
}

const oldTitle = ({ live, age }) => !live && el("h2", "", "The last state seen, ", `${span(age)} ago`);

// By then every file has run.
document.addEventListener("DOMContentLoaded", () => {
  follow(draw);
  followHistory(draw);
  followForecast(draw);
  setInterval(draw, 500); // the age grows while no answer comes
  document.addEventListener("visibilitychange", draw); // a hidden tab's timers are slowed
});
