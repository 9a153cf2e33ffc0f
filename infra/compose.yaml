# A Ray cluster, MLflow on PostgreSQL, and an S3 store. docs/cluster.md says how to use it.
name: recombo

x-s3: &s3
  AWS_ACCESS_KEY_ID: recombo
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?choose a secret for the S3 store}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

# `bucket` builds the image. Several builds of one tag would race.
x-recombo: &recombo
  image: recombo
  pull_policy: never
  init: true

x-ray: &ray
  <<: *recombo
  shm_size: 2gb
  environment:
    <<: *s3
    MLFLOW_TRACKING_URI: http://mlflow:5000
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose a token for Ray}

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 3s
      retries: 20

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 gateway asks for the secret, so only it listens beyond the container.
    command: server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.ip.bind=0.0.0.0 -volume.max=0 -master.volumeSizeLimitMB=1024
    environment: *s3
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    <<: *recombo
    build: {context: .., dockerfile: infra/Dockerfile}
    pull_policy: build
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('recombo', exist_ok=True)"]
    environment: *s3
    depends_on: [s3]
    restart: on-failure:20

  mlflow:
    <<: *recombo
    command: >-
      mlflow server --host 0.0.0.0 --port 5000
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow
      --artifacts-destination s3://recombo/mlflow
    environment:
      <<: *s3
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:5000/health"]
      interval: 3s
      retries: 40

  ray-head:
    <<: *ray
    command: ray start --block --head --port 6379 --num-cpus 0 --dashboard-host 0.0.0.0
    ports: ["127.0.0.1:8265:8265"]
    # Only the head has the studies. Workers get splits and checkpoints from the S3 store.
    volumes: ["studies:/studies"]
    depends_on:
      mlflow: {condition: service_healthy}

  ray-worker:
    <<: *ray
    command: ray start --block --address ray-head:6379
    depends_on: [ray-head]
    restart: on-failure
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "2"}

volumes:
  postgres:
  s3:
  studies:
