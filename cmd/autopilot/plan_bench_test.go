package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func BenchmarkPlanWithFailedNonVoters(b *testing.B) {
	for _, failed := range []int{500, 5000} {
		b.Run(fmt.Sprint(failed), func(b *testing.B) {
			var file strings.Builder
			file.WriteString("leader: a\nservers:\n- id: a\n- id: b\n- id: c\n")
			for i := range failed {
				fmt.Fprintf(&file, "- {id: n%d, suffrage: non-voter, status: failed, for: %dms}\n", i, i)
			}
			for b.Loop() {
				require.GreaterOrEqual(b, strings.Count(invoke(file.String(), "plan", "-").stdout, "remove"), failed)
			}
		})
	}
}
