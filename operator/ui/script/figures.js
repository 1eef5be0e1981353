// The cluster in four figures.

const isMember = x => x.suffrage !== "none";
const isVoter = x => x.suffrage === "voter";

// headline counts the cards that are red.
function headline({ state: s, live }) {
  const unhealthy = s.servers.filter(isUnhealthy).length;
  if (unhealthy) return { mood: "bad", sign: "✕", text: `${unhealthy} unhealthy` };
  if (live && s.risks.length) return { mood: "warn", sign: "!", text: "Healthy, at risk" };
  return live ? { mood: "good", sign: "✓", text: "Healthy" } : { mood: "", sign: "?", text: "Was healthy" };
}

function figures(view) {
  const figure = (mood, value, ...label) => el("div", "card", el("p", `figure ${mood}`, value), el("p", "soft", label));
  const s = view.state, members = s.servers.filter(isMember).length, voters = s.servers.filter(isVoter);
  const { mood, sign, text } = headline(view), outside = s.servers.length - members, spare = s.failure_tolerance;
  const reserved = voters.filter(x => x.reserved && x.responsive).length;
  return keyed("figures", el("div", "grid figures",
    figure(mood, `${sign} ${text}`, `of ${count(members, "member")}`, outside > 0 && `; ${outside} more listed`),
    figure(spare ? "" : "bad", `${spare ? "" : "! "}${view.live ? "Can" : "Could"} lose ${spare || "none"}`,
      !spare ? "the next voter lost stops it" : s.optimistic_failure_tolerance > spare ? `at once, or ${s.optimistic_failure_tolerance} one by one` : "of its voters",
      reserved > 0 && `; ${reserved} reserved to stop`),
    figure("", `${voters.filter(x => x.responsive).length} of ${count(voters.length, "voter")}`, `${view.live ? "respond" : "responded"}; a majority is ${Math.floor(voters.length / 2) + 1}`),
    figure("", s.leader, `${view.live ? "leads" : "led"}, in term ${s.term}, `, since(view, s.elected))));
}
