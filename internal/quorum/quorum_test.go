package quorum_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/quorum"
)

func TestMajorityIsTheFewestThatOutnumberTheRest(t *testing.T) {
	for voters := range 10 {
		m := quorum.Majority(voters)
		assert.Greater(t, m, voters-m)
		assert.LessOrEqual(t, m-1, voters-(m-1))
	}
}

func TestTolerance(t *testing.T) {
	assert.Equal(t, 1, quorum.Tolerance(3, 3))
	assert.Equal(t, 1, quorum.Tolerance(4, 4), "a fourth voter adds nothing")
	assert.Equal(t, 0, quorum.Tolerance(5, 3))
	assert.Equal(t, -1, quorum.Tolerance(4, 2))
}
