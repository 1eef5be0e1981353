// Package foreign reads what the autopilots of Consul and Vault tell of their clusters, as their APIs
// and command lines print it, and turns it into a State for our rules.
package foreign

import (
	"cmp"
	"errors"
	"regexp"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	doc "github.com/autopilot/autopilot/internal/document"
)

// The programs that are understood.
const (
	consul = "Consul"
	vault  = "Vault"
)

// maxSize is far above what a thousand servers take.
const maxSize = 4 << 20

// A Report is what Consul or Vault says of its servers.
type Report struct {
	product   string
	leader    raft.ServerID
	servers   []server
	upgrading bool // it moves votes to a new version
	brief     bool // it is Consul's health, which has less than its state
	// time is when it was made, by the cluster's clock. A file does not tell.
	time time.Time
}

type server struct {
	id                     raft.ServerID
	name                   string
	address                raft.ServerAddress
	role, status, nodeType string
	version, newVersion    string
	zone                   string
	meta                   map[string]string
	healthy, readReplica   bool
	lastContact            time.Duration // negative if there was none
	term, index            uint64
	stableSince            time.Time
}

func (s server) votes() bool { return s.role == "voter" || s.role == "leader" }

// ErrNoReport means that a text is not from Consul or Vault.
var ErrNoReport = errors.New("it is no autopilot state of Consul or Vault")

var (
	mentionsTolerance = regexp.MustCompile(`(?i)failure[ _]?tolerance`)
	outline           = regexp.MustCompile(`(?mi)^\s*failure tolerance:`)
	vaultsTable       = regexp.MustCompile(`(?m)^servers\s+map\[`)
	// Both print the same words. Only Consul has a server's version straight after its address.
	consulsOutline = regexp.MustCompile(`(?i)address:.*\n\s*version:`)
)

// Read reads a state or a health report, in JSON, in YAML or as the command line prints it.
func Read(text []byte) (*Report, error) {
	if len(text) > maxSize {
		return nil, ErrNoReport
	}
	printed := asPrinted(text)
	if !mentionsTolerance.Match(printed) {
		return nil, ErrNoReport
	}
	if vaultsTable.Match(printed) {
		return nil, errors.New("the table of `vault read` is ambiguous; add -format=json, or use `vault operator raft autopilot state`")
	}
	r := &Report{product: vault}
	if outline.Match(printed) {
		if consulsOutline.Match(printed) {
			r.product = consul
		}
		text = outlineAsJSON(printed)
	}
	root, err := doc.File.ParseText(text)
	if err != nil {
		return nil, err
	}
	var tolerance, servers, voters doc.Value
	upgrade := func(v doc.Value) error {
		var status string
		err := v.SomeSettings(doc.Key("status", doc.Optional(&status)))
		r.upgrading = status != "" && status != "disabled"
		return err
	}
	root = unwrap(root)
	err = root.SomeSettings(
		doc.Key("failure_tolerance", keep(&tolerance)), doc.Key("servers", keep(&servers)), doc.Key("voters", keep(&voters)),
		doc.Key("leader", doc.Optional(&r.leader)), doc.Key("upgrade", upgrade), doc.Key("upgrade_info", upgrade),
	)
	switch {
	case err != nil:
		return nil, err
	case !tolerance.Given():
		return nil, ErrNoReport
	case !servers.Given():
		return nil, root.Errorf(`"servers" is missing`)
	}
	r.brief = servers.IsList()
	if r.brief {
		err = servers.Each(func(v doc.Value) error { return r.readServer("", v) })
	} else {
		err = servers.Pairs(r.readServer)
	}
	if err == nil {
		err = r.check(root, voters)
	}
	return r, err
}

func keep(to *doc.Value) func(doc.Value) error {
	return func(v doc.Value) error { *to = v; return nil }
}

// unwrap takes a reply of Vault's out of its envelope.
func unwrap(root doc.Value) doc.Value {
	_ = root.SomeSettings(doc.Key("data", keep(&root))) // whoever reads root next gets the same error
	return root
}

