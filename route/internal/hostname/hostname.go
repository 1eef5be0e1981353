// Package hostname tells which names every resolver accepts.
package hostname

import (
	"regexp"
	"strings"
)

// RFC 1123 has no underscore, but container networks hand out names with one, and resolvers take them.
var label = regexp.MustCompile(`^\w([\w-]*\w)?$`)

// Valid reports whether name, with or without its final dot, is a host name. One that ends in a
// number is not: it is a mistyped IP address.
func Valid(name string) bool {
	name = strings.TrimSuffix(name, ".")
	var last string
	for last = range strings.SplitSeq(name, ".") {
		if len(last) > 63 || !label.MatchString(last) {
			return false
		}
	}
	return len(name) <= 253 && strings.Trim(last, "0123456789") != ""
}
