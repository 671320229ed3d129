rule_files: [../../assets/fleet/alerts.yml]
evaluation_interval: 1m

tests:
  - name: an orphan fires once it lasts, though its first worker exits, and a notebook kernel never does
    interval: 1m
    input_series:
      - series: vramscope_finding_bytes{instance="a", gpu="0", user="user1", pid="7", kind="orphan", severity="problem", certain="false"}
        values: 4294967296x2 stale
      - series: vramscope_finding_bytes{instance="a", gpu="0", user="user1", pid="8", kind="orphan", severity="problem", certain="true"}
        values: _x3 4294967296x5 stale
      - series: vramscope_finding_bytes{instance="b", gpu="0", user="user2", pid="9", kind="orphan", severity="note", certain="false"}
        values: 4294967296x20
    alert_rule_test:
      - {eval_time: 4m, alertname: VramscopeOrphan}
      - eval_time: 5m
        alertname: VramscopeOrphan
        exp_alerts:
          - exp_labels: {instance: a, user: user1, severity: warning}
            exp_annotations:
              summary: 4GiB on a is held by what a dead job left behind.
              description: Run `sudo vramscope doctor` there. `sudo vramscope clean` ends the certain orphans.
      - {eval_time: 10m, alertname: VramscopeOrphan}

  - name: growth fires across gaps and ends with its job, and a distant or brief one never does
    interval: 1m
    input_series:
      - series: vramscope_process_memory_until_full_seconds{instance="a", gpu="0", user="user1", pid="7", part="live"}
        values: 3600x3 stale 3600x7 stale
      - series: vramscope_process_memory_used_bytes{instance="a", gpu="0", user="user1", pid="7"}
        values: 1x12 stale
      - series: vramscope_process_memory_until_full_seconds{instance="b", gpu="0", user="user1", pid="7", part="live"}
        values: 200000x20
      - series: vramscope_process_memory_until_full_seconds{instance="b", gpu="0", user="user1", pid="7", part="other"}
        values: 60x4 stale
      - series: vramscope_process_memory_used_bytes{instance="b", gpu="0", user="user1", pid="7"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 9m, alertname: VramscopeMemoryGrowing}
      - eval_time: 10m
        alertname: VramscopeMemoryGrowing
        exp_alerts:
          - exp_labels: {instance: a, gpu: "0", user: user1, pid: "7", part: live, severity: warning}
            exp_annotations:
              summary: The live memory of 7 runs out of room on GPU 0 of a in about 1h 0m 0s.
              description: Run `vramscope doctor` there, and for live memory `vramscope holders 7`.
      - {eval_time: 13m, alertname: VramscopeMemoryGrowing}

  - name: only a large idle cache fires
    interval: 1m
    input_series:
      - series: vramscope_finding_bytes{instance="a", gpu="0", user="user1", slurm_job="42", pid="7", kind="idle_cache", severity="note"}
        values: 8589934592x40
      - series: vramscope_finding_bytes{instance="a", gpu="0", user="user1", pid="8", kind="idle_cache", severity="note"}
        values: 2147483648x40
    alert_rule_test:
      - {eval_time: 29m, alertname: VramscopeIdleCache}
      - eval_time: 30m
        alertname: VramscopeIdleCache
        exp_alerts:
          - exp_labels: {instance: a, user: user1, slurm_job: "42", pid: "7", severity: info}
            exp_annotations:
              summary: 7 on a is idle and could return up to 8GiB of cache.
              description: If it is attached, `vramscope empty-cache 7` returns that, and the job keeps its tensors.

  - name: a lost GPU and a hung driver fire, and a slow answer does not
    interval: 1m
    input_series:
      - {series: 'vramscope_gpu_up{instance="a", gpu="0"}', values: 1 0 1x10}
      - {series: 'vramscope_gpu_up{instance="a", gpu="1"}', values: 0x10}
      - {series: 'vramscope_up{instance="a"}', values: 1x10}
      - {series: 'vramscope_up{instance="b"}', values: 0x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: VramscopeGpuUnreadable
        exp_alerts:
          - exp_labels: {instance: a, gpu: "1", severity: critical}
            exp_annotations: {summary: GPU 1 of a is lost or hung., description: Look for NVRM and Xid lines in `dmesg`.}
          - exp_labels: {instance: b, severity: critical}
            exp_annotations: {summary: The driver of b is lost or hung., description: Look for NVRM and Xid lines in `dmesg`.}

  - name: an exporter that has exited fires, and another job's target does not
    interval: 1m
    input_series:
      - {series: 'up{instance="a", job="vramscope"}', values: 0x10}
      - {series: 'up{instance="b", job="vramscope"}', values: 1 0 1x10}
      - {series: 'up{instance="c", job="node"}', values: 0x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: VramscopeDown
        exp_alerts:
          - exp_labels: {instance: a, job: vramscope, severity: critical}
            exp_annotations:
              summary: The exporter on a does not answer.
              description: If the machine is up, `journalctl -u vramscope` names the cause, which is usually the driver.

  - name: a death fires at once, and caught errors only if they go on
    interval: 1m
    input_series:
      - series: vramscope_gpu_oom_deaths_total{instance="a", gpu="0"}
        values: 0x4 1x60
      - series: vramscope_gpu_ooms_total{instance="b", gpu="0"}
        values: 0x4 9x60
      - series: vramscope_gpu_ooms_total{instance="c", gpu="1"}
        values: 0+1x64
    alert_rule_test:
      - {eval_time: 4m, alertname: VramscopeOutOfMemory}
      - eval_time: 5m
        alertname: VramscopeOutOfMemory
        exp_alerts:
          - exp_labels: {instance: a, gpu: "0", severity: warning}
            exp_annotations:
              summary: A job on GPU 0 of a has died out of memory, or keeps running out.
              description: &oom Its user gets the cause from `vramscope oom` there. An attached job also prints it as it dies.
      - eval_time: 25m
        alertname: VramscopeOutOfMemory
        exp_alerts:
          - exp_labels: {instance: c, gpu: "1", severity: warning}
            exp_annotations:
              summary: A job on GPU 1 of c has died out of memory, or keeps running out.
              description: *oom
