# The service judges what is wrong, as its page and `rhostream status` show it. These rules only say
# how long a trouble must last. The first expects the scrape job to be called rhostream.
groups:
  - name: rhostream
    rules:
      - alert: RhostreamDown
        expr: up{job="rhostream"} == 0 or absent(up{job="rhostream"})
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Prometheus cannot reach the service.", remedy: "Read its log, and start it."}

      - alert: RhostreamBrokerLost
        expr: max by (agent, remedy) (rhostream_trouble{kind="broker_lost"})
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.agent }} has no connection to the broker.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamStoreFailing
        expr: max by (agent, remedy) (rhostream_trouble{kind="store_failing"})
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.agent }} cannot write to the store.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamAgentSetAside
        expr: max by (agent, remedy) (rhostream_trouble{kind="set_aside"})
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.agent }} cannot run, and was set aside.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamLearnerDiverged
        expr: max by (agent, remedy) (rhostream_trouble{kind="diverged"})
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.agent }} diverged and has stopped learning.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamCannotRelearn
        expr: max by (agent, remedy) (rhostream_trouble{kind="cannot_relearn"})
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.agent }} cannot relearn, and keeps its old settings.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamMessagesRefused
        expr: max by (agent, remedy) (rhostream_trouble{kind="refusing"})
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.agent }} refuses messages.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamTransitionsMissing
        expr: max by (agent, remedy) (rhostream_trouble{kind="missing"})
        labels: {severity: warning}
        annotations: {summary: "Transitions for {{ $labels.agent }} were lost on the way.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamInputUnusable
        expr: max by (agent, remedy) (rhostream_trouble{kind="bad_input"})
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.agent }} has an input that is stale or invalid.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamStepsSkipped
        expr: max by (agent, remedy) (rhostream_trouble{kind="skipping"})
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.agent }} does not learn from its steps.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamStreamStalled
        expr: max by (agent, remedy) (rhostream_trouble{kind="stalled"})
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.agent }} has had no transition for too long.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamLearnerWorse
        expr: max by (agent, remedy) (rhostream_trouble{kind="learner_worse"})
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.agent }} does worse than your rule when it acts.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamRewardFallen
        expr: max by (agent, remedy) (rhostream_trouble{kind="earning_less"})
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.agent }} earns over 10% less than it did.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamSettingsRefused
        expr: max by (agent, remedy) (rhostream_trouble{kind="settings_refused"})
        labels: {severity: warning}
        annotations: {summary: "New settings were refused, and the old ones still hold.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamUnknownAgent
        expr: max by (agent, remedy) (rhostream_trouble{kind="unknown_agent"})
        labels: {severity: warning}
        annotations: {summary: "Messages are sent to an agent that nobody serves.", remedy: "{{ $labels.remedy }}"}

      - alert: RhostreamBrokerDropping
        expr: max by (agent, remedy) (rhostream_trouble{kind="broker_dropping"})
        labels: {severity: warning}
        annotations: {summary: "The broker has dropped messages.", remedy: "{{ $labels.remedy }}"}
