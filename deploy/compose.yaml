# A psrpc cluster on one machine. See docs/compose.md.
name: psrpc

x-container: &container
  image: ${PSRPC_IMAGE:-psrpc:local}
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-client-environment: &client-environment
  PSRPC_SCHEDULER: scheduler:7400
  PSRPC_TRANSPORT: ${PSRPC_TRANSPORT:-auto}
  PSRPC_TOKEN_FILE: /run/psrpc/token

x-service-environment: &service-environment
  PSRPC_TOKEN_FILE: /run/psrpc/token
  PSRPC_LISTEN: 0.0.0.0:7400
  PSRPC_METRICS_PORT: "9400"
  PSRPC_LOG_LEVEL: info

x-follower-environment: &follower-environment
  <<: *service-environment
  PSRPC_READ_TOKEN_FILE: /run/psrpc-read/token

x-healthcheck: &healthcheck
  test: [CMD, psrpc, health, "127.0.0.1:7400"]
  interval: 10s
  timeout: 10s
  start_period: 10m

x-etcd: &etcd
  <<: *container
  profiles: [ha]
  image: ${PSRPC_ETCD_IMAGE:-gcr.io/etcd-development/etcd:v3.6.16}
  pull_policy: missing
  environment:
    ETCD_DATA_DIR: /var/lib/etcd/data
    ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
    ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
    ETCD_INITIAL_CLUSTER: etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380,etcd-3=http://etcd-3:2380
    ETCD_AUTO_COMPACTION_RETENTION: 5m  # Otherwise it keeps every change, and fills up.
  healthcheck:
    <<: *healthcheck
    test: [CMD, etcdctl, endpoint, health]
  restart: unless-stopped

