// What a cluster's health does not tell. It leads the page.

function risks({ state }) {
  const titles = {
    "below-min-quorum": "Too few voters", "no-tolerance": "No voter can be lost", "zone-holds-quorum": "One zone holds the quorum",
    "zone-down": "A zone is down", "tag-unused": "A tag is not used", "unprotected": "A protection is off", "stranger": "Another cluster is there",
  };
  const grave = r => ["no-tolerance", "zone-down", "stranger"].includes(r.kind);
  return state.risks.map(r => notice(grave(r), `Risk: ${titles[r.kind] ?? r.kind}`, tag(r.kind), " ", r.reason));
}
