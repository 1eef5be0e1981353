// What the server knows by itself, when it has no current state. One of an earlier release tells only its members.

const removed = ({ id, members, standing: own }) => id && own?.reason && members?.every(m => m.id !== id);

function standing({ status }) {
  if (!status?.notice) return null;
  const own = status.standing, members = byID(status.members ?? []);
  const remark = m => m.id === status.id ? el("b", "", "this server")
    : own?.unmet?.includes(m.id) ? el("b", "bad", "✕ not met since this server moved")
      : own?.unreachable?.includes(m.id) ? el("b", "bad", "✕ unreachable")
        : own?.empty_voters?.includes(m.id) && el("b", "bad", "✕ started empty");
  const member = m => row(m.id, tag(m.suffrage), el("b", "", m.id), el("span", "", m.address, remark(m) && [" · ", remark(m)]));
  return [
    own && section("standing", status.id ? `This server, ${status.id}` : "This server",
      rows(ownFacts(status, members).map(([name, value]) => keyed(name, el("div", "row fact", el("b", "", name), el("span", "", value)))))),
    section("members", "This server's raft configuration", rows(members.map(member), "It has none.")),
    strangerList(own?.strangers)];
}

function ownFacts(status, members) {
  const { id, standing: own } = status, leaderless = own.reason && !removed(status);
  const voters = members.filter(m => m.suffrage === "voter").length;
  const mute = members.some(m => m.id === id && m.suffrage !== "voter");
  return [
    ["no leader", leaderless && own.reason],
    ["needed", leaderless && voters > 0 && `${majorityOf(voters)} of ${count(voters, "voter")}, to elect a leader`],
    ["reach", leaderless && mute && "not known: it has no vote, so it calls nobody"],
    ["raft", !own.reason && "it knows of a leader, so the cluster may be working"],
    ["term", `${own.term}`], ["last entry", `${own.last_index}, of term ${own.last_term}`], ["cluster", own.identity],
    ["unprotected", own.unprotected],
  ].filter(([, value]) => value);
}
