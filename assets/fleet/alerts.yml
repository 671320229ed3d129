# Name this file under rule_files in prometheus.yml.
groups:
  - name: vramscope
    rules:
      - alert: VramscopeOrphan
        # Neither pid nor certain is kept: both can change while the same memory stays held.
        expr: sum by (instance, user, slurm_job) (vramscope_finding_bytes{kind="orphan", severity="problem"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value | humanize1024 }}B on {{ $labels.instance }} is held by what a dead job left behind.'
          description: Run `sudo vramscope doctor` there. `sudo vramscope clean` ends the certain orphans.

      - alert: VramscopeMemoryGrowing
        # The range bridges samples in which a slow leak does not stand out.
        expr: |
          min by (instance, gpu, pid, user, slurm_job, part) (
            min_over_time(vramscope_process_memory_until_full_seconds[3m])
          ) < 24 * 3600
          and on (instance, gpu, pid) vramscope_process_memory_used_bytes
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The {{ $labels.part }} memory of {{ $labels.pid }} runs out of room on GPU {{ $labels.gpu }} of {{ $labels.instance }}
            in about {{ $value | humanizeDuration }}.
          description: Run `vramscope doctor` there, and for live memory `vramscope holders {{ $labels.pid }}`.

      - alert: VramscopeOutOfMemory
        # Jobs catch a few errors on purpose, as when they search for a batch size, so those must go on for a while.
        expr: |
          increase(vramscope_gpu_oom_deaths_total[15m]) > 0
          or (increase(vramscope_gpu_ooms_total[15m]) > 0 and increase(vramscope_gpu_ooms_total[15m] offset 15m) > 0)
        labels:
          severity: warning
        annotations:
          summary: A job on GPU {{ $labels.gpu }} of {{ $labels.instance }} has died out of memory, or keeps running out.
          description: Its user gets the cause from `vramscope oom` there. An attached job also prints it as it dies.

      - alert: VramscopeIdleCache
        expr: sum by (instance, pid, user, slurm_job) (vramscope_finding_bytes{kind="idle_cache"}) > 4 * 2^30
        for: 30m
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.pid }} on {{ $labels.instance }} is idle and could return up to {{ $value | humanize1024 }}B of cache.'
          description: If it is attached, `vramscope empty-cache {{ $labels.pid }}` returns that, and the job keeps its tensors.

      - alert: VramscopeGpuUnreadable
        expr: vramscope_gpu_up == 0 or vramscope_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ with $labels.gpu }}GPU {{ . }}{{ else }}The driver{{ end }} of {{ $labels.instance }} is lost or hung.'
          description: Look for NVRM and Xid lines in `dmesg`.

      - alert: VramscopeDown
        # With no usable driver the exporter exits. This needs the scrape job to have this name.
        expr: up{job="vramscope"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The exporter on {{ $labels.instance }} does not answer.
          description: If the machine is up, `journalctl -u vramscope` names the cause, which is usually the driver.
