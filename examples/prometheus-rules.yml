# Alert rules for Prometheus. They expect each master's --metrics port in a job named covey-master.
groups:
  - name: covey
    rules:
      - alert: CoveyMasterDown
        expr: up{job="covey-master"} == 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The master {{ $labels.instance }} does not answer" }
      - alert: CoveyNoLeader
        expr: absent(covey_master_is_leader == 1)
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "No master leads, so no job can start" }
      - alert: CoveyHostsOffline
        expr: sum by (zone) (covey_hosts{state="offline"}) / sum by (zone) (covey_hosts) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of the hosts of {{ $labels.zone }} are offline" }
      - alert: CoveyZoneCutOff
        expr: covey_relays{state="online",zone!="root"} == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "No relay of {{ $labels.zone }} is online" }
      - alert: CoveyJobsFailing
        expr: >
          sum(rate(covey_results_total{status!~"ok|cancelled|skipped"}[15m]))
          / sum(rate(covey_results_total{status!~"cancelled|skipped"}[15m])) > 0.2
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of results are failures" }
      - alert: CoveyDiskFilling
        expr: covey_disk_free_bytes / covey_disk_size_bytes < 0.1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The data folder of {{ $labels.instance }} has under a tenth of its disk free" }
      - alert: CoveyCertificateExpiring
        expr: >
          covey_certificate_expiry_timestamp_seconds - time() < 86400
          or covey_api_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "A certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}" }
      - alert: CoveyOpenFilesNearLimit
        expr: process_open_fds / process_max_fds > 0.8 and on (job, instance) covey_build_info
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its limit on open files" }
      - alert: CoveySecurityEvent
        expr: increase(covey_security_events_total[10m]) > 0
        labels: { severity: critical }
        annotations: { summary: "See `covey audit list --action security`" }
      - alert: CoveyBuiltInAlert
        expr: covey_alerts_firing{alert=~"mismatch|refusals|schedule|quorum"} > 0
        labels: { severity: warning }
        annotations: { summary: "The alert {{ $labels.alert }} fires; see `covey alerts`" }
