package foreign

import (
	"bytes"
	"cmp"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	doc "github.com/autopilot/autopilot/internal/document"
)

// ReadConfig is clusterfile.ReadConfig, and also reads settings as Consul and Vault print them.
func ReadConfig(text []byte, base autopilot.Config) (autopilot.Config, error) {
	if len(text) > maxSize {
		return clusterfile.ReadConfig(bytes.NewReader(text), base)
	}
	if table := asPrinted(text); settingsTable.Match(table) {
		text = tableAsJSON(table)
	}
	c, err := clusterfile.ReadConfig(bytes.NewReader(text), base)
	if err == nil {
		return c, nil
	}
	theirs, printed, theirErr := readSettings(text, base, doc.Value.Settings)
	if printed {
		return theirs, theirErr
	}
	return c, err
}

// readSettings also reports whether the text looks printed: it has their keys and no others, and one that both always print.
func readSettings(text []byte, c autopilot.Config, read func(doc.Value, ...doc.Field) error) (_ autopilot.Config, printed bool, err error) {
	root, err := doc.File.ParseText(text)
	if err != nil {
		return c, false, err
	}
	root, minQuorum := unwrap(root), 0
	err = read(root,
		doc.Key("disable_upgrade_migration", func(v doc.Value) error { printed = true; return doc.Negated(&c.UpgradeMigration)(v) }),
		doc.Key("cleanup_dead_servers", doc.Boolean(&c.CleanupDeadServers)),
		doc.Key("last_contact_threshold", doc.Duration(&c.LastContactThreshold)),
		doc.Key("dead_server_last_contact_threshold", doc.Duration(&c.DeadServerThreshold)),
		doc.Key("max_trailing_logs", doc.Natural(&c.MaxTrailingLogs)),
		doc.Key("min_quorum", doc.Integer(&minQuorum)),
		doc.Key("server_stabilization_time", doc.Duration(&c.ServerStabilizationTime)),
		doc.Key("redundancy_zone_tag", doc.Optional(&c.ZoneTag)),
		doc.Key("upgrade_version_tag", doc.Optional(&c.VersionTag)),
		doc.Key("create_index", doc.Natural(new(uint64))),
		doc.Key("modify_index", doc.Natural(new(uint64))),
	)
	c.MinQuorum = cmp.Or(minQuorum, c.MinQuorum) // 0 is their "not set"
	return c, printed, cmp.Or(err, c.Validate())
}
