// Servers of another cluster.

const strangers = ({ state }) => strangerList(state.strangers);

const strangerList = list => list?.length > 0 && section("strangers", "Strangers: servers of another cluster, which are ignored",
  rows(list.map(x => row(x.address, tag("stranger"), el("b", "", x.address), el("span", "", `of the cluster ${x.identity}`)))));
