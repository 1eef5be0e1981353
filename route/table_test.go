package route_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/autopilot/autopilot/route"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func instance(node string, passing, warning int, statuses ...route.Status) route.Instance {
	in := route.Instance{Service: "db", Node: node, Address: "10.0.0.1", Port: 80, Weights: route.Weights{Passing: passing, Warning: warning}}
	for _, s := range statuses {
		in.Checks = append(in.Checks, route.Check{Name: "probe", Status: s})
	}
	return in
}

func tagged(in route.Instance, tags ...string) route.Instance {
	in.Tags = tags
	return in
}

func table(t testing.TB, instances ...route.Instance) *route.Table {
	t.Helper()
	table, err := route.NewTable(instances, route.Defaults{})
	require.NoError(t, err)
	return table
}

func nodes(instances []route.Instance) string {
	var names []string
	for _, in := range instances {
		names = append(names, in.Node)
	}
	return strings.Join(names, " ")
}

func TestAnInstanceTakesTheWorstOfItsChecks(t *testing.T) {
	for _, c := range []struct {
		checks []route.Status
		status route.Status
		weight int
	}{
		{nil, route.Passing, 100},
		{[]route.Status{"PASSING", "passing"}, route.Passing, 100},
		{[]route.Status{"passing", "OK"}, "OK", 1},
		{[]route.Status{""}, "", 1},
		{[]route.Status{"OK", "warning", "passing"}, route.Warning, 7},
		{[]route.Status{"warning", "Critical", "OK"}, route.Critical, 0},
		{[]route.Status{"critical", "maintenance"}, route.Maintenance, 0},
	} {
		in := instance("a", 100, 7, c.checks...)
		assert.Equal(t, c.status, in.Status(), c.checks)
		assert.Equal(t, c.weight, in.Weight(), c.checks)
	}
	assert.Equal(t, 1, instance("a", 0, 0, route.Warning).Weight())
}

func TestWeightsAreItsOwnElseTheNodesElseTheClusters(t *testing.T) {
	weights := func(d route.Defaults) (all []string) {
		table, err := route.NewTable([]route.Instance{instance("a", 5, 0), instance("b", 0, 0), instance("c", 0, 0)}, d)
		require.NoError(t, err)
		for _, in := range table.All() {
			all = append(all, in.Weights.String())
		}
		return all
	}
	byNode := map[string]route.Weights{"a": {Passing: 9, Warning: 9}, "B": {Passing: 20, Warning: 2}}
	assert.Equal(t, []string{"5/0", "1/1", "1/1"}, weights(route.Defaults{}))
	assert.Equal(t, []string{"5/0", "20/2", "1/1"}, weights(route.Defaults{Nodes: byNode}))
	assert.Equal(t, []string{"5/0", "20/2", "100/1"}, weights(route.Defaults{Nodes: byNode, Cluster: route.Weights{Passing: 100, Warning: 1}}))
}

func TestBadInstancesAreRefusedByName(t *testing.T) {
	for why, spoil := range map[string]func(*route.Instance){
		"passing weight must be from 1 to 65535, not 0":     func(in *route.Instance) { in.Weights.Passing = 0 },
		"passing weight must be from 1 to 65535, not 65536": func(in *route.Instance) { in.Weights.Passing = 65536 },
		"warning weight must be from 0 to 65535, not -1":    func(in *route.Instance) { in.Weights.Warning = -1 },
		"warning weight must be from 0 to 65535, not 65536": func(in *route.Instance) { in.Weights.Warning = 65536 },
		`not "a.b"`:             func(in *route.Instance) { in.Service = "a.b" },
		`a digit, not ""`:       func(in *route.Instance) { in.Service = "" },
		"without a port":        func(in *route.Instance) { in.Address = "10.0.0.1:80" },
		"must be an IP address": func(in *route.Instance) { in.Address = "10.0.0.256" },
		"or a host name":        func(in *route.Instance) { in.Address = "" },
		"means nothing":         func(in *route.Instance) { in.Address = "0.0.0.0" },
		"on another machine":    func(in *route.Instance) { in.Address = "fe80::1%eth0" },
		"port must be":          func(in *route.Instance) { in.Port = 65536 },
		"tag is empty":          func(in *route.Instance) { in.Tags = []string{""} },
	} {
		bad := instance("bad", 1, 1)
		spoil(&bad)
		_, err := route.NewTable([]route.Instance{instance("good", 65535, 65535), bad}, route.Defaults{})
		assert.ErrorContains(t, err, why)
		assert.ErrorContains(t, err, `on node "bad"`)
		assert.NotContains(t, err.Error(), "good")
	}

	_, err := route.NewTable([]route.Instance{instance("a", 1, 1), instance("", 1, 1), instance("a", 2, 2)}, route.Defaults{})
	assert.EqualError(t, err, `the instance of "db" on node "" at "10.0.0.1:80": the node has no name
the instance of "db" on node "a" at "10.0.0.1:80" is listed twice`)

	for why, d := range map[string]route.Defaults{
		"the cluster's default: the passing": {Cluster: route.Weights{Warning: 1}},
		`node "a": the passing`:              {Nodes: map[string]route.Weights{"a": {Passing: -1}}},
		"two defaults":                       {Nodes: map[string]route.Weights{"a": {Passing: 1}, "A": {Passing: 2}}},
	} {
		_, err := route.NewTable(nil, d)
		assert.ErrorContains(t, err, why)
	}
}

func TestATableSharesNothing(t *testing.T) {
	in := tagged(instance("a", 1, 1, route.Passing), "x")
	table := table(t, in)
	for _, copied := range []route.Instance{in, table.All()[0], table.Select(route.Query{})[0]} {
		copied.Tags[0], copied.Checks[0].Status = "y", route.Critical
	}
	assert.Equal(t, "a", nodes(table.Select(route.Query{Tags: []string{"x"}})))
}

func FuzzParseWeights(f *testing.F) {
	for _, text := range []string{"100/7", " 1 / 0\r\n", "0/0", "65536/1", "1/-1", "1/2/3", "/", ""} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		w, err := route.ParseWeights(text)
		if err != nil {
			require.Zero(t, w)
			return
		}
		again, err := route.ParseWeights(w.String())
		require.NoError(t, err)
		require.Equal(t, w, again)
		require.Equal(t, w, table(t, instance("a", w.Passing, w.Warning)).All()[0].Weights)
	})
}

func TestParseWeights(t *testing.T) {
	for want, text := range map[string]string{"100/7": "100/7", "65535/0": " 65535 / 0\r\n", "10/8": "010/08"} {
		w, err := route.ParseWeights(text)
		require.NoError(t, err)
		assert.Equal(t, want, w.String())
	}
	for text, why := range map[string]string{
		"": "PASSING/WARNING", "100": "PASSING/WARNING", "1/2/3": "PASSING/WARNING", "1.5/1": "whole numbers",
		"99999999999999999999/1": "up to 65535", "0/0": "passing weight", "1/65536": "warning weight",
	} {
		_, err := route.ParseWeights(text)
		assert.ErrorContains(t, err, why, text)
	}
}
