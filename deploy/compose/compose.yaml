# A whole cluster on one machine. docs/kubernetes.md says how to start it.
name: sublet

x-s3: &s3
  SUBLET_S3_URL: s3://sublet/cluster
  SUBLET_S3_ENDPOINT: http://s3:8333
  AWS_ACCESS_KEY_ID: sublet
  AWS_SECRET_ACCESS_KEY: &s3-password ${S3_PASSWORD:-${MINIO_PASSWORD:?Set S3_PASSWORD in .env}}
  AWS_DEFAULT_REGION: us-east-1

x-shared: &shared
  <<: *s3
  SUBLET_REDIS_URL: redis://:${REDIS_PASSWORD:?Set it in .env}@redis:6379/0
  SUBLET_CLUSTER_TOKEN: ${SUBLET_CLUSTER_TOKEN:?Set it in .env}
  SUBLET_MEMORY: ${SUBLET_MEMORY:-4GiB}
  SUBLET_LOG_FORMAT: json
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

x-control: &control
  <<: *shared
  SUBLET_DATABASE_URL: postgresql://sublet:${POSTGRES_PASSWORD:?Set it in .env}@postgres/sublet
  SUBLET_TLS_AUTHORITY: /authority/tls.crt

x-worker: &worker
  <<: *shared
  SUBLET_WORKER_ADDRESS: 0.0.0.0:9000
  SUBLET_TLS_CERTIFICATE: /tls/tls.crt
  SUBLET_TLS_KEY: /tls/tls.key

x-image: &image
  image: sublet:local
  pull_policy: never

x-role: &role
  <<: *image
  restart: unless-stopped
  stop_grace_period: 140s # above the 120 s of a drain
  read_only: true
  tmpfs: ["/tmp:exec,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    migrate: { condition: service_completed_successfully }
    bucket: { condition: service_completed_successfully }
    certificate: { condition: service_completed_successfully }
    redis: { condition: service_healthy }

x-gateway: &gateway
  <<: *role
  command: [gateway]
  environment:
    <<: *control
    SUBLET_ADMIN_KEY: ${SUBLET_ADMIN_KEY:?Set it in .env}
    SUBLET_METRICS_KEY: ${SUBLET_METRICS_KEY:-}
    SUBLET_PUBLIC_URL: ${SUBLET_PUBLIC_URL:-http://127.0.0.1:8000}
  networks: [front, cluster, database]
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
    interval: 5s
    start_period: 60s

services:
  proxy:
    image: nginx:1.28-alpine
    restart: unless-stopped
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    networks: [front]
    depends_on:
      gateway-1: { condition: service_healthy }
      gateway-2: { condition: service_healthy }

  # Each has a named volume, since its journal of charges must outlive it.
  gateway-1:
    <<: *gateway
    volumes: ["gateway-1:/var/lib/sublet", "authority:/authority:ro"]
  gateway-2:
    <<: *gateway
    volumes: ["gateway-2:/var/lib/sublet", "authority:/authority:ro"]

  worker:
    <<: *role
    command: [worker]
    environment: *worker
    volumes: [/var/lib/sublet, "tls:/tls:ro"]
    networks: [cluster]

  gpu-worker:
    <<: *role
    profiles: [gpu]
    image: sublet:local-gpu
    build: { context: ../.., dockerfile: deploy/Dockerfile, target: gpu }
    command: [worker]
    environment:
      <<: *worker
      SUBLET_DEVICE: cuda
    volumes: [/var/lib/sublet, "tls:/tls:ro"]
    networks: [cluster]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  jobs:
    <<: *role
    command: [jobs]
    environment: *control
    volumes: [/var/lib/sublet, "authority:/authority:ro"]
    networks: [cluster, database]

  migrate:
    <<: *image
    build: { context: ../.., dockerfile: deploy/Dockerfile, target: cpu }
    command: [migrate]
    environment: *control
    networks: [database]
    depends_on:
      postgres: { condition: service_healthy }

  bucket:
    <<: *image
    entrypoint: [python, /bucket.py, /minio, "http://minio:9000"]
    environment: *s3
    volumes: ["./bucket.py:/bucket.py:ro", "minio:/minio:ro"]
    networks: [cluster]
    depends_on:
      s3: { condition: service_healthy }
      minio: { condition: service_healthy, required: false }

  # It signs itself. Only workers mount its key.
  certificate:
    <<: *image
    user: root
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        test -s /tls/tls.crt || openssl req -x509 -newkey rsa:2048 -nodes -days 3650 \
          -subj /CN=sublet-worker -addext subjectAltName=DNS:sublet-worker \
          -keyout /tls/tls.key -out /tls/tls.crt
        chown 10001 /tls/tls.key
        cp /tls/tls.crt /authority/tls.crt
    volumes: ["tls:/tls", "authority:/authority"]

  postgres:
    image: postgres:15
    restart: unless-stopped
    command: [-c, max_connections=300]
    environment:
      POSTGRES_USER: sublet
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, sublet]
      interval: 2s
      start_period: 60s

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    networks: [cluster]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      start_period: 60s

  # Its master, volume server and filer check no keys, so they listen on loopback alone.
  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    stop_grace_period: 60s
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0 # as many as the disk holds
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: sublet
      AWS_SECRET_ACCESS_KEY: *s3-password
      WEED_MASTER_VOLUME_GROWTH_COPY_1: "1" # seven at a time would stall the first writes
    volumes: ["s3:/data"]
    networks: [cluster]
    healthcheck:
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      start_period: 60s

  # For `bucket` to copy from, once. The image is the one that the earlier release left here.
  minio:
    profiles: [from-minio]
    image: ${MINIO_IMAGE:-minio/minio}
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: sublet
      MINIO_ROOT_PASSWORD: *s3-password
      MINIO_UPDATE: "off"
    volumes: ["minio:/data"]
    networks: [cluster]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      start_period: 60s

networks:
  front:
  cluster:
  database: { internal: true }

volumes:
  authority:
  gateway-1:
  gateway-2:
  minio:
  postgres:
  s3:
  tls:
