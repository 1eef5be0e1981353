// Numbers, names and times, as people read them.

const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const sentence = text => `${text[0].toUpperCase()}${text.slice(1)}.`;
const majorityOf = voters => Math.floor(voters / 2) + 1;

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
  const seconds = between(time, state.time) + age;
  return seconds < 1 ? "just now" : `${span(seconds)} ago`;
}
