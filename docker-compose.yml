# The whole system on one workstation: `docker compose up`. docs/deployment.md explains the VSMM_ variables.
name: vsmm

x-service: &service
  restart: on-failure:10
  logging:
    driver: json-file
    options: { max-size: 10m, max-file: "3" }
  security_opt: ["no-new-privileges:true"]

x-vsmm: &vsmm
  <<: *service
  image: vsmm:local
  pull_policy: never # `init` builds it
  user: &user "${VSMM_UID:-1000}:${VSMM_GID:-1000}"
  init: true

x-health: &health
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 60s

x-after-init: &after-init
  init: { condition: service_completed_successfully }

services:
  init:
    image: vsmm:local
    pull_policy: never # built if missing: a new image at each `up` could replace a learner at work
    build: { context: ., dockerfile: deploy/Dockerfile, args: { VSMM_PACKAGES: "${VSMM_PACKAGES:-}" } }
    # Without the carriage returns of a copy that came by way of Windows.
    command: [sh, -c, 'tr -d "\r" </deploy/init.sh >/tmp/init.sh && exec sh /tmp/init.sh']
    user: "0:0"
    network_mode: none
    restart: "no"
    environment:
      OWNER: *user
      RUN: ${VSMM_RUN:-compose}
    volumes:
      - ./deploy:/deploy:ro
      - ./runs:/runs
      - service-key:/volumes/service-key
      - actor-key:/volumes/actor-key
      - redis-password:/volumes/redis-password
      - redis-data:/volumes/redis-data
      - prometheus-data:/volumes/prometheus-data

  learner:
    <<: *vsmm
    command: >-
      vsmm learner --listen tcp://0.0.0.0:5555 --critic tcp://critic:5556 --key-file /keys/key --metrics-port 9400
      --run-dir /runs/${VSMM_RUN:-compose} ${VSMM_ARGS---stop-at 0.95}
    ports: ["${VSMM_ACTORS_BIND:-127.0.0.1}:5555:5555"]
    volumes: [./runs:/runs, service-key:/keys:ro, &modules "${VSMM_MODULES:-./examples}:/opt/vsmm/tasks:ro"]
    stop_grace_period: 2m # to finish the batch and write a checkpoint
    depends_on:
      <<: *after-init
      critic: { condition: service_started } # and so it is stopped after the learner, whose checkpoint needs it
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9400/metrics')"]

  critic:
    <<: *vsmm
    # The password goes from its file to the process's environment, and is on no command line.
    command:
      - sh
      - -c
      - >-
        VSMM_REDIS="redis://:$$(cat /redis/password)@redis:6379"
        exec vsmm critic --listen tcp://0.0.0.0:5556 --key-file /keys/key --metrics-port 9401
    volumes: [service-key:/keys:ro, redis-password:/redis:ro, *modules]
    depends_on:
      <<: *after-init
      redis: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9401/metrics')"]

  actor:
    <<: *vsmm
    command: vsmm actor --learner tcp://learner:5555 --key-file /keys/key.actor
    scale: 2
    volumes: [actor-key:/keys:ro, *modules]
    depends_on:
      <<: *after-init
      learner: { condition: service_started }
    healthcheck:
      <<: *health
      test: [CMD, grep, -qs, ":15B3 01 ", /proc/net/tcp, /proc/net/tcp6] # an established connection to port 5555

  redis:
    <<: *service
    image: redis:7.4.2-alpine
    entrypoint: redis-server # the image's own turns user 0 into one who cannot read redis.conf
    command: /redis/redis.conf --dir /data --appendonly yes
    user: *user
    volumes: [redis-password:/redis:ro, redis-data:/data:nocopy]
    depends_on: *after-init
    healthcheck:
      <<: *health
      interval: 2s
      test: [CMD-SHELL, 'REDISCLI_AUTH="$$(cat /redis/password)" redis-cli ping | grep -q PONG']

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command: --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    user: *user
    ports: ["${VSMM_DASHBOARDS_BIND:-127.0.0.1}:9090:9090"]
    volumes: [./deploy/prometheus:/etc/prometheus:ro, prometheus-data:/prometheus:nocopy]
    depends_on: *after-init
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:12.1.1
    user: "472" # the image's own
    environment:
      # Anyone who reaches the port may look, and there is no account with which to change anything.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/vsmm.json
    ports: ["${VSMM_DASHBOARDS_BIND:-127.0.0.1}:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/var/lib/grafana/dashboards:ro
    depends_on:
      prometheus: { condition: service_started }
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  service-key:
  actor-key:
  redis-password:
  redis-data:
  prometheus-data:
