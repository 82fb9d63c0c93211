# Prometheus alert rules for agents that are scraped as the job "tenuo-agent". See docs/monitoring.md.
groups:
  - name: tenuo-agent
    rules:
      - alert: TenuoAgentDown
        expr: up{job="tenuo-agent"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The agent does not answer. Its fences stay up, but new sandboxes get none.
      - alert: TenuoNotReady
        expr: tenuo_agent_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Calls may be failing closed. /ready gives the cause.
      - alert: TenuoSandboxUnfenced
        expr: tenuo_agent_sandboxes{state="unfenced"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A sandbox has no fence. `tenuo-agent status` says which, and why.
      - alert: TenuoPathOpen
        expr: tenuo_agent_kernel_verdicts{verdict="open"} + tenuo_agent_policy_verdicts{verdict="open"} > 0
        labels: {severity: critical}
        annotations:
          summary: A sandbox can go around the middleware. `tenuo-agent status` says how.
      - alert: TenuoPathUnknown
        expr: tenuo_agent_kernel_verdicts{verdict="unknown"} + tenuo_agent_policy_verdicts{verdict="unknown"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A sandbox's paths cannot be checked. `tenuo-agent status` says why.
      - alert: TenuoRuntimeLost
        expr: tenuo_agent_runtimes{state="lost"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A container runtime cannot be watched, so its new sandboxes get no fence.
      - alert: TenuoAuditOnly
        expr: tenuo_agent_mode{mode="audit"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The agent blocks nothing.
      - alert: TenuoBypassAttempts
        expr: increase(tenuo_agent_host_bypass_attempts_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A sandbox tried to go around its supervisor. See `tenuo-agent events --since 10m`.
      - alert: TenuoEventsLost
        expr: increase(tenuo_agent_events_lost_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The audit trail has gaps. Look for a full disk, or a flood of attempts.
      - alert: TenuoReceiptDiskFilling
        expr: tenuo_agent_receipts_free_bytes < 512 * 2^20 or predict_linear(tenuo_agent_receipts_free_bytes[6h], 86400) < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls are denied once receipts cannot be written. Make room with `tenuo-agent receipts archive`.
      - alert: TenuoPolicyNotLoading
        expr: increase(tenuo_openshell_policy_reload_failures_total[2m]) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: The trust policy on disk is refused, so its changes and revocations have no effect.
      - alert: TenuoVerifierFailing
        expr: increase(tenuo_openshell_verifier_failures_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls were denied for a fault of the middleware's own.
      - alert: TenuoCallersRefused
        expr: increase(tenuo_agent_refused_callers_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The middleware was called without a good token. The gateway's key may have changed.
      - alert: TenuoDecisionsSlow
        expr: histogram_quantile(0.99, rate(tenuo_agent_decision_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Decisions are slow. Look at the disk of the receipts, and at the replay store.
