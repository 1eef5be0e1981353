// Asking for the token, on a server that shows nothing without it.

// The token is kept for this tab only, and goes nowhere but into the header of a request to this server.
const access = { token: "", refused: false };
try { access.token = sessionStorage.getItem("autopilot-token") ?? ""; } catch { /* the browser stores nothing */ }

const tokenHeaders = () => access.token ? { Authorization: `Bearer ${access.token}` } : {};

function tokenForm() {
  const input = Object.assign(el("input", ""), { type: "password", required: true, pattern: "[ -~]+", autocomplete: "current-password" });
  const form = el("form", "", el("label", "", "Token ", input), " ", el("button", "", "Show the cluster"));
  form.addEventListener("submit", event => {
    event.preventDefault();
    access.token = input.value.trim();
    try { sessionStorage.setItem("autopilot-token", access.token); } catch { /* as above */ }
  });
  const card = notice(false, "A token is needed", access.token ? "This server does not accept the token that was entered." : "This server shows the cluster only to those who have its token.");
  card.append(form);
  return card;
}
