// What the autopilot may not do, and what it has done.

function holds(view) {
  const hold = h => row(`${h.rule} ${h.action} ${h.id}`, tag(h.rule), el("b", "", `${h.action} ${h.id}`),
    el("span", "", withValues(view, h.reason), h.until && el("span", "soft", ` · ${ends(view)} ${until(view, h.until)}`)));
  return view.state.holds.length > 0 && section("holds", "Held: what it may not do, and why", rows(byID(view.state.holds).map(hold)));
}

function steps(view) {
  const step = x => row(x.number, el("span", "soft", ago(view, x.time)), el("b", "", `${x.action} ${x.id}`), el("span", "", withValues(view, x.reason, true)));
  return section("steps", `Steps that ${view.state.leader} has taken, newest first`, rows(view.state.steps.toReversed().map(step), "None yet."));
}
