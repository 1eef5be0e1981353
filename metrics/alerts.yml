# Sample rules for one cluster and no prefix. With several clusters, add "by (job)" to each aggregate.
groups:
  - name: autopilot
    rules:
      - alert: RaftHasNoManagedLeader
        expr: max(autopilot_leader) == 0 or absent(autopilot_leader)
        for: 1m
        labels: {severity: page}
        annotations: {summary: No server leads with its autopilot running.}
      - alert: RaftCannotLoseAServer # the risk no-tolerance
        expr: min(autopilot_failure_tolerance) == 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: The next voter that fails stops the cluster.}
      - alert: RaftZoneDown
        expr: max(autopilot_risk{kind="zone-down"}) == 1
        for: 1m # keep it below dead_server_threshold, as the risk ends when the zone is pruned
        labels: {severity: page}
        annotations: {summary: "No server of a zone can vote. Run: autopilot status"}
      - alert: RaftStranger
        expr: max(autopilot_risk{kind="stranger"}) == 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "Servers of another cluster are there, and may take writes. Run: autopilot status"}
      - alert: RaftCannotLoseAZone
        expr: max(autopilot_risk{kind="zone-holds-quorum"}) == 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The loss of one zone stops the cluster. Run: autopilot status"}
      - alert: RaftBelowMinQuorum
        expr: max(autopilot_risk{kind="below-min-quorum"}) == 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "There are fewer voters than min_quorum. Add a server."}
      - alert: AutopilotTagUnused
        expr: max(autopilot_risk{kind="tag-unused"}) == 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "No server has the tag that zone_tag or version_tag names. Run: autopilot status"}
      - alert: RaftServerUnprotected
        expr: max(autopilot_risk{kind="unprotected"}) == 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "A server is set up so that a protection is off. Run: autopilot status"}
      - alert: RaftLeaderCannotGiveWay
        expr: max(autopilot_leader_should_give_way) == 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "The leader is stalled or backlogged, and still leads. Run: autopilot status"}
      - alert: RaftServerStalled
        expr: max by (node_id) (autopilot_node_stalled) == 1
        for: 1m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.node_id }} answers but stores nothing. Look at its disk and its FSM."}
      - alert: RaftServerBacklogged
        expr: max by (node_id) (autopilot_node_backlog_seconds) > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "The FSM of {{ $labels.node_id }} is stuck, slow or replaying, while a majority keeps up."}
      - alert: RaftServerUnhealthy
        expr: min by (node_id) (autopilot_node_healthy) == 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Run: autopilot why {{ $labels.node_id }}"}
      - alert: AutopilotHeld
        expr: max by (rule) (autopilot_holds{rule!~"grace|not-stable|paused|reserved"}) > 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "A repair is held by {{ $labels.rule }}. Run: autopilot status"}
      - alert: AutopilotIdle
        expr: max(autopilot_paused) == 1 or max(autopilot_delegate_failing) == 1
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "The autopilot is paused, or cannot use its Delegate."}
