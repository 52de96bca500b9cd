# Expects each cluster to have a scrape job or namespace of its own, with "psrpc" in the job's name.
# Only an outage is critical. docs/monitoring.md says what to do about each alert.
groups:
  - name: psrpc
    rules:
      - alert: PsrpcProcessDown
        expr: up{job=~".*psrpc.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has ended, is stuck or cannot be reached"

      # Only a leader, or a scheduler without etcd, reports psrpc_healthy. A cluster with no targets has been removed.
      - alert: PsrpcNoLeader
        expr: >-
          (count by (job, namespace) (psrpc_leading) or count by (job, namespace) (last_over_time(psrpc_healthy[1d])))
          and on (job, namespace) up
          unless on (job, namespace) psrpc_healthy
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No scheduler of {{ $labels.job }} leads, so no failed server is replaced and no client can connect"

      - alert: PsrpcNoStandby
        expr: count by (job, namespace) (psrpc_leading) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has only one scheduler left"

      # Over all schedulers, or each takeover would start the wait again.
      - alert: PsrpcShardsUnavailable
        expr: max by (job, namespace) (psrpc_unavailable_shards) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} shards have no live server"

      - alert: PsrpcUnhealthy
        expr: min by (job, namespace) (psrpc_healthy) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Shards lack replicas or are still moving; see psrpc status

      # A new leader may have counted one before it is first scraped, which is no increase.
      - alert: PsrpcFailover
        expr: >-
          increase(psrpc_failovers_total[10m]) > 0
          or (psrpc_failovers_total > 0 and min_over_time(psrpc_leading[10m]) == 0)
        labels: {severity: warning}
        annotations:
          summary: A server failed, and replicas took over its shards

      - alert: PsrpcMemoryNearLimit
        expr: sum without (table) (psrpc_memory_bytes) / psrpc_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of --max-memory"

      - alert: PsrpcReplicaLag
        expr: psrpc_replica_lag_seconds > 5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Writes on {{ $labels.instance }} have waited {{ $value | humanizeDuration }} for a replica"

      - alert: PsrpcCheckpointOld
        expr: psrpc_checkpoint_age_seconds > 3 * psrpc_checkpoint_interval_seconds
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The last checkpoint is {{ $value | humanizeDuration }} old"

      # A follower does not know how often the training cluster saves. Set this to the age that your model can bear.
      - alert: PsrpcFollowerStale
        expr: psrpc_follower_age_seconds > 900
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves rows that are {{ $value | humanizeDuration }} old"

      - alert: PsrpcFollowerFailing
        expr: psrpc_follower_failing == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot load new checkpoints; see psrpc status"

      - alert: PsrpcServerSaturated
        expr: rate(psrpc_message_seconds_sum[5m]) > 0.8
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} is busy {{ $value | humanizePercentage }} of the time"

      - alert: PsrpcRankWaiting
        expr: >-
          max by (job, namespace, group, rank) (rate(psrpc_round_wait_seconds_total[5m])) > 0.5
          or max by (job, namespace, group, rank) (rate(psrpc_barrier_wait_seconds_total[5m])) > 0.5
        for: 10m
        labels: {severity: info}
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of {{ $labels.group }} waits for slower ranks
            {{ $value | humanizePercentage }} of the time
