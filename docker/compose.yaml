# serrate's demo under some traffic, with Prometheus and Grafana:  docker compose -f docker/compose.yaml up --build
# Grafana asks for no login, so the ports are open to this machine alone.
name: serrate

services:
  serrate:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        DEVICE: cpu
        TORCH_INDEX: ${TORCH_INDEX:-}
    command: [--demo-feed, --feature-metrics, --grpc-port, "8001"]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes: ["cache:/cache"]
    restart: unless-stopped

  traffic:
    image: python:3.11.13-slim-bookworm
    command: [python, /traffic.py, "http://serrate:8000"]
    user: nobody
    init: true
    volumes: ["./traffic.py:/traffic.py:ro"]
    depends_on:
      serrate:
        condition: service_healthy

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/serrate.json
    volumes:
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

volumes:
  cache:
