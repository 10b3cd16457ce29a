# The service on AMD GPUs, with Prometheus and Grafana. Every port is published on loopback only.
#
#   export TILEWIRE_API_KEY=... GRAFANA_PASSWORD=...
#   RENDER_GID=$(stat -c %g /dev/kfd) docker compose up
#
# On other hardware: docker compose -f compose.yaml -f compose.cuda.yaml up (or compose.cpu.yaml)
name: tilewire

services:
  tilewire:
    image: tilewire:rocm
    build:
      context: ..
    environment:
      TILEWIRE_API_KEY: ${TILEWIRE_API_KEY:?choose the key that clients will send}
    ports: ["127.0.0.1:8000:8000"]
    devices: [/dev/kfd, /dev/dri]
    # The devices keep the host's group, which has no name in the image.
    group_add: ["${RENDER_GID:-109}"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      memlock: -1
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose the password for admin in Grafana}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tilewire.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/tilewire.json:/etc/grafana/dashboards/tilewire.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  prometheus:
  grafana:
