package dnsserver

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/autopilot/autopilot/route"
	"github.com/autopilot/autopilot/route/internal/hostname"
	"github.com/autopilot/autopilot/route/internal/weighted"
)

// A zone has every name that exists for one Table, so that a query costs one look-up however many
// instances there are.
type zone struct {
	domain string
	names  map[string]*records // as package dns writes them, in lower case
}

// records are what one name has. An empty set is nil.
type records struct {
	srv, a, aaaa *weighted.Set[endpoint]
	// hosts stands in for a and aaaa where the instances, but for some of weight 0, have host names.
	hosts *weighted.Set[endpoint]
}

// noRecords is for a name that exists only because others are below it. NXDOMAIN would tell a
// resolver that those do not exist either (RFC 8020).
var noRecords = new(records)

// An endpoint is an instance as DNS shows it.
type endpoint struct {
	target string // of its SRV record
	ip     net.IP // of 4 or 16 bytes; nil if the target is the instance's own host name
	port   uint16
	weight int
}

func newZone(t *route.Table, domain string, onlyPassing bool) *zone {
	z := &zone{domain, map[string]*records{domain: noRecords, "service." + domain: noRecords, "node." + domain: noRecords}}
	instances := t.All()
	z.defineServices(instances, z.defineHosts(instances), route.Query{OnlyPassing: onlyPassing})
	return z
}

// defineHosts defines the names of nodes and SRV targets, whatever their health, and returns the
// endpoint of each instance.
func (z *zone) defineHosts(instances []route.Instance) []endpoint {
	endpoints, nodeNames, nodes := make([]endpoint, len(instances)), make([]string, len(instances)), map[string][]endpoint{}
	for i, in := range instances {
		e := endpoint{port: uint16(in.Port), weight: in.Weight()}
		if ip, err := netip.ParseAddr(in.Address); err == nil {
			e.ip = ip.Unmap().AsSlice()
		} else {
			e.target = dns.CanonicalName(in.Address)
		}
		endpoints[i], nodeNames[i] = e, escape(in.Node)+".node."+z.domain
		nodes[nodeNames[i]] = append(nodes[nodeNames[i]], endpoint{target: e.target, ip: e.ip, weight: 1})
	}
	shared := map[string]bool{} // the name has several addresses, so it does not lead to one instance
	for name, all := range nodes {
		z.define(name, addressRecords(all))
		shared[name] = slices.ContainsFunc(all, func(e endpoint) bool { return !e.ip.Equal(all[0].ip) })
	}
	for i := range endpoints {
		switch e, name := &endpoints[i], nodeNames[i]; {
		case e.ip == nil:
		case hostname.Valid(name) && !shared[name]:
			e.target = name
		default:
			e.target = hex.EncodeToString(e.ip) + ".addr." + z.domain
			z.define(e.target, addressRecords([]endpoint{*e}))
		}
	}
	return endpoints
}

// defineServices defines the names of services and tags. One with no fit instance has no records.
func (z *zone) defineServices(instances []route.Instance, endpoints []endpoint, fit route.Query) {
	type group struct{ service, tag string }
	members := map[group][]endpoint{}
	for i, in := range instances {
		tags := []string{""}
		for _, tag := range in.Tags {
			tags = append(tags, escape(tag))
		}
		slices.Sort(tags)
		for _, tag := range slices.Compact(tags) {
			g := group{strings.ToLower(in.Service), tag}
			all := members[g]
			if fit.Matches(in) {
				all = append(all, endpoints[i])
			}
			members[g] = all
		}
	}

	// A tag may hold dots and underscores, so one name can have two readings. The earlier form wins.
	forms := [3]map[string]*records{{}, {}, {}}
	for g, all := range members {
		r := addressRecords(all)
		r.srv = newRecordSet(all, func(e endpoint) recordKey { return recordKey{e.target, e.port} })
		plain, underscored := g.service, "_"+g.service+"._tcp"
		if g.tag != "" {
			plain, underscored = g.tag+"."+g.service, "_"+g.service+"._"+g.tag
		}
		forms[0][plain+".service."] = r
		if g.tag != "tcp" {
			forms[1][underscored+".service."], forms[2][underscored+"."] = r, r
		}
	}
	for _, form := range forms {
		for name, r := range form {
			z.define(name+z.domain, r)
		}
	}
}

// addresses returns those that a name of the zone has itself.
func (z *zone) addresses(name string, random weighted.Random) (ips []net.IP) {
	r := cmp.Or(z.names[name], noRecords)
	for _, set := range []*weighted.Set[endpoint]{r.a, r.aaaa} {
		if set != nil {
			for e := range set.Order(random) {
				ips = append(ips, e.ip)
			}
		}
	}
	return ips
}

// define adds a name, unless it is taken or too long to be asked for.
func (z *zone) define(name string, r *records) {
	if _, valid := dns.IsDomainName(name); !valid || z.names[name] != nil && z.names[name] != noRecords {
		return
	}
	z.names[name] = r
	for at, end := dns.NextLabel(name, 0); !end && z.names[name[at:]] == nil; at, end = dns.NextLabel(name, at) {
		z.names[name[at:]] = noRecords
	}
}

func addressRecords(all []endpoint) *records {
	family := func(size int) *weighted.Set[endpoint] {
		some := slices.DeleteFunc(slices.Clone(all), func(e endpoint) bool { return len(e.ip) != size })
		return newRecordSet(some, func(e endpoint) recordKey {
			if e.ip == nil {
				return recordKey{name: e.target}
			}
			return recordKey{name: string(e.ip)}
		})
	}
	r := &records{a: family(net.IPv4len), aaaa: family(net.IPv6len)}
	weighs := func(named bool) bool {
		return slices.ContainsFunc(all, func(e endpoint) bool { return e.weight > 0 && (e.ip == nil) == named })
	}
	if r.a == nil && r.aaaa == nil || !weighs(false) && weighs(true) {
		return &records{hosts: family(0)}
	}
	return r
}

// A recordKey is what makes two records of a set the same.
type recordKey struct {
	name string
	port uint16
}

// newRecordSet makes one record of the endpoints that are the same, with the sum of their weights: a set
// must not have a record twice (RFC 2181, section 5).
func newRecordSet(all []endpoint, identify func(endpoint) recordKey) *weighted.Set[endpoint] {
	if len(all) == 0 {
		return nil
	}
	distinct, position := make([]endpoint, 0, len(all)), make(map[recordKey]int, len(all))
	for _, e := range all {
		if i, seen := position[identify(e)]; seen {
			distinct[i].weight += e.weight
		} else {
			position[identify(e)], distinct = len(distinct), append(distinct, e)
		}
	}
	return weighted.New(distinct, func(e endpoint) int { return e.weight })
}

// escape writes text as package dns writes it in a name, in lower case. Its dots part labels.
func escape(text string) string {
	var name strings.Builder
	for _, c := range []byte(text) {
		switch {
		case 'A' <= c && c <= 'Z':
			name.WriteByte(c - 'A' + 'a')
		case c < ' ' || c > '~':
			fmt.Fprintf(&name, `\%03d`, c)
		case strings.IndexByte(` '@;()"\`, c) >= 0:
			name.Write([]byte{'\\', c})
		default:
			name.WriteByte(c)
		}
	}
	return name.String()
}
