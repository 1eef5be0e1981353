// Following the server that serves this page.

// A poll is answered within a second. If the leader hangs, the server says so within five.
const liveSeconds = 2.5, patienceSeconds = 7;

const pause = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));

// ask returns the JSON of a route of the API. Its error is a phrase about the server.
async function ask(route) {
  let reply;
  try {
    reply = await fetch(`v1/autopilot/${route}`, { headers: tokenHeaders(), signal: AbortSignal.timeout(patienceSeconds * 1000) });
    access.refused = reply.status === 403;
    if (reply.ok) return await reply.json();
  } catch {
    throw new Error(reply ? "its answer cannot be read" : "it does not answer");
  }
  throw new Error(`it answers ${reply.status} ${reply.statusText}`.trim());
}

// link has the server's last status, or why it was lost, and the newest state with its thresholds and when it was current.
const link = { status: null, lost: "", state: null, thresholds: null, seen: -Infinity };

async function follow(changed) {
  for (;;) {
    try {
      // The short wait keeps lags and clocks moving. A change ends it at once.
      const status = await ask(`state?wait=1s&after=${link.lost ? "" : link.status?.cursor ?? ""}`);
      const seen = Date.now() - status.age * 1000;
      Object.assign(link, { status, lost: "" }, status.state && (!status.notice || seen > link.seen) && { state: status.state, thresholds: status.thresholds, seen });
    } catch (error) {
      link.lost = error.message;
    }
    changed();
    await pause(link.lost ? 1000 : 100);
  }
}

// currentView is all that a part draws from. It is live only while answers keep coming.
function currentView() {
  const { status, lost, state, thresholds } = link, age = Math.max(0, Date.now() - link.seen) / 1000;
  return { state, thresholds, age, lost, status: lost ? null : status, live: Boolean(state) && !lost && !status.notice && age < liveSeconds };
}
