// What the server knows by itself, when it has no current state.

function standing({ status }) {
  if (!status?.notice) return null;
  const { id, standing: own, diagnosis = {} } = status, faults = new Map(Object.entries(diagnosis.faults ?? {}));
  const remark = m => m.id === id ? el("b", "", "this server") : faults.has(m.id) && el("b", "bad", `✕ ${faults.get(m.id)}`);
  const member = m => row(m.id, tag(m.suffrage), el("b", "", m.id), el("span", "", m.address, remark(m) && [" · ", remark(m)]));
  return [
    section("standing", id ? `This server, ${id}` : "This server",
      rows(ownFacts(own, diagnosis).map(([name, value]) => keyed(name, el("div", "row fact", el("b", "", name), el("span", "", value)))))),
    section("members", "This server's raft configuration", rows(byID(status.members ?? []).map(member), "It has none.")),
    strangerList(own.strangers)];
}

function ownFacts(own, { removed, needed, voters, calls_nobody }) {
  return [
    ["no leader", !removed && own.reason],
    ["needed", needed && `${needed} of ${count(voters, "voter")}, to elect a leader`],
    ["reach", calls_nobody && "not known: it has no vote, so it calls nobody"],
    ["raft", !own.reason && "it knows of a leader, so the cluster may be working"],
    ["term", `${own.term}`], ["last entry", `${own.last_index}, of term ${own.last_term}`], ["cluster", own.identity],
    ["store", own.store_problem], ["unprotected", own.unprotected],
  ].filter(([, value]) => value);
}
