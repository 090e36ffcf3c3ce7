# A farm on one host. docs/farm.md has the variables, and how other hosts join it.
#
#   export POSTGRES_PASSWORD=$(openssl rand -hex 24) FINFARM_TOKEN=$(openssl rand -hex 24)
#   docker compose -f docker/compose.yaml --profile amd up -d     # or --profile nvidia
name: finfarm

x-database: &database
  FINFARM_DB: postgresql://finfarm@${DATABASE_HOST:-postgres}/finfarm
  PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}

x-node: &node
  build: {context: .., dockerfile: docker/Dockerfile}
  environment: *database
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    postgres: {condition: service_healthy}

x-worker: &worker
  <<: *node
  stop_grace_period: 1m # a worker lets its task run on for FINFARM_DRAIN_SECONDS, 30 by default
  healthcheck:
    test: [CMD, finfarm, worker, --check]
    interval: 1m
    timeout: 30s
    start_period: 1m

services:
  postgres:
    image: postgres:17
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: finfarm
      POSTGRES_DB: finfarm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    ports: ["${DATABASE_BIND:-127.0.0.1}:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, finfarm]
      interval: 5s
      retries: 12

  api:
    <<: *node
    command: [serve, --no-worker, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *database
      FINFARM_TOKEN: ${FINFARM_TOKEN:?choose a token of 16 characters or more}
      FINFARM_READ_TOKEN: ${FINFARM_READ_TOKEN:-}
    ports: ["${API_BIND:-127.0.0.1}:8000:8000"]

  compile:
    <<: *worker
    command: [worker, --role, compile]
    deploy: {replicas: 2}

  # One such container runs a worker for each of the host's GPUs. Its fixed name keeps Compose from starting
  # a second, which could not see this one's locks on the devices.
  evaluate-amd:
    <<: *worker
    profiles: [amd]
    container_name: finfarm-evaluate-amd
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: {BASE: "${ROCM_IMAGE:-rocm/dev-ubuntu-24.04:7.2.4}"}
    command: [worker, --role, evaluate]
    devices: [/dev/kfd, /dev/dri]
    group_add: [video, "${RENDER_GID:-65534}"] # the host's group for /dev/kfd: stat -c %g /dev/kfd

  evaluate-nvidia:
    <<: *worker
    profiles: [nvidia]
    container_name: finfarm-evaluate-nvidia
    command: [worker, --role, evaluate]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  postgres:
