"use strict";

// el builds an element. Strings become text nodes, so names and tags are never markup.
function el(tag, className, ...children) {
  const e = document.createElement(tag);
  e.className = className;
  e.append(...children.flat(Infinity).filter(Boolean));
  return e;
}

const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const between = (from, to) => (Date.parse(to) - Date.parse(from)) / 1000;

function span(seconds) {
  const s = Math.max(0, Math.round(seconds));
  if (s < 60) return `${s} s`;
  return s < 3600 ? `${Math.floor(s / 60)} min ${s % 60} s` : `${Math.floor(s / 3600)} h ${Math.floor(s / 60) % 60} min`;
}

const ago = seconds => seconds < 1 ? "just now" : `${span(seconds)} ago`;
const section = (title, ...content) => el("section", "", el("h2", "", title), content);
const rows = (list, none) => list.length ? el("div", "card rows", list.map(cells => el("div", "row", cells))) : el("p", "soft", none);
const notice = (grave, title, text) => el("div", `card notice ${grave ? "grave" : ""}`, el("h3", "", `${grave ? "✕" : "!"} ${title}`), el("p", "", text));
const figure = (mood, value, label) => el("div", "card", el("p", `figure ${mood}`, value), el("p", "soft", label));

function figures(s) {
  const members = s.servers.filter(x => x.suffrage !== "none"), voters = members.filter(x => x.suffrage === "voter");
  const unhealthy = members.filter(x => !x.healthy).length, spare = s.failure_tolerance;
  return el("div", "grid figures",
    figure(unhealthy ? "bad" : "good", unhealthy ? `✕ ${unhealthy} unhealthy` : "✓ Healthy", `of ${count(members.length, "server")}`),
    figure(spare ? "" : "bad", spare ? `Can lose ${spare}` : "! Can lose none",
      s.optimistic_failure_tolerance > spare ? `at once, or ${s.optimistic_failure_tolerance} one by one` : spare ? "of its voters" : "the next voter lost stops it"),
    figure("", `${voters.filter(x => x.responsive).length} of ${voters.length} voters`, `respond; a majority is ${Math.floor(voters.length / 2) + 1}`),
    figure("", s.leader, `leads, in term ${s.term}, for ${span(between(s.elected, s.time))}`));
}

function server(s, x) {
  const leads = x.id === s.leader;
  const roles = { "zone-standby": "standby", "zone-extra-voter": "voter, on loan", "read-replica": x.suffrage === "voter" ? "voter" : "read replica" };
  const role = leads ? "leader" : x.suffrage === "none" ? "not a member" : roles[x.node_type] ?? x.suffrage;
  let health = el("p", "good", "✓ healthy");
  if (!x.healthy) health = el("p", "bad", el("b", "", "✕ unhealthy: "), x.reason);
  else if (!x.stable) health = el("p", "warn", `… healthy, ${x.stable_at ? `stable in ${span(between(s.time, x.stable_at))}` : "not yet stable"}`);
  const facts = [x.raft_address ?? x.address, x.tags?.[s.config.version_tag] ?? x.version];
  if (x.silent_since) facts.push(`silent for ${span(between(x.silent_since, s.time))}`);
  else if (x.unresponsive_since) facts.push(`unresponsive for ${span(between(x.unresponsive_since, s.time))}`);
  if (!leads && x.suffrage !== "none") facts.push(`lag ${x.lag}`);
  const backlog = x.backlogged_since ? `for ${span(between(x.backlogged_since, s.time))}` : "in a cluster where no majority is known to keep up, so it does not count";
  const tags = [x.disk_hung ? "disk hung" : x.stalled && "stalled", x.draining && "draining"].filter(Boolean);
  return el("div", `card server ${x.suffrage} ${x.healthy ? "" : "unhealthy"}`,
    el("div", "line", el("h3", "", x.id), el("span", "", tags.map(tag => [el("span", "tag", tag), " "]), el("span", `tag ${leads ? "leader" : ""}`, role))),
    health, x.backlogged && el("p", "warn", `… backlogged ${backlog}`), x.warning && el("p", "warn", `! ${x.warning}`), el("p", "soft", facts.filter(Boolean).join(" · ")));
}

function servers(s) {
  const names = [...new Set(s.servers.map(x => x.zone ?? ""))].sort();
  if (names.join("") === "") return el("div", "grid", s.servers.map(x => server(s, x)));
  return el("div", "grid", names.map(name => {
    const inside = s.servers.filter(x => (x.zone ?? "") === name), zone = s.zones?.find(z => z.name === name);
    const summary = !zone ? "" : inside.some(x => x.healthy)
      ? el("span", "soft", `${count(zone.voters.length, "vote")} · can lose ${zone.failure_tolerance}`)
      : el("b", "bad", "✕ lost");
    return el("div", "zone", el("div", "line", el("h3", "", name ? `zone ${name}` : "no zone"), summary), inside.map(x => server(s, x)));
  }));
}

function upgrade(s) {
  const u = s.upgrade, voters = s.servers.filter(x => x.suffrage === "voter");
  if (!u.reason) return null;
  const bar = el("progress", "");
  bar.max = voters.length;
  bar.value = voters.filter(x => u.new?.includes(x.id)).length;
  return section(u.target_version ? `Upgrade to ${u.target_version}` : "Upgrade", el("div", "card",
    el("div", "line", el("p", "", el("span", "tag", u.status), " ", u.reason), u.target_version && el("span", "soft", `${bar.value} of ${bar.max} votes moved`)),
    u.target_version && bar));
}

const strangers = list => list?.length > 0 && section("Strangers: servers of another cluster, which are ignored",
  rows(list.map(x => [el("span", "tag", "stranger"), el("b", "", x.address), el("span", "", `of the cluster ${x.identity}`)])));

// standing is what the server knows by itself. One of an earlier release tells only its members.
function standing(status) {
  const own = status.standing, members = status.members ?? [];
  const mute = own?.reason && members.some(m => m.id === status.id && m.suffrage !== "voter");
  const facts = own && [["term", `${own.term}`], ["last entry", `${own.last_index}, of term ${own.last_term}`], ["cluster", own.identity], ["no leader", own.reason],
    ["reach", mute && "not known: it has no vote, so it calls nobody"]].filter(([, value]) => value);
  const remark = m => m.id === status.id ? "this server" : own?.unreachable?.includes(m.id) ? "✕ unreachable" : own?.empty_voters?.includes(m.id) && "✕ started empty";
  return [
    own && section(status.id ? `This server, ${status.id}` : "This server", rows(facts.map(([name, value]) => [el("b", "", name), el("span", "", value)]))),
    section("This server's raft configuration",
      rows(members.map(m => [el("span", "tag", m.suffrage), el("b", "", m.id), el("span", "", [m.address, remark(m)].filter(Boolean).join(" · "))]), "It has none.")),
    strangers(own?.strangers)];
}

// Holds come before the servers: they are what an operator is here for.
function cluster(s) {
  const holds = s.holds.map(h => [el("span", "tag", h.rule), el("b", "", `${h.action} ${h.id}`),
    el("span", "", h.reason, h.until && el("span", "soft", ` · ends in ${span(between(s.time, h.until))}`))]);
  const steps = s.steps.toReversed().map(x => [el("span", "soft", ago(between(x.time, s.time))), el("b", "", `${x.action} ${x.id}`), el("span", "", x.reason)]);
  return [figures(s), strangers(s.strangers), upgrade(s), holds.length > 0 && section("Held: what it may not do, and why", rows(holds)), section("Servers", servers(s)),
    section(`Steps that ${s.leader} has taken, newest first`, rows(steps, "None yet."))];
}

// replace leaves alone what has not changed, so that a selection survives and nothing is announced twice.
function replace(id, children) {
  const parent = document.getElementById(id), next = children.filter(Boolean);
  next.forEach((child, i) => {
    const old = parent.children[i];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > next.length) parent.lastElementChild.remove();
}

function draw(status, lost, heard) {
  const s = status?.state, outdated = Boolean(lost || status.notice);
  const shown = s ? `The state below is ${span((status.age ?? 0) + (Date.now() - heard) / 1000)} old.` : "";
  replace("notices", [
    lost && notice(true, "Lost contact with this server", `${lost}. Trying again. ${shown}`),
    !lost && status.notice && notice(true, "No current state", `${status.notice[0].toUpperCase()}${status.notice.slice(1)}. ${shown}`),
    ...(!lost && status.notice ? standing(status) : []),
    !lost && status.notice && s && el("h2", "", "The last state it saw"),
    !outdated && s.servers.some(x => x.id === s.leader && x.stalled) && notice(true, "The leader is stalled", "No write succeeds until it recovers or another server leads."),
    !outdated && s.problem && notice(true, "The autopilot is changing nothing", s.problem),
    !outdated && s.config.paused && notice(false, "Paused", "The autopilot observes, and changes nothing until it is resumed."),
  ]);
  replace("cluster", s ? cluster(s) : []);
  document.getElementById("cluster").className = outdated ? "outdated" : "";
  document.getElementById("link").textContent = lost ? "✕ disconnected" : "● live";
  document.title = `${outdated ? "?" : s.healthy ? "✓" : "✕"} autopilot`;
}

async function follow() {
  const pause = ms => new Promise(resolve => setTimeout(resolve, ms));
  for (let status, heard; ;) {
    try {
      // The short wait keeps lags and clocks moving. A change ends it at once.
      const reply = await fetch(`v1/autopilot/state?wait=1s&after=${status?.cursor ?? ""}`, { signal: AbortSignal.timeout(5000) });
      if (!reply.ok) throw new Error(`It answers ${reply.status} ${reply.statusText}`);
      [status, heard] = [await reply.json(), Date.now()];
      draw(status, null, heard);
      await pause(100);
    } catch (error) {
      draw(status, error.name === "Error" ? error.message : "It does not answer", heard);
      await pause(1000);
    }
  }
}

follow();
