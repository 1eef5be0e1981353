// A card for each server, by zone.

// Only a member has a health, as in the State's own healthy.
const isUnhealthy = x => isMember(x) && !x.healthy;

function servers(view) {
  const all = byID(view.state.servers), zoneOf = x => x.zone ?? "";
  const names = [...new Set(all.map(zoneOf))].sort(byName);
  const content = names.join("") === "" ? all.map(x => server(view, x)) : names.map(name => zone(view, name, all.filter(x => zoneOf(x) === name)));
  const gone = (view.state.config.retired ?? []).filter(id => !all.some(x => x.id === id)).sort(byName);
  return section("servers", "Servers", el("div", "grid", content), gone.length > 0 && el("p", "soft aside", `Retired, and kept out: ${gone.join(", ")}`));
}

function zone(view, name, inside) {
  return keyed(name, el("div", "zone",
    el("div", "line", el("h3", "", name ? `zone ${name}` : "no zone"), name && zoneSummary(view.state, name, inside)),
    inside.map(x => server(view, x))));
}

function zoneSummary(s, name, inside) {
  // As for the risk zone-down, a read replica does not keep a zone up.
  const z = s.zones?.find(z => z.name === name);
  const counted = inside.filter(x => (x.eligible || isVoter(x)) && !x.retired && x.status !== "left" && (isMember(x) || x.failed));
  if (counted.length > 0 && !counted.some(x => x.answering && !x.stalled)) return el("b", "bad", "✕ lost");
  if (!z) return el("b", "warn", "! no member that may vote");
  return el("span", "soft", `${count(z.voters.length, "vote")} · can lose ${z.failure_tolerance}`);
}

function server(view, x) {
  const s = view.state, leads = x.id === s.leader;
  const tags = [x.disk_hung ? "disk hung" : x.stalled ? "stalled" : x.slow_disk && "slow disk", x.reserved && "reserved", wayOut(s, x)].filter(Boolean);
  return keyed(x.id, el("div", `card server ${x.suffrage} ${isUnhealthy(x) ? "unhealthy" : ""}`,
    el("div", "line", el("h3", "", x.id), el("span", "tags", tags.map(text => tag(text)), tag(role(s, x), leads ? "leader" : ""))),
    health(view, x),
    remarks(view, x).filter(Boolean).map(([key, mood, ...text]) => keyed(key, el("p", mood, text))),
    keyed("facts", el("p", "soft", facts(view, x).filter(Boolean).map((fact, i) => [i > 0 && " · ", fact])))));
}

function role(s, x) {
  const roles = { "zone-standby": "standby", "zone-extra-voter": "voter, on loan", "read-replica": isVoter(x) ? "voter" : "read replica" };
  return x.id === s.leader ? "leader" : isMember(x) ? roles[x.node_type] ?? x.suffrage : "not a member";
}

function health(view, x) {
  if (!isMember(x)) return x.retired ? el("p", "", x.reason) : el("p", "warn", `… ${x.reason}`);
  if (!x.healthy) return el("p", "bad", el("b", "", "✕ unhealthy: "), withValues(view, x.reason));
  const healthy = view.live ? "healthy" : "was healthy";
  if (x.stable) return el("p", "good", `${view.live ? "✓" : "?"} ${healthy}`);
  return el("p", "warn", `… ${healthy}, `, x.stable_at ? `stable ${until(view, x.stable_at)}` : "not yet stable");
}

function wayOut(s, x) {
  if (x.retired) return isMember(x) ? "retiring" : "retired";
  return x.draining && (drained(s, x) ? "drained" : "draining");
}

// drained tells whether a drain has done all that it can. A voter keeps its vote if no server can take it.
function drained(s, x) {
  if (!isVoter(x)) return true;
  const held = s.holds.some(h => h.id === x.id && h.action !== "remove" || h.rule === "paused");
  const successor = s.servers.some(y => y.suffrage === "non-voter" && y.eligible && y.healthy && !y.draining && !y.reserved);
  return x.id !== s.leader && !held && !successor && !s.problem;
}

function remarks(view, x) {
  const reservation = x.reserved && view.state.config.reserved?.find(r => r.id === x.id);
  return [
    reservation && ["reservation", "", `it may be stopped${reservation.holder ? ` by ${reservation.holder}` : ""}; that ${ends(view)} `, until(view, reservation.until)],
    wayOut(view.state, x) === "drained" && isVoter(x) && ["drain", "", "it keeps its vote, as no server can take it"],
    x.replaying && ["replay", "warn", "… replaying its log, ", "so it is not stable yet"],
    x.backlogged && ["backlog", "warn", "… backlogged ",
      x.backlogged_since ? since(view, x.backlogged_since) : "in a cluster where no majority is known to keep up, so it does not count"],
    x.warning && ["warning", "warn", `! ${x.warning}`],
  ];
}

function facts(view, x) {
  const s = view.state;
  return [x.raft_address ?? x.address, x.tags?.[s.config.version_tag] ?? x.version,
    x.silent_since ? ["silent ", lasted(view, x, x.silent_since)] : x.unresponsive_since && ["unresponsive ", lasted(view, x, x.unresponsive_since)],
    x.id !== s.leader && x.last_contact && `lag ${x.lag}`];
}
