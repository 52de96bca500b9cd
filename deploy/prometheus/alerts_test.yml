# promtool test rules alerts_test.yml
# Each test has a series that must fire its alert, and one that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a process stays down, another restarts, and another job's is down
    interval: 1m
    input_series:
      - {series: 'up{job="psrpc",instance="a"}', values: 1 0 0 0 0}
      - {series: 'up{job="psrpc",instance="b"}', values: 1 0 1 0 0}
      - {series: 'up{job="web",instance="c"}', values: 0x4}
    alert_rule_test:
      - eval_time: 4m
        alertname: PsrpcProcessDown
        exp_alerts:
          - exp_labels: {severity: warning, job: psrpc, instance: a}
            exp_annotations: {summary: "a has ended, is stuck or cannot be reached"}

  - name: a zone is lost with the leader, and nothing is critical
    interval: 1m
    input_series:
      - {series: 'up{job="psrpc",instance="a"}', values: 1x4 0x25}
      - {series: 'psrpc_leading{job="psrpc",instance="a"}', values: 1x4 stale}
      - {series: 'psrpc_healthy{job="psrpc",instance="a"}', values: 1x4 stale}
      - {series: 'psrpc_failovers_total{job="psrpc",instance="a"}', values: 0x4 stale}
      - {series: 'up{job="psrpc",instance="b"}', values: 1x30}
      - {series: 'psrpc_leading{job="psrpc",instance="b"}', values: 0x5 1x24}
      - {series: 'psrpc_healthy{job="psrpc",instance="b"}', values: _x6 0 1x23}
      - {series: 'psrpc_failovers_total{job="psrpc",instance="b"}', values: _x6 1x24}
      - {series: 'psrpc_leading{job="psrpc",instance="c"}', values: 0x30}
    promql_expr_test:
      - expr: max_over_time(ALERTS{severity="critical",alertstate="firing"}[30m])
        eval_time: 30m
    alert_rule_test:
      - eval_time: 8m
        alertname: PsrpcFailover
        exp_alerts:
          - exp_labels: {severity: warning, job: psrpc, instance: b}
            exp_annotations: {summary: "A server failed, and replicas took over its shards"}
      - {eval_time: 20m, alertname: PsrpcFailover}
      - {eval_time: 30m, alertname: PsrpcNoStandby}

  - name: etcd has no quorum, a lone scheduler ends, one cluster is removed, and another is well
    interval: 1m
    input_series:
      - {series: 'up{job="psrpc-etcd",instance="a"}', values: 1x20}
      - {series: 'psrpc_leading{job="psrpc-etcd",instance="a"}', values: 0x20}
      - {series: 'psrpc_leading{job="psrpc-etcd",instance="b"}', values: 0x20}
      - {series: 'up{job="psrpc-lone"}', values: 1 0x19}
      - {series: 'psrpc_healthy{job="psrpc-lone"}', values: 1 stale}
      - {series: 'up{job="psrpc-removed"}', values: 1 stale}
      - {series: 'psrpc_healthy{job="psrpc-removed"}', values: 1 stale}
      - {series: 'up{job="psrpc-well"}', values: 1x20}
      - {series: 'psrpc_healthy{job="psrpc-well"}', values: 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: PsrpcNoLeader
        exp_alerts:
          - exp_labels: {severity: critical, job: psrpc-etcd}
            exp_annotations:
              summary: No scheduler of psrpc-etcd leads, so no failed server is replaced and no client can connect
          - exp_labels: {severity: critical, job: psrpc-lone}
            exp_annotations:
              summary: No scheduler of psrpc-lone leads, so no failed server is replaced and no client can connect
      - {eval_time: 20m, alertname: PsrpcNoStandby}

  - name: the last standby ends
    interval: 1m
    input_series:
      - {series: 'psrpc_leading{job="psrpc",instance="a"}', values: 1x20}
      - {series: 'psrpc_leading{job="psrpc",instance="b"}', values: 0 0 stale}
    alert_rule_test:
      - {eval_time: 16m, alertname: PsrpcNoStandby}
      - eval_time: 18m
        alertname: PsrpcNoStandby
        exp_alerts:
          - exp_labels: {severity: warning, job: psrpc}
            exp_annotations: {summary: psrpc has only one scheduler left}

  - name: shards lose their last server, and then another scheduler leads
    interval: 1m
    input_series:
      - {series: 'psrpc_unavailable_shards{instance="a"}', values: 0 0 128 stale}
      - {series: 'psrpc_unavailable_shards{instance="b"}', values: _x3 128}
    alert_rule_test:
      - {eval_time: 2m, alertname: PsrpcShardsUnavailable}
      - eval_time: 3m
        alertname: PsrpcShardsUnavailable
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 128 shards have no live server}

  - name: a move passes, and a missing replica does not
    interval: 1m
    input_series:
      - {series: psrpc_healthy, values: 0x9 1x9 0x20}
    alert_rule_test:
      - {eval_time: 19m, alertname: PsrpcUnhealthy}
      - eval_time: 36m
        alertname: PsrpcUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Shards lack replicas or are still moving; see psrpc status}

  - name: a failover is told, then forgotten, and a restart is none
    interval: 1m
    input_series:
      - {series: psrpc_failovers_total, values: 0x4 1x19 0x5}
    alert_rule_test:
      - eval_time: 6m
        alertname: PsrpcFailover
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A server failed, and replicas took over its shards"}
      - {eval_time: 20m, alertname: PsrpcFailover}
      - {eval_time: 28m, alertname: PsrpcFailover}

  - name: tables fill a server between them
    interval: 1m
    input_series:
      - {series: 'psrpc_memory_bytes{instance="a",table="users"}', values: 500x9}
      - {series: 'psrpc_memory_bytes{instance="a",table="items"}', values: 450x9}
      - {series: 'psrpc_memory_limit_bytes{instance="a"}', values: 1000x9}
      - {series: 'psrpc_memory_bytes{instance="roomy",table="users"}', values: 500x9}
      - {series: 'psrpc_memory_limit_bytes{instance="roomy"}', values: 1000x9}
      - {series: 'psrpc_memory_bytes{instance="unlimited",table="users"}', values: 5000x9}
    alert_rule_test:
      - eval_time: 6m
        alertname: PsrpcMemoryNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a is at 95% of --max-memory}

  - name: a replica stops answering
    interval: 1m
    input_series:
      - {series: 'psrpc_replica_lag_seconds{instance="a"}', values: 0 30 90}
      - {series: 'psrpc_replica_lag_seconds{instance="b"}', values: 0.01x2}
    alert_rule_test:
      - eval_time: 2m
        alertname: PsrpcReplicaLag
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Writes on a have waited 1m 30s for a replica}

  - name: periodic checkpoints stop
    interval: 1m
    input_series:
      - {series: 'psrpc_checkpoint_age_seconds{instance="a"}', values: 0+60x30}
      - {series: 'psrpc_checkpoint_interval_seconds{instance="a"}', values: 300x30}
      - {series: 'psrpc_checkpoint_age_seconds{instance="by-hand"}', values: 0+60x30}
    alert_rule_test:
      - {eval_time: 15m, alertname: PsrpcCheckpointOld}
      - eval_time: 30m
        alertname: PsrpcCheckpointOld
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The last checkpoint is 30m 0s old}

  - name: one follower's training cluster stops, and another's saves every five minutes
    interval: 1m
    input_series:
      - {series: 'psrpc_follower_age_seconds{instance="a"}', values: 0+60x20}
      - {series: 'psrpc_follower_age_seconds{instance="b"}', values: 10+60x4 10+60x4 10+60x4 10+60x5}
    alert_rule_test:
      - {eval_time: 16m, alertname: PsrpcFollowerStale}
      - eval_time: 20m
        alertname: PsrpcFollowerStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a serves rows that are 20m 0s old}

  - name: one follower keeps failing to load, and another fails now and then
    interval: 1m
    input_series:
      - {series: 'psrpc_follower_failing{instance="a"}', values: 0 1 1 1 1 0}
      - {series: 'psrpc_follower_failing{instance="b"}', values: 0 1 0 1 1 0}
    alert_rule_test:
      - eval_time: 4m
        alertname: PsrpcFollowerFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a cannot load new checkpoints; see psrpc status}
      - {eval_time: 5m, alertname: PsrpcFollowerFailing}

  - name: one server is hot
    interval: 1m
    input_series:
      - {series: 'psrpc_message_seconds_sum{instance="a"}', values: 0+54x20}
      - {series: 'psrpc_message_seconds_sum{instance="b"}', values: 0+20x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: PsrpcServerSaturated
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations: {summary: a is busy 90% of the time}

  - name: ranks wait, and a wait on two servers at once counts once
    interval: 1m
    input_series:
      - {series: 'psrpc_round_wait_seconds_total{instance="a",group="g",rank="0"}', values: 0+45x20}
      - {series: 'psrpc_round_wait_seconds_total{instance="b",group="g",rank="0"}', values: 0+42x20}
      - {series: 'psrpc_round_wait_seconds_total{instance="a",group="g",rank="1"}', values: 0+20x20}
      - {series: 'psrpc_round_wait_seconds_total{instance="b",group="g",rank="1"}', values: 0+20x20}
      - {series: 'psrpc_barrier_wait_seconds_total{instance="s",group="g",rank="2"}', values: 0+60x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: PsrpcRankWaiting
        exp_alerts:
          - exp_labels: {severity: info, group: g, rank: "0"}
            exp_annotations: {summary: Rank 0 of g waits for slower ranks 75% of the time}
          - exp_labels: {severity: info, group: g, rank: "2"}
            exp_annotations: {summary: Rank 2 of g waits for slower ranks 100% of the time}
