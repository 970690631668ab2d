# From this folder: docker compose up --build
name: unbroken

services:
  unbroken:
    build: ../..
    environment:
      # The name that other services use for it.
      UNBROKEN_ALLOWED_HOSTS: unbroken
    ports: ["127.0.0.1:8741:8741"]
    volumes: ["journal:/var/lib/unbroken"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Compose would otherwise kill running streams after 10 s.
    stop_grace_period: 10m30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    depends_on:
      unbroken: {condition: service_healthy}
    restart: unless-stopped

volumes:
  journal:
