package autopilot

// A Risk is a way in which the cluster is less safe than its operator is likely to think, however
// healthy its members are. The autopilot cannot mend it alone, or has not yet.
type Risk struct {
	Kind   RiskKind `json:"kind"`
	Reason string   `json:"reason"`
}

// RiskKind names a Risk.
type RiskKind string

// The kinds of Risk, in the order in which a State has them.
const (
	RiskBelowMinQuorum  RiskKind = "below-min-quorum"  // there are fewer voters than MinQuorum
	RiskNoTolerance     RiskKind = "no-tolerance"      // losing one responsive voter loses the majority
	RiskZoneHoldsQuorum RiskKind = "zone-holds-quorum" // losing one zone loses the majority
	RiskZoneDown        RiskKind = "zone-down"         // a zone's potential voters are all silent or stalled
	RiskTagUnused       RiskKind = "tag-unused"        // no server has the tag that ZoneTag or VersionTag names
	RiskUnprotected     RiskKind = "unprotected"       // a server is set up so that a protection of the monitor's is off
)
