// How far the votes have moved to a new version.

function upgrade({ state: s }) {
  const u = s.upgrade, voters = s.servers.filter(isVoter);
  if (!u.reason) return null;
  const bar = el("progress", "");
  bar.max = voters.length;
  bar.value = voters.filter(x => u.new?.includes(x.id)).length;
  return section("upgrade", u.target_version ? `Upgrade to ${u.target_version}` : "Upgrade", el("div", "card",
    el("div", "line", el("p", "", tag(u.status), " ", u.reason), u.target_version && el("span", "soft", `${bar.value} of ${bar.max} votes moved`)),
    u.target_version && bar));
}
