# Sample rules for one cluster and no prefix. With several clusters, add "by (job)" to each aggregate.
groups:
  - name: autopilot
    rules:
      - alert: RaftHasNoManagedLeader
        expr: max(autopilot_leader) == 0 or absent(autopilot_leader)
        for: 1m
        labels: {severity: page}
        annotations: {summary: No server leads with its autopilot running.}
      - alert: RaftCannotLoseAServer
        expr: min(autopilot_failure_tolerance) == 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: The next voter that fails stops the cluster.}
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
        expr: max by (rule) (autopilot_holds{rule!~"grace|not-stable|paused"}) > 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "A repair is held by {{ $labels.rule }}. Run: autopilot status"}
      - alert: AutopilotIdle
        expr: max(autopilot_paused) == 1 or max(autopilot_delegate_failing) == 1
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "The autopilot is paused, or cannot use its Delegate."}
