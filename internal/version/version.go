// Package version orders the versions that builds are stamped with.
package version

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"

	semantic "github.com/hashicorp/go-version"
)

// maxLength bounds the work of the regular expressions.
const maxLength = 256

// A Version is a release, or a build some commits after one.
type Version struct {
	release *semantic.Version
	commits uint64
}

var (
	// What git describe adds to a tag. As a semantic version it would be a pre-release, below the tag.
	described = regexp.MustCompile(`^(.+?)(?:-(\d{1,18})-g[[:xdigit:]]{4,})?(?:-dirty|-broken)?(?:\+.*)?$`)
	// The parser takes 7f3a9c1 for a pre-release of 7, and one short hash in 27 has only digits.
	hash = regexp.MustCompile(`^(?:v?\d+[a-fA-F][[:xdigit:]]*(?:[-.]|$)|\d{7,}(?:-|$))`)
	// A date, with or without its time, or a Unix time in seconds.
	timestamp = regexp.MustCompile(`^(?:20\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])(?:\d\d){0,3}|[12]\d{9})(?:-|$)`)
)

// Parse reports whether text is a version. A commit hash is none, as it has no order.
func Parse(text string) (v Version, ok bool) {
	if len(text) > maxLength {
		return v, false
	}
	parts := described.FindStringSubmatch(text)
	if parts == nil || hash.MatchString(parts[1]) && !timestamp.MatchString(parts[1]) {
		return v, false
	}
	v.commits, _ = strconv.ParseUint(parts[2], 10, 64) // 0 without any
	var err error
	v.release, err = semantic.NewVersion(parts[1])
	return v, err == nil
}

// Compare returns -1 if v is older than o, and 1 if it is newer.
func (v Version) Compare(o Version) int {
	return cmp.Or(v.release.Compare(o.release), cmp.Compare(v.commits, o.commits))
}

// Explain says which of two versions is the newer, and why. Both must parse.
func Explain(a, b string) string {
	x, _ := Parse(a)
	y, _ := Parse(b)
	if x.Compare(y) < 0 {
		a, b, x, y = b, a, y, x
	}
	var why string
	switch {
	case x.Compare(y) == 0:
		return fmt.Sprintf("%s and %s count as the same version, as they differ in nothing that has an order", a, b)
	case x.release.Equal(y.release):
		why = "it is more commits past the same tag"
	case !x.release.Core().Equal(y.release.Core()) || x.release.Prerelease() == y.release.Prerelease():
		why = "its number is higher"
	case x.release.Prerelease() == "":
		why = "a suffix after a hyphen marks a pre-release, which comes before the release"
	default:
		why = "its pre-release suffix sorts later"
	}
	return fmt.Sprintf("%s counts as newer than %s, as %s", a, b, why)
}