func (r *Report) readServer(key string, v doc.Value) error {
	s := server{id: raft.ServerID(key)}
	var healthy, contact doc.Value
	var voter *bool
	var leader bool
	onlyConsul := func(f doc.Field) doc.Field {
		return doc.Key(f.Key, func(v doc.Value) error { r.product = consul; return f.Read(v) })
	}
	status := doc.OneOf(&s.status, "alive", "failed", "left", "leaving", "unknown", "none")
	err := v.SomeSettings(
		doc.Key("id", doc.Text(&s.id)),
		doc.Key("name", doc.Optional(&s.name)),
		doc.Key("address", doc.Text(&s.address)),
		doc.Key("status", doc.OneOf(&s.role, "leader", "voter", "non-voter", "staging", "none")),
		doc.Key("node_status", status),
		doc.Key("node_type", doc.Optional(&s.nodeType)),
		doc.Key("version", doc.Optional(&s.version)),
		doc.Key("upgrade_version", doc.Optional(&s.newVersion)),
		doc.Key("redundancy_zone", doc.Optional(&s.zone)),
		doc.Key("healthy", func(v doc.Value) error { healthy = v; return doc.Boolean(&s.healthy)(v) }),
		doc.Key("last_contact", func(v doc.Value) error { contact = v; return lastContact(&s.lastContact, v) }),
		doc.Key("last_term", doc.Natural(&s.term)),
		doc.Key("last_index", doc.Natural(&s.index)),
		doc.Key("stable_since", func(v doc.Value) error { return readTime(&s.stableSince, v) }),
		onlyConsul(doc.Key("meta", doc.Tags(&s.meta))),
		onlyConsul(doc.Key("read_replica", doc.Boolean(&s.readReplica))),
		onlyConsul(doc.Key("serf_status", status)),
		doc.Key("leader", doc.Boolean(&leader)),
		doc.Key("voter", func(v doc.Value) error { voter = new(bool); return doc.Boolean(voter)(v) }),
	)
	switch {
	case err != nil:
		return err
	case leader:
		s.role = "leader"
	case voter != nil && *voter:
		s.role = "voter"
	case voter != nil:
		s.role = "non-voter"
	}
	if s.id == "" || s.address == "" || s.role == "" || s.status == "" || !healthy.Given() || !contact.Given() {
		return v.Errorf("a server needs an ID, an address, a status, a node status, its health and its last contact; is the text whole?")
	}
	r.servers = append(r.servers, s)
	return nil
}

func lastContact(to *time.Duration, v doc.Value) error {
	var text string
	if doc.Text(&text)(v) == nil && (text[0] == '-' || text == "never") {
		*to = -1
		return nil
	}
	return doc.Duration(to)(v)
}

// readTime leaves a time zero if it is not understood. Only that of a live server is used.
func readTime(to *time.Time, v doc.Value) error {
	var text string
	err := doc.Optional(&text)(v)
	*to, _ = time.Parse(time.RFC3339, text)
	return err
}

// check refuses a report that contradicts itself, as one that is cut short does.
func (r *Report) check(root, voters doc.Value) error {
	slices.SortFunc(r.servers, func(a, b server) int { return cmp.Compare(a.id, b.id) })
	for i, s := range r.servers {
		if i > 0 && r.servers[i-1].id == s.id {
			return root.Errorf("the server %q appears twice", s.id)
		}
		if s.role == "leader" {
			r.leader = cmp.Or(r.leader, s.id)
			if r.leader != s.id {
				return root.Errorf("both %q and %q are said to lead", r.leader, s.id)
			}
		}
	}
	if !r.find(r.leader).votes() {
		return root.Errorf("no voter is said to lead")
	}
	isVoter := func(id string, v doc.Value) error {
		if !r.find(raft.ServerID(id)).votes() {
			return v.Errorf("%q is no voter among the servers; is the text whole?", id)
		}
		return nil
	}
	switch {
	case !voters.Given():
		return nil
	case !voters.IsList():
		return voters.Pairs(isVoter)
	}
	return voters.Each(func(v doc.Value) error {
		var id string
		if err := doc.Text(&id)(v); err != nil {
			return err
		}
		return isVoter(id, v)
	})
}

func (r *Report) find(id raft.ServerID) server {
	if i, found := slices.BinarySearchFunc(r.servers, id, func(s server, id raft.ServerID) int { return cmp.Compare(s.id, id) }); found {
		return r.servers[i]
	}
	return server{}
}

// Resolve finds a server by its ID or, as Consul's are hard to type, by a name that only it has.
func (r *Report) Resolve(name raft.ServerID) (id raft.ServerID, found bool) {
	named := slices.DeleteFunc(slices.Clone(r.servers), func(s server) bool { return s.name != string(name) })
	found = r.find(name).id != ""
	if !found && len(named) == 1 {
		return named[0].id, true
	}
	return name, found
}
