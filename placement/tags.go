package placement

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const (
	tagPrefix  = "placement:"
	tagMember  = "placement:member"
	tagReplica = "placement:replica:"
	tagCover   = "placement:cover"
	tagVary    = "placement:vary"
	tagDelete  = "placement:delete"

	maxCount = 1000
)

// needs are a shard's placement tags, parsed.
type needs struct {
	groups []need // the members, with a count of 0 if they have no tag, and then the others by name
	cover  *need
	vary   []string
}

type need struct {
	name    string
	count   int
	filters []filter
}

type filter struct {
	key, value string
	bare       bool // any value will do
}

func (f filter) matches(h *Host) bool {
	value, has := h.Tags[f.key]
	return has && (f.bare || value == f.value)
}

func (f filter) String() string {
	if f.bare {
		return f.key
	}
	return f.key + "=" + f.value
}

// Voters returns how many members the shard's tags ask for, which is 0 only if they mark it for
// deletion. The error names a placement tag that is malformed, unknown or missing, so this also serves
// to check a shard before it is stored.
func (s Shard) Voters() (int, error) {
	n, err := parseTags(s.Tags)
	marked, badMark := s.markedForDeletion()
	switch err = cmp.Or(err, badMark); {
	case err != nil:
		return 0, s.wrap(err)
	case marked:
		return 0, nil
	case n.groups[0].count == 0:
		return 0, s.wrap(errNoMemberTag)
	default:
		return n.groups[0].count, nil
	}
}

// markedForDeletion reports whether the shard is to be deleted. The mark has to name it, as shards often share
// their tags, and "false" must delete nothing.
func (s Shard) markedForDeletion() (bool, error) {
	value, has := s.Tags[tagDelete]
	if has && value != s.ID {
		return false, fmt.Errorf("tag %q: to delete the shard, the value must be its ID", tagDelete+"="+value)
	}
	return has, nil
}

var errNoMemberTag = errors.New("it has no tag " + tagMember)

func (s Shard) wrap(err error) error { return fmt.Errorf("shard %q: %w", s.ID, err) }

// placementKeys includes keys with a slip of case or space in the prefix. Taken for the
// application's own, one of those would have its group deleted.
func placementKeys(tags map[string]string) []string {
	keys := make([]string, 0, len(tags))
	for key := range tags {
		if strings.HasPrefix(strings.ToLower(strings.TrimSpace(key)), tagPrefix) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}

func parseTags(tags map[string]string) (needs, error) {
	n := needs{groups: []need{{name: GroupMember}}}
	for _, key := range placementKeys(tags) {
		if err := n.read(key, tags[key]); err != nil {
			return needs{}, fmt.Errorf("tag %q: %w", key+"="+tags[key], err)
		}
	}
	return n, nil
}

func (n *needs) read(key, value string) (err error) {
	name, named := strings.CutPrefix(key, tagReplica)
	switch {
	case key == tagMember:
		n.groups[0], err = parseGroup(GroupMember, value, 1)
	case key == tagCover:
		n.cover = &need{name: GroupCover}
		n.cover.filters, err = parseFilters(value)
	case key == tagVary:
		n.vary, err = parseKeys(value)
	case key == tagDelete: // see Shard.markedForDeletion
	case !named:
		err = fmt.Errorf("it is none of %s, %sNAME, %s, %s and %s", tagMember, tagReplica, tagCover, tagVary, tagDelete)
	case name == "" || name != strings.TrimSpace(name) || strings.ContainsAny(name, "=;"):
		err = errors.New("the group needs a name, with no = or ; in it and no space around it")
	case strings.EqualFold(name, GroupMember) || strings.EqualFold(name, GroupCover):
		err = fmt.Errorf("the name %s is reserved", name)
	default:
		var g need
		g, err = parseGroup(name, value, 0)
		n.groups = append(n.groups, g)
	}
	return err
}

func parseGroup(name, value string, least int) (need, error) {
	number, rest, _ := strings.Cut(value, ";")
	count, err := strconv.Atoi(strings.TrimSpace(number))
	if err != nil || count < least || count > maxCount {
		return need{}, fmt.Errorf("the count %q is no whole number from %d to %d", number, least, maxCount)
	}
	filters, err := parseFilters(rest)
	return need{name, count, filters}, err
}

// parseFilters refuses what looks like another language, which would match no host.
func parseFilters(text string) (filters []filter, err error) {
	for part := range strings.SplitSeq(text, ";") {
		key, value, valued := strings.Cut(part, "=")
		switch f := (filter{strings.TrimSpace(key), strings.TrimSpace(value), !valued}); {
		case strings.Contains(part, ","):
			return nil, fmt.Errorf("%q has a comma; filters and keys are joined by ;", part)
		case valued && (strings.HasPrefix(value, "=") || strings.ContainsAny(f.key, "!<>~")), strings.HasPrefix(f.key, "!"):
			return nil, fmt.Errorf("the filter %q is neither key=value nor a bare key", part)
		case f.key != "":
			filters = append(filters, f)
		case valued:
			return nil, fmt.Errorf("the filter %q has no key", part)
		}
	}
	return filters, nil
}

func parseKeys(text string) (keys []string, err error) {
	filters, err := parseFilters(text)
	for _, f := range filters {
		if !f.bare {
			return nil, fmt.Errorf("it takes keys of host tags, and no value such as %q", f.value)
		}
		if !slices.Contains(keys, f.key) {
			keys = append(keys, f.key)
		}
	}
	if err == nil && len(keys) == 0 {
		err = errors.New("it needs the key of a host tag")
	}
	return keys, err
}
