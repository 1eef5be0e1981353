package route

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/autopilot/autopilot/route/internal/hostname"
)

// An Instance is one place where a service can be reached. Names and tags match in any letter case.
type Instance struct {
	// Service has up to 62 letters, digits, hyphens and underscores, and begins with a letter or a digit.
	Service string `json:"service"`
	// Node names the machine or the server. Any text will do.
	Node string `json:"node"`
	// Address is an IP address or a host name, without a port.
	Address string   `json:"address"`
	Port    int      `json:"port"`
	Tags    []string `json:"tags,omitempty"`
	// Checks tell how the instance is. With none, it is passing.
	Checks []Check `json:"checks,omitempty"`
	// Weights are optional. An instance that comes from a Table has those that are in force.
	Weights Weights `json:"weights,omitzero"`
}

// A Check is one finding on the health of an instance.
type Check struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	// Reason says why it is not passing.
	Reason string `json:"reason,omitempty"`
}

// Status is the outcome of a Check, in any letter case. One that is none of the four below is not
// understood: it ranks between Passing and Warning, and weighs 1.
type Status string

// The statuses, from best to worst.
const (
	Passing     Status = "passing"
	Warning     Status = "warning"
	Critical    Status = "critical"    // gets no traffic
	Maintenance Status = "maintenance" // gets no traffic, on purpose
)

// Status returns the worst status of the instance's checks.
func (in Instance) Status() Status {
	has := func(s Status) func(Check) bool {
		return func(c Check) bool { return strings.EqualFold(string(c.Status), string(s)) }
	}
	for _, s := range []Status{Maintenance, Critical, Warning} {
		if slices.ContainsFunc(in.Checks, has(s)) {
			return s
		}
	}
	for _, c := range in.Checks {
		if !has(Passing)(c) {
			return c.Status
		}
	}
	return Passing
}

// Weight returns the weight that goes with the instance's status, and 0 if it gets no traffic.
func (in Instance) Weight() int {
	switch w := (Defaults{}).of(in); in.Status() {
	case Passing:
		return w.Passing
	case Warning:
		return w.Warning
	case Critical, Maintenance:
		return 0
	default:
		return 1
	}
}

// HostPort returns the address with the port, as net.Dial takes it.
func (in Instance) HostPort() string { return net.JoinHostPort(in.Address, strconv.Itoa(in.Port)) }

func (in Instance) name() string {
	return fmt.Sprintf("the instance of %q on node %q at %q", in.Service, in.Node, in.HostPort())
}

// A dot in a service would read as a tag in DNS, and _SERVICE must fit in a label.
var serviceName = regexp.MustCompile(`^[[:alnum:]][\w-]{0,61}$`)

func validateService(name string) error {
	if !serviceName.MatchString(name) {
		return fmt.Errorf("a service is 1 to 62 letters, digits, hyphens and underscores, beginning with a letter or a digit, not %q", name)
	}
	return nil
}

func (in Instance) validate() error {
	err := cmp.Or(validateService(in.Service), in.Weights.validate())
	switch ip, notIP := netip.ParseAddr(in.Address); {
	case in.Node == "":
		err = errors.New("the node has no name")
	case notIP != nil && !hostname.Valid(in.Address):
		err = errors.New("the address must be an IP address or a host name, without a port")
	case ip.Unmap().IsUnspecified() || ip.Zone() != "":
		err = errors.New("the address means nothing on another machine")
	case in.Port < 0 || in.Port > math.MaxUint16:
		err = errors.New("the port must be from 0 to 65535")
	case slices.Contains(in.Tags, ""):
		err = errors.New("a tag is empty")
	}
	if err != nil {
		return fmt.Errorf("%s: %w", in.name(), err)
	}
	return nil
}

func (in Instance) clone() Instance {
	in.Tags, in.Checks = slices.Clone(in.Tags), slices.Clone(in.Checks)
	return in
}

func compareInstances(a, b Instance) int {
	fold := func(a, b string) int { return cmp.Compare(strings.ToLower(a), strings.ToLower(b)) }
	if order := cmp.Or(fold(a.Service, b.Service), cmp.Compare(a.Node, b.Node)); order != 0 {
		return order
	}
	return cmp.Or(fold(a.Address, b.Address), cmp.Compare(a.Port, b.Port))
}
