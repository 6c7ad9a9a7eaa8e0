# A plain Prometheus rule file. docs/runbook.md says what to do about each alert.
groups:
  - name: lastcall
    rules:
      - alert: LastcallNotProtecting
        # Also true when no replica runs or none is scraped.
        expr: absent(lastcall_protecting == 1)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No lastcall replica is protecting, so a scale-down can kill pods.
          description: Run `kubectl lastcall doctor`.

      - alert: LastcallReplicaNotProtecting
        expr: lastcall_protecting == 0 and on () count(lastcall_protecting == 1)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: One lastcall replica is not protecting, which can make verdicts Unknown.
          description: Run `kubectl lastcall doctor`, and read the log of {{ $labels.instance }}.

      - alert: LastcallEvictionsWaiting
        # The API server says so, where it is scraped. Or a replica cannot read what it needs. Or
        # replicas that evictions wait for were there within the last day, and none is now.
        expr: >-
          sum(increase(apiserver_admission_webhook_rejection_count{name="eviction.lastcall.internal",error_type="calling_webhook_error"}[3m])) > 0
          or sum(increase(lastcall_admissions_total{gate="eviction",decision="held",reason="Unknown"}[3m])) > 0
          or (max(max_over_time(lastcall_evictions_fail_closed[1d])) > 0 unless max(lastcall_evictions_fail_closed))
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Evictions wait for lastcall, which cannot answer, so no node can be drained.
          description: Run `kubectl lastcall doctor`, which also says how to let them through.

      - alert: LastcallPodsLost
        expr: sum by (cleared) (increase(lastcall_pods_lost_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A node was removed with workload still on it.
          description: Run `kubectl lastcall audit --since 1h` to see which pods.

      - alert: LastcallJobsEvictedAtLimit
        expr: sum(increase(lastcall_jobs_evicted_at_limit_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A job had not finished by its limit, and was evicted.
          description: Run `kubectl lastcall audit --since 1h` to see which jobs.

      - alert: LastcallTerminationsUnseen
        expr: max(lastcall_unseen_terminations) >= 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Karpenter terminates machines without the deletion gate being asked.
          description: Run `kubectl lastcall doctor` to see the nodes.

      - alert: LastcallMarkingFailing
        expr: max(lastcall_marking_failing) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: lastcall cannot stamp or label closed nodes, so pods are not steered away from them.
          description: Run `kubectl lastcall doctor` to see the error.

      - alert: LastcallScaleDownsUnchecked
        expr: sum by (gate) (increase(lastcall_admissions_total{decision="allowed",reason="Unknown"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.gate }} gate let a scale-down through without being able to check it.
          description: Run `kubectl lastcall doctor`, and `kubectl lastcall audit --since 1h` to see the nodes.

      - alert: LastcallClearanceRevoked
        expr: sum(increase(lastcall_clearances_revoked_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A pod landed on a node that had been cleared.
          description: Run `kubectl lastcall audit --since 1h` to see the pod and the node.

      - alert: LastcallClearanceUnreadable
        expr: max(lastcall_unreadable_clearances) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A stored clearance cannot be read, which can keep its node from being cleared.
          description: Run `kubectl lastcall doctor` to see which one.

      - alert: LastcallPodDeniedForMinutes
        expr: max(lastcall_longest_denial_seconds) > 300
        labels:
          severity: warning
        annotations:
          summary: A pod that was denied a closed node has had no node for over five minutes.
          description: Run `kubectl lastcall doctor` to see the pod and the node.

      - alert: LastcallNodeRefusedRepeatedly
        expr: max(lastcall_longest_refusal_run) >= 5
        labels:
          severity: warning
        annotations:
          summary: The scale-down of one node was aborted at least five times in a row.
          description: Run `kubectl lastcall audit --since 1h` to see which pods stop it.

      - alert: LastcallVerdictsUnknown
        expr: sum(increase(lastcall_verdicts_total{verdict="Unknown"}[15m])) >= 3
        labels:
          severity: warning
        annotations:
          summary: lastcall keeps answering Unknown, so scale-downs are unchecked or held up.
          description: Run `kubectl get nodeclearances` to see the reason.

      - alert: LastcallStuckTaint
        expr: max(lastcall_stuck_taints) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A scale-down taint has outlived maxTaintAge and no longer closes its node.
          description: Run `kubectl lastcall doctor` to see the node.

      - alert: LastcallHandOverLeftOver
        expr: max(lastcall_hand_overs_left_over) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A pod was left being replaced, so its Deployment runs one more than it asks for.
          description: Run `kubectl lastcall doctor` to see the pod, and the command that ends that.

      - alert: LastcallCertificateExpiring
        expr: min(lastcall_certificate_expiry_timestamp_seconds) - time() < 7 * 24 * 3600
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: lastcall's serving certificate expires within a week.
          description: Read the replicas' logs to see why it is not renewed.

      - alert: LastcallCertificateRejected
        expr: max(lastcall_certificate_rejected) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: lastcall's Secret holds no usable certificate, so a new replica cannot start.
          description: Run `kubectl lastcall doctor` to see what is wrong with it.
