package safety

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
)

// CheckCopies returns an error unless a State gives the same forecast after it has been through JSON,
// and after it has been through a cluster file.
func CheckCopies(s autopilot.State) error {
	want, err := autopilot.Forecast(s, nil)
	if err != nil {
		return err
	}
	if err := checkJSON(s, want); err != nil {
		return fmt.Errorf("through JSON: %w", err)
	}
	if err := checkFile(s, want); err != nil {
		return fmt.Errorf("through a cluster file: %w", err)
	}
	return nil
}

func checkJSON(s autopilot.State, want autopilot.Outlook) error {
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	var decoded autopilot.State
	if err := json.Unmarshal(data, &decoded); err != nil {
		return err
	}
	got, err := autopilot.Forecast(decoded, nil)
	if err != nil {
		return fmt.Errorf("%w\n%s", err, data)
	}
	return compare(want, got, data)
}

func checkFile(s autopilot.State, want autopilot.Outlook) error {
	data, err := clusterfile.Marshal(s)
	if err != nil {
		return err
	}
	file, err := clusterfile.Read(bytes.NewReader(data))
	if err != nil {
		return fmt.Errorf("%w\n%s", err, data)
	}
	got, err := file.Forecast(nil)
	if err != nil {
		return fmt.Errorf("%w\n%s", err, data)
	}
	return compare(want, got, data)
}

func compare(want, got autopilot.Outlook, copied []byte) error {
	if a, b := verdicts(want), verdicts(got); a != b {
		return fmt.Errorf("the forecast\n%s\nbecame\n%s\nfrom\n%s", a, b, copied)
	}
	return nil
}

// verdicts has all that a forecast concludes. Its times count from its start, as a file has no date.
func verdicts(o autopilot.Outlook) string {
	var b strings.Builder
	for _, step := range o.Steps {
		fmt.Fprintf(&b, "+%s %s %s %s: %s\n", step.Time.Sub(o.Start), step.Action, step.ID, step.Address, step.Reason)
	}
	end := o.End
	fmt.Fprintf(&b, "+%s %s leads; no quorum %t, healthy %t, tolerance %d and %d, zones %v, upgrade %v\n", end.Time.Sub(o.Start),
		end.Leader, o.NoQuorum, end.Healthy, end.FailureTolerance, end.OptimisticFailureTolerance, end.Zones, end.Upgrade)
	fmt.Fprintln(&b, end.Risks)
	for _, h := range end.Holds {
		fmt.Fprintf(&b, "%v; ends %t\n", h, !h.Until.IsZero())
	}
	for _, s := range end.Servers {
		fmt.Fprintf(&b, "%s at %s: %s, %s, healthy %t, stable %t, failed %t, superseded %t, draining %t, %q, %q\n",
			s.ID, s.RaftAddress, s.Suffrage, s.NodeType, s.Healthy, s.Stable, s.Failed, s.Superseded, s.Draining, s.Reason, s.Warning)
		fmt.Fprintf(&b, "  stalled %t, backlogged %t, unproven %t, disk hung %t\n", s.Stalled, s.Backlogged, s.Unproven, s.DiskHung)
	}
	return b.String()
}
