// What an operator must know before all else.

const notice = (grave, title, ...text) => keyed(title,
  el("div", `card notice ${grave ? "grave" : ""}`, el("h3", "", `${grave ? "✕" : "!"} ${title}`), el("p", "", text)));

function linkNotice(view) {
  const { live, lost, status } = view;
  if (live || !lost && !status) return null;
  if (lost && access.refused) return tokenForm();
  if (lost) return notice(true, doubt(view), sentence(lost), " The page keeps trying. Any other server of the cluster serves it too.");
  if (!status.notice) return notice(true, doubt(view), "This server or the leader is slow, and it is not yet known which.");
  return notice(true, doubt(view), sentence(status.notice));
}

function stateNotices({ state: s, live }) {
  return live && [
    s.servers.some(x => x.id === s.leader && x.stalled) && notice(true, "The leader is stalled", "No write succeeds until it recovers or another server leads."),
    s.problem && notice(true, "The autopilot is changing nothing", s.problem),
    s.config.paused && notice(false, "Paused", "The autopilot observes, and changes nothing until it is resumed."),
  ];
}
