# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="rhostream", instance="one"}', values: "1x5 0x10"}
    alert_rule_test:
      - {alertname: RhostreamDown, eval_time: 5m, exp_alerts: []}
      - alertname: RhostreamDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: rhostream, instance: one}
            exp_annotations: {summary: "Prometheus cannot reach the service.", remedy: "Read its log, and start it."}

  # A trouble that passes soon wakes nobody, and one that lasts comes with its remedy.
  - interval: 1m
    input_series:
      - {series: 'rhostream_trouble{agent="learns", kind="learner_worse", remedy="Wait."}', values: "1x40 stale"}
      - {series: 'rhostream_trouble{agent="worse", kind="learner_worse", remedy="Wait."}', values: "1x90"}
    alert_rule_test:
      - {alertname: RhostreamLearnerWorse, eval_time: 50m, exp_alerts: []}
      - alertname: RhostreamLearnerWorse
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, agent: worse, remedy: Wait.}
            exp_annotations: {summary: "worse does worse than your rule when it acts.", remedy: Wait.}

  # It moves to another instance, and stays one alert.
  - interval: 1m
    input_series:
      - {series: 'rhostream_trouble{agent="a", kind="bad_input", remedy="Look.", instance="one"}', values: "1x6 stale"}
      - {series: 'rhostream_trouble{agent="a", kind="bad_input", remedy="Look.", instance="two"}', values: "_x6 1x10"}
    alert_rule_test:
      - alertname: RhostreamInputUnusable
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, agent: a, remedy: Look.}
            exp_annotations: {summary: "a has an input that is stale or invalid.", remedy: Look.}
