# Run with: promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a sound cluster sets off nothing, through a restart of its leader and a failed server's grace
    interval: 1m
    input_series:
      - {series: 'autopilot_leader{instance="a"}', values: 1+0x9 stale _x2 0+0x50}
      - {series: 'autopilot_leader{instance="b"}', values: 0+0x9 1+0x53}
      - {series: 'autopilot_failure_tolerance{instance="a"}', values: 1+0x9 stale}
      - {series: 'autopilot_failure_tolerance{instance="b"}', values: _x10 0+0x2 1+0x50}
      - {series: 'autopilot_risk{kind="no-tolerance"}', values: 0+0x9 1+0x2 0+0x50}
      - {series: 'autopilot_risk{kind="zone-holds-quorum"}', values: 0+0x9 1+0x2 0+0x50}
      - {series: 'autopilot_risk{kind="zone-down"}', values: 0+0x63}
      - {series: 'autopilot_risk{kind="below-min-quorum"}', values: 0+0x63}
      - {series: 'autopilot_risk{kind="tag-unused"}', values: 0+0x63}
      - {series: 'autopilot_risk{kind="unprotected"}', values: 0+0x63}
      - {series: 'autopilot_node_healthy{node_id="a"}', values: 1+0x9 0+0x2 1+0x50}
      - {series: 'autopilot_node_stalled{node_id="a"}', values: 0+0x63}
      - {series: 'autopilot_node_backlog_seconds{node_id="a"}', values: 0+0x12 20 0+0x49}
      - {series: autopilot_leader_should_give_way, values: 0+0x63}
      - {series: 'autopilot_holds{rule="grace"}', values: 1+0x63}
      - {series: 'autopilot_holds{rule="reserved"}', values: 1+0x63}
      - {series: autopilot_paused, values: 0+0x63}
      - {series: autopilot_delegate_failing, values: 0+0x63}
    promql_expr_test:
      - {eval_time: 1h, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}

  - name: no server leads
    interval: 1m
    input_series: [{series: 'autopilot_leader', values: 0+0x1}]
    alert_rule_test:
      - {alertname: RaftHasNoManagedLeader, eval_time: 0m, exp_alerts: []}
      - alertname: RaftHasNoManagedLeader
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: No server leads with its autopilot running.}

  - name: no server is scraped
    interval: 1m
    alert_rule_test:
      - {alertname: RaftHasNoManagedLeader, eval_time: 0m, exp_alerts: []}
      - alertname: RaftHasNoManagedLeader
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: No server leads with its autopilot running.}

  - name: no voter can be lost
    interval: 1m
    input_series: [{series: 'autopilot_failure_tolerance', values: 0+0x5}]
    alert_rule_test:
      - {alertname: RaftCannotLoseAServer, eval_time: 4m, exp_alerts: []}
      - alertname: RaftCannotLoseAServer
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: The next voter that fails stops the cluster.}

  - name: a zone is down
    interval: 1m
    input_series: [{series: 'autopilot_risk{kind="zone-down"}', values: 1+0x1}]
    alert_rule_test:
      - {alertname: RaftZoneDown, eval_time: 0m, exp_alerts: []}
      - alertname: RaftZoneDown
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "No server of a zone can vote. Run: autopilot status"}

  - name: a zone holds the quorum
    interval: 1m
    input_series: [{series: 'autopilot_risk{kind="zone-holds-quorum"}', values: 1+0x10}]
    alert_rule_test:
      - {alertname: RaftCannotLoseAZone, eval_time: 9m, exp_alerts: []}
      - alertname: RaftCannotLoseAZone
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "The loss of one zone stops the cluster. Run: autopilot status"}

  - name: voters are missing
    interval: 1m
    input_series: [{series: 'autopilot_risk{kind="below-min-quorum"}', values: 1+0x10}]
    alert_rule_test:
      - {alertname: RaftBelowMinQuorum, eval_time: 9m, exp_alerts: []}
      - alertname: RaftBelowMinQuorum
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "There are fewer voters than min_quorum. Add a server."}

  - name: a server does without WatchDisk
    interval: 1m
    input_series: [{series: 'autopilot_risk{kind="unprotected"}', values: 1+0x10}]
    alert_rule_test:
      - {alertname: RaftServerUnprotected, eval_time: 9m, exp_alerts: []}
      - alertname: RaftServerUnprotected
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "A server is set up so that a protection is off. Run: autopilot status"}

  - name: lost servers return after a recovery
    interval: 1m
    input_series: [{series: 'autopilot_risk{kind="stranger"}', values: 1+0x1}]
    alert_rule_test:
      - {alertname: RaftStranger, eval_time: 0m, exp_alerts: []}
      - alertname: RaftStranger
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "Servers of another cluster are there, and may take writes. Run: autopilot status"}

  - name: a tag is misspelt
    interval: 1m
    input_series: [{series: 'autopilot_risk{kind="tag-unused"}', values: 1+0x10}]
    alert_rule_test:
      - {alertname: AutopilotTagUnused, eval_time: 9m, exp_alerts: []}
      - alertname: AutopilotTagUnused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "No server has the tag that zone_tag or version_tag names. Run: autopilot status"}

  - name: the leader is stuck
    interval: 1m
    input_series: [{series: 'autopilot_leader_should_give_way', values: 1+0x1}]
    alert_rule_test:
      - {alertname: RaftLeaderCannotGiveWay, eval_time: 0m, exp_alerts: []}
      - alertname: RaftLeaderCannotGiveWay
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "The leader is stalled or backlogged, and still leads. Run: autopilot status"}

  - name: a disk hangs
    interval: 1m
    input_series: [{series: 'autopilot_node_stalled{node_id="b"}', values: 1+0x1}]
    alert_rule_test:
      - {alertname: RaftServerStalled, eval_time: 0m, exp_alerts: []}
      - alertname: RaftServerStalled
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: ticket, node_id: b}
            exp_annotations: {summary: "b answers but stores nothing. Look at its disk and its FSM."}

  - name: an FSM is stuck
    interval: 1m
    input_series: [{series: 'autopilot_node_backlog_seconds{node_id="b"}', values: 1+60x5}]
    alert_rule_test:
      - {alertname: RaftServerBacklogged, eval_time: 4m, exp_alerts: []}
      - alertname: RaftServerBacklogged
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: ticket, node_id: b}
            exp_annotations: {summary: "The FSM of b is stuck, slow or replaying, while a majority keeps up."}

  - name: a server stays unhealthy
    interval: 1m
    input_series: [{series: 'autopilot_node_healthy{node_id="b"}', values: 0+0x10}]
    alert_rule_test:
      - {alertname: RaftServerUnhealthy, eval_time: 9m, exp_alerts: []}
      - alertname: RaftServerUnhealthy
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: ticket, node_id: b}
            exp_annotations: {summary: "Run: autopilot why b"}

  - name: a repair is held
    interval: 1m
    input_series: [{series: 'autopilot_holds{rule="min-quorum"}', values: 1+0x15}]
    alert_rule_test:
      - {alertname: AutopilotHeld, eval_time: 14m, exp_alerts: []}
      - alertname: AutopilotHeld
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: ticket, rule: min-quorum}
            exp_annotations: {summary: "A repair is held by min-quorum. Run: autopilot status"}

  - name: a pause is forgotten
    interval: 1m
    input_series: [{series: 'autopilot_paused', values: 1+0x30}]
    alert_rule_test:
      - {alertname: AutopilotIdle, eval_time: 29m, exp_alerts: []}
      - alertname: AutopilotIdle
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "The autopilot is paused, or cannot use its Delegate."}

  - name: the Delegate fails
    interval: 1m
    input_series: [{series: 'autopilot_delegate_failing', values: 1+0x30}]
    alert_rule_test:
      - {alertname: AutopilotIdle, eval_time: 29m, exp_alerts: []}
      - alertname: AutopilotIdle
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "The autopilot is paused, or cannot use its Delegate."}
