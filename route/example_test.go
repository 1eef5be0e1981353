package route_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"strconv"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/route"
)

func Example() {
	big := route.Weights{Passing: 100, Warning: 7}
	table, err := route.NewTable([]route.Instance{
		{Service: "db", Node: "a", Address: "10.0.0.1", Port: 5432, Weights: big},
		{Service: "db", Node: "b", Address: "10.0.0.2", Port: 5432, Weights: big, Checks: []route.Check{{Name: "disk", Status: route.Warning}}},
		{Service: "db", Node: "c", Address: "10.0.0.3", Port: 5432, Checks: []route.Check{{Name: "ping", Status: route.Critical}}},
		{Service: "db", Node: "d", Address: "10.0.0.4", Port: 5432, Tags: []string{"reports"}},
	}, route.Defaults{Cluster: route.Weights{Passing: 50, Warning: 1}})
	if err != nil {
		log.Fatal(err)
	}
	for _, in := range table.Select(route.Query{Service: "db"}) {
		fmt.Println(in.Node, in.Status(), in.Weight())
	}

	picker := route.NewPicker(table, route.Query{Service: "db", Tags: []string{"reports"}})
	in, err := picker.Pick()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("reports go to", in.HostPort())
	// Output:
	// a passing 100
	// b warning 7
	// d passing 50
	// reports go to 10.0.0.4:5432
}

// Each server announces its clients' port and its weights as tags of its record.
func ExampleFeed() {
	var handler *operator.Handler // from operator.NewHandler, with its Run running

	feed, err := route.NewFeed(handler, route.FeedOptions{
		Service: "db",
		Describe: func(srv autopilot.ServerState, in *route.Instance) (err error) {
			in.Port, err = strconv.Atoi(srv.Tags["port"])
			if err == nil && srv.Tags["weights"] != "" {
				in.Weights, err = route.ParseWeights(srv.Tags["weights"])
			}
			return err
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	go feed.Run(context.Background())
	http.Handle("/instances/", http.StripPrefix("/instances", route.NewHandler(feed)))
}
