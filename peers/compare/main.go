// Compare measures this autopilot beside hashicorp/raft-autopilot, prints a table, and exits with
// status 1 if a target is missed. Run it from the folder above.
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"text/tabwriter"
	"time"
)

// Both libraries get these settings.
const (
	threshold     = 200 * time.Millisecond
	stabilization = time.Second
)

// A row is one line of the table.
type row struct {
	what                  string
	peer, quickPeer, ours string
	target                string
	met                   bool
}

func (r row) verdict() string {
	switch {
	case r.target == "":
		return ""
	case r.met:
		return "met"
	default:
		return "MISSED"
	}
}

func main() {
	log.SetFlags(0)
	if len(os.Args) == 4 && os.Args[1] == "cpu" {
		contender, _ := strconv.Atoi(os.Args[2]) // costInProcess has written them
		servers, _ := strconv.Atoi(os.Args[3])
		if err := printCost(contender, servers); err != nil {
			log.Fatal(err)
		}
		return
	}
	// CPU first, while nothing else runs.
	cpu, err := cpuRows()
	if err != nil {
		log.Fatal(err)
	}
	idle, err := idleRows()
	if err != nil {
		log.Fatal(err)
	}
	rows := slices.Concat(latencyRows(), idle, cpu)

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\tpeer at its defaults\tpeer at 100 ms\tours\ttarget\t")
	missed := false
	for _, r := range rows {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", r.what, r.peer, r.quickPeer, r.ours, r.target, r.verdict())
		missed = missed || !r.met
	}
	if err := table.Flush(); err != nil || missed {
		os.Exit(1)
	}
}

// samples are the times that the trials measured.
type samples []time.Duration

func (s samples) String() string {
	sorted := slices.Sorted(slices.Values(s))
	return fmt.Sprintf("%s median, %s worst", short(sorted[len(s)/2]), short(slices.Max(s)))
}

func short(d time.Duration) string {
	switch {
	case d >= time.Second:
		return fmt.Sprintf("%.1f s", d.Seconds())
	case d >= 10*time.Millisecond:
		return fmt.Sprintf("%d ms", d.Milliseconds())
	case d >= time.Millisecond:
		return fmt.Sprintf("%.1f ms", d.Seconds()*1e3)
	default:
		return fmt.Sprintf("%.1f µs", d.Seconds()*1e6)
	}
}

// callNoise is well above how much the count of raft's own calls varies.
const callNoise = 0.01

func idleRows() ([]row, error) {
	out, err := exec.Command("go", "test", "-count=1", "-v", "-run", "^TestIdleMinute$", "./compare").CombinedOutput()
	counts := regexp.MustCompile(`idle: (\d+) (\d+) (\d+)`).FindAllStringSubmatch(string(out), -1)
	if len(counts) != 1+len(contenders) {
		return nil, fmt.Errorf("running TestIdleMinute: %w\n%s", err, out)
	}
	var rows []row
	for i, what := range []string{"calls between servers", "log entries", "notifications"} {
		figure := func(contender int) string { return counts[1+contender][1+i] }
		alone, _ := strconv.ParseFloat(counts[0][1+i], 64) // they are digits
		ours, _ := strconv.ParseFloat(figure(oursAt), 64)
		rows = append(rows, row{
			"an idle minute, 5 servers: " + what, figure(atDefaults), figure(at100ms), figure(oursAt),
			counts[0][1+i] + ", as with no autopilot", ours <= alone*(1+callNoise),
		})
	}
	return rows, nil
}

func latencyRows() []row {
	const trials = 10
	var (
		all   sync.WaitGroup
		times [len(contenders)][len(latencies)]samples
	)
	for c := range contenders {
		for l := range latencies {
			times[c][l] = make(samples, trials)
			for n := range trials {
				// The trials begin evenly spread over the peer's longest interval.
				all.Go(func() {
					times[c][l][n] = trial(contenders[c], latencies[l].measure, time.Duration(n)*1013*time.Millisecond)
				})
			}
		}
	}
	all.Wait()

	var rows []row
	for l, latency := range latencies {
		ours := times[oursAt][l]
		rows = append(rows, row{
			latency.name, times[0][l].String(), times[1][l].String(), ours.String(), short(latency.target) + " worst", slices.Max(ours) <= latency.target,
		})
	}
	return rows
}
