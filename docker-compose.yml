# `docker compose up`, then open http://127.0.0.1:3000.
# Folders are mounted, not files: an editor that saves by renaming would leave a mounted file as it was.
name: rhostream

x-rhostream: &rhostream
  build: .
  restart: unless-stopped
  environment:
    RHOSTREAM_BROKER: mqtt://mosquitto:1883

x-serving: &serving
  <<: *rhostream
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9180/readyz')"]
    interval: 5s
    start_period: 30s

x-simulating: &simulating
  <<: *rhostream
  depends_on:
    rhostream: {condition: service_healthy}

services:
  mosquitto:
    image: eclipse-mosquitto:2.1.2-alpine
    restart: unless-stopped
    ports: ["127.0.0.1:1883:1883"]
    volumes:
      - ./service/deploy:/mosquitto/config:ro
      - mosquitto:/mosquitto/data
    healthcheck:
      test: [CMD, mosquitto_pub, -h, 127.0.0.1, -t, health, -n]
      interval: 10s

  rhostream:
    <<: *serving
    command: [serve, /etc/rhostream/rhostream.toml, --http, "0.0.0.0:9180", --http-host, rhostream]
    ports: ["127.0.0.1:9180:9180"]
    volumes:
      - ./service/deploy:/etc/rhostream:ro
      - rhostream:/data
    depends_on:
      mosquitto: {condition: service_healthy}

  queue:
    <<: *simulating
    command: [simulate, access-control, --agent, queue, --source, simulator, --rate, "2000"]

  inventory:
    <<: *simulating
    command: [simulate, inventory, --agent, inventory, --source, simulator, --rate, "200"]

  house:
    <<: *simulating
    command: [simulate, house, --on-topics]

  # `docker compose --profile ha up` adds two instances that share their agents through PostgreSQL.
  postgres:
    profiles: [ha]
    image: postgres:17.6-alpine
    restart: unless-stopped
    environment:
      # No port is published, and only the two instances are on its network.
      POSTGRES_HOST_AUTH_METHOD: trust
    networks: [store]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 5s

  rhostream-ha:
    <<: *serving
    profiles: [ha]
    deploy: {replicas: 2}
    command: [serve, /etc/rhostream/rhostream-ha.toml, --http, "0.0.0.0:9180", --data, "postgresql://postgres@postgres/postgres"]
    networks: [default, store]
    volumes: ["./service/deploy:/etc/rhostream:ro"]
    depends_on:
      mosquitto: {condition: service_healthy}
      postgres: {condition: service_healthy}

  battery:
    <<: *simulating
    profiles: [ha]
    command: [simulate, battery, --agent, battery, --source, simulator, --rate, "200"]
    depends_on:
      rhostream-ha: {condition: service_healthy}

  routing:
    <<: *simulating
    profiles: [ha]
    command: [simulate, routing, --agent, routing, --source, simulator, --rate, "200"]
    depends_on:
      rhostream-ha: {condition: service_healthy}

  prometheus:
    image: quay.io/prometheus/prometheus:v3.13.2
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./service/deploy:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 5s

  grafana:
    image: grafana/grafana:13.1.3
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone may look, and there is no administrator to log in as.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/dashboard.json
    volumes:
      - ./service/deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./service/deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./service/rhostream:/etc/grafana/dashboards:ro  # Grafana reads only its dashboard.json
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 60s
    depends_on:
      prometheus: {condition: service_healthy}

volumes:
  mosquitto:
  rhostream:
  postgres:
  prometheus:
  grafana:

networks:
  store: {internal: true}
