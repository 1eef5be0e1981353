package clusterfile

import (
	"testing"

	"github.com/autopilot/autopilot/internal/testkit/golden"
)

func TestGoldenExport(t *testing.T) { golden.Check(t, "export", golden.FieldsOf[file](t)) }