services:
  # Makes the tokens, once. It also builds the image for all the others.
  token:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [BASE_IMAGE, PACKAGES]
    entrypoint:
      - sh
      - -ec
      - |
        umask 077
        for file; do test -s "$$file" || python -c "import secrets; print(secrets.token_hex(32))" > "$$file"; done
      - sh
    command: [/run/psrpc/token, /run/psrpc-follower/token, /run/psrpc-read/token]
    network_mode: none
    volumes:
      - token:/run/psrpc
      - follower-token:/run/psrpc-follower
      - read-token:/run/psrpc-read

  scheduler: &scheduler
    <<: *container
    command: [scheduler]
    environment:
      <<: *service-environment
      PSRPC_SERVERS: ${PSRPC_SERVERS:-2}
      PSRPC_REPLICAS: ${PSRPC_REPLICAS:-2}
      PSRPC_STATE_DIR: /state
      PSRPC_ETCD: ${PSRPC_ETCD:-}  # If it is set, any state in that folder moves there.
      PSRPC_CHECKPOINT_DIR: /checkpoints
      PSRPC_CHECKPOINT_EVERY: ${PSRPC_CHECKPOINT_EVERY:-300}
      PSRPC_CHECKPOINT_INCREMENTAL: ${PSRPC_CHECKPOINT_INCREMENTAL:-false}
      PSRPC_RESTORE: latest
    ports:
      - 127.0.0.1:${PSRPC_PORT:-7400}:7400
    volumes:
      - token:/run/psrpc:ro
      - state:/state
      - checkpoints:/checkpoints
    depends_on:
      token: {condition: service_completed_successfully}
      etcd-1: &if-etcd {condition: service_healthy, required: false}
      etcd-2: *if-etcd
      etcd-3: *if-etcd
    healthcheck:
      <<: *healthcheck
      test: [CMD, psrpc, health, "127.0.0.1:7400", --service, psrpc.v1.Scheduler]
    restart: unless-stopped
    stop_grace_period: 10m

  # Two more schedulers, under the same name. Any of the three may lead. Without PSRPC_ETCD they would start clusters
  # of their own, but the lock in the state folder stops them.
  scheduler-ha:
    <<: *scheduler
    profiles: [ha]
    networks:
      default: {aliases: [scheduler]}
    ports: []
    depends_on:
      scheduler: {condition: service_healthy}  # It moves its state to etcd first.
    deploy:
      replicas: 2

  etcd-1:
    <<: *etcd
    command:
      - etcd
      - --name=etcd-1
      - --advertise-client-urls=http://etcd-1:2379
      - --initial-advertise-peer-urls=http://etcd-1:2380
    volumes: ["etcd-1:/var/lib/etcd"]

  etcd-2:
    <<: *etcd
    command:
      - etcd
      - --name=etcd-2
      - --advertise-client-urls=http://etcd-2:2379
      - --initial-advertise-peer-urls=http://etcd-2:2380
    volumes: ["etcd-2:/var/lib/etcd"]

  etcd-3:
    <<: *etcd
    command:
      - etcd
      - --name=etcd-3
      - --advertise-client-urls=http://etcd-3:2379
      - --initial-advertise-peer-urls=http://etcd-3:2380
    volumes: ["etcd-3:/var/lib/etcd"]

  server:
    <<: *container
    command: [server]
    environment:
      <<: [*client-environment, *service-environment]
      PSRPC_TCP_PORT: "7401"
    volumes:
      - token:/run/psrpc:ro
      - checkpoints:/checkpoints
    # Any start order works. This sets the stop order: the last checkpoint needs a scheduler.
    depends_on:
      scheduler: {condition: service_started}
      scheduler-ha: {condition: service_started, required: false}
    healthcheck: &server-healthcheck
      <<: *healthcheck
      test: [CMD, psrpc, health, "127.0.0.1:7400", --service, psrpc.v1.Server]
    deploy:
      replicas: ${PSRPC_SERVERS:-2}
    restart: unless-stopped
    # Time to hand its shards over, or to write its part of the last checkpoint.
    stop_grace_period: 10m

  worker:
    <<: *container
    command: [worker]
    environment:
      <<: [*client-environment, *service-environment]
      PSRPC_DATA_ROOT: /data
    # Shuffling a large sorted file spills to /tmp, so here that is on disk. An unnamed volume would be
    # left behind by every `down`.
    tmpfs: []
    volumes:
      - scratch:/tmp
      - token:/run/psrpc:ro
      - ${PSRPC_DATA:-data}:/data:ro
    depends_on: [server]
    healthcheck: *healthcheck
    deploy:
      replicas: ${PSRPC_WORKERS:-2}
    restart: unless-stopped

  # Any psrpc command, beside a cluster that is up: docker compose run --rm client status
  client: &client
    <<: *container
    profiles: [tools]
    command: [status]
    environment: *client-environment
    volumes:
      - token:/run/psrpc:ro
      - ${PSRPC_DATA:-data}:/data:ro
      - checkpoints:/checkpoints:ro
      - models:/models

  # Brings the cluster up and trains on generated data: docker compose run --rm demo
  demo:
    <<: *client
    command: [demo, --out, /models/demo]
    volumes:
      - token:/run/psrpc:ro
      - ${PSRPC_DATA:-data}:/data  # The workers must see the files that it generates.
      - models:/models
    depends_on:
      server: {condition: service_healthy}
      worker: {condition: service_healthy}

  # The follower is a second cluster. It shares only the checkpoints with the first, and cannot write to them.
  follower:
    <<: *container
    profiles: [serving]
    command: [scheduler]
    environment:
      <<: *follower-environment
      PSRPC_SERVERS: ${PSRPC_FOLLOWER_SERVERS:-2}
      PSRPC_REPLICAS: ${PSRPC_FOLLOWER_REPLICAS:-2}
      PSRPC_STATE_DIR: /state
      PSRPC_FOLLOW: /checkpoints
    networks: [serving]
    ports:
      - 127.0.0.1:${PSRPC_FOLLOWER_PORT:-7410}:7400
    volumes:
      - follower-token:/run/psrpc:ro
      - read-token:/run/psrpc-read:ro
      - follower-state:/state
      - checkpoints:/checkpoints:ro
    depends_on:
      token: {condition: service_completed_successfully}
    healthcheck: *healthcheck
    restart: unless-stopped

  follower-server:
    <<: *container
    profiles: [serving]
    command: [server]
    environment:
      <<: [*client-environment, *follower-environment]
      PSRPC_SCHEDULER: follower:7400
      PSRPC_TCP_PORT: "7401"
    networks: [serving]
    volumes:
      - follower-token:/run/psrpc:ro
      - read-token:/run/psrpc-read:ro
      - checkpoints:/checkpoints:ro
    depends_on: [follower]
    healthcheck: *server-healthcheck
    deploy:
      replicas: ${PSRPC_FOLLOWER_SERVERS:-2}
    restart: unless-stopped
    stop_grace_period: 10m  # Time to hand its shards over.

  # A client of the follower, with only the read token: docker compose run --rm reader status
  reader:
    <<: *container
    profiles: [tools]
    command: [status]
    environment:
      <<: *client-environment
      PSRPC_SCHEDULER: follower:7400
    networks: [serving]
    volumes:
      - read-token:/run/psrpc:ro

networks:
  serving:

volumes:
  token:
  follower-token:
  read-token:
  state:
  etcd-1:
  etcd-2:
  etcd-3:
  follower-state:
  checkpoints:
  data:
  models:
  scratch:
