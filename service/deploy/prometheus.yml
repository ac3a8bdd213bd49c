global:
  scrape_interval: 2s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rhostream
    static_configs:
      - targets: ["rhostream:9180"]
    # The instances of Compose's `ha` profile; without it, the name has no address.
    dns_sd_configs:
      - names: [rhostream-ha.]
        type: A
        port: 9180
        refresh_interval: 10s
