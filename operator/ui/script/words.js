// Numbers, names and times, as people read them.

const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const sentence = text => `${text[0].toUpperCase()}${text.slice(1)}.`;

// byName puts n2 before n10.
const byName = new Intl.Collator("en", { numeric: true }).compare;
const byID = list => list.toSorted((a, b) => byName(a.id, b.id));

const between = (from, to) => (Date.parse(to) - Date.parse(from)) / 1000;
const timeOfDay = time => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });

function span(seconds) {
  const s = Math.max(0, Math.round(seconds));
  if (s < 60) return `${s} s`;
  return s < 3600 ? `${Math.floor(s / 60)} min ${s % 60} s` : `${Math.floor(s / 3600)} h ${Math.floor(s / 60) % 60} min`;
}

// An old state has times of day for its clocks. One that stood still would look live, and one that ran
// on would claim what is not known.
const since = ({ state, live }, time) => live ? `for ${span(between(time, state.time))}` : `since ${timeOfDay(time)}`;
const until = ({ state, live }, time) => live ? `in ${span(between(state.time, time))}` : `at ${timeOfDay(time)}`;
const ends = ({ live }) => live ? "ends" : "was to end";

function ago({ state, age }, time) {
  const elapsed = between(time, state.time) + age;
  return elapsed < 1 ? "just now" : `${span(elapsed)} ago`;
}

// lasted is since for a clock of a server. One that began with the leader may hide a longer time.
function lasted(view, x, time) {
  const s = view.state, fromElection = x.member_before_election && between(s.elected, time) < inSeconds(s.config.last_contact_threshold);
  return [since(view, time), fromElection && ", counted from the election"];
}

// inSeconds reads one of Go's durations, such as 1m30s.
function inSeconds(duration) {
  const units = { h: 3600, m: 60, s: 1, ms: 1e-3, µs: 1e-6, ns: 1e-9 };
  return [...duration.matchAll(/([\d.]+)(\D+)/g)].reduce((sum, [, n, unit]) => sum + n * units[unit], 0);
}

// withValues puts its value after each threshold that a reason names. It may have had another at a past step.
function withValues({ thresholds }, reason, past = false) {
  return reason?.replace(/\b[A-Z]\w+/g, name => thresholds?.[name] ? `${name} (${past ? "now " : ""}${thresholds[name]})` : name);
}
