# Two stacks, each with TensorBoard at http://127.0.0.1:6006. docs/deploy.md has more commands.
#
#   docker compose -f docker/compose.yaml --profile allreduce up --build
#   make docker/secrets/token && docker compose -f docker/compose.yaml --profile server up --build
#
# Environment variables change them:
#
#   JOB                       the settings of easgd.train
#   RUN                       names the job's folders in the volume `runs`; a new job needs a new name
#   DATA                      an absolute path, which trainers see as /data; user 10001 must be able to read it
#   NODES, WORKERS_PER_NODE   of the all-reduce; for three nodes, set NODES=3 and add --scale node=2
#   ISLAND, ISLAND_RANKS      of the service `island`; for the all-reduce, put easgd.island in JOB instead
#   THREADS                   of each worker
#   TENSORBOARD_PORT          the only port that is published
#   BASE_IMAGE                any image with `python` 3.11 or later, and `venv`
#   EXTRAS                    add `hf` for Hugging Face models
name: easgd

x-service: &service
  image: ${IMAGE:-easgd}
  pull_policy: never # the tensorboard service, which both stacks have, builds it
  init: true
  restart: on-failure:5 # a finished job exits with 0, and stays down
  stop_grace_period: 45s # torchrun gives its workers 30 s to save
  volumes:
    - runs:/runs

x-trainer: &trainer
  <<: *service
  shm_size: 2gb # NCCL's buffers outgrow the default of 64 MB
  volumes:
    - runs:/runs
    - ${DATA:-data}:/data:ro

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 120s

x-node: &node
  <<: *trainer
  profiles: [allreduce]
  environment:
    OMP_NUM_THREADS: ${THREADS:-1}
    TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1 # or a node that comes back never learns rank 0's address
  command: >
    torchrun --nnodes ${NODES:-2} --nproc-per-node ${WORKERS_PER_NODE:-1} --max-restarts 10
    --rdzv-backend c10d --rdzv-endpoint rendezvous:29400 --rdzv-conf last_call_timeout=5
    -m easgd.train run.dir=/runs/${RUN:-job}-allreduce ${JOB:-+experiment=lstm}

services:
  # The first node also holds the rendezvous.
  rendezvous:
    <<: *node
    hostname: rendezvous
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 29400), 3)"]

  node:
    <<: *node
    depends_on:
      rendezvous:
        condition: service_healthy

  center:
    <<: *service
    profiles: [server]
    command: python -m easgd.center --listen 0.0.0.0:29600 --dir /runs/${RUN:-job}-center --linger 30
    environment:
      EASGD_TOKEN_FILE: /run/secrets/token
    secrets: [token]
    healthcheck:
      <<: *health
      test: [CMD, easgd, status, "127.0.0.1:29600", --timeout, "3"]

  # It listens on no port, and exits when a wait passes its deadline. So it needs no health check.
  worker: &worker
    <<: *trainer
    profiles: [server]
    command: >
      python -m easgd.train exchange=server exchange.address=center:29600
      run.dir=/runs/${RUN:-job}-workers ${JOB:-+experiment=lstm}
    environment:
      OMP_NUM_THREADS: ${THREADS:-1}
      EASGD_TOKEN_FILE: /run/secrets/token
    secrets: [token]
    deploy:
      replicas: 2
    depends_on: [center]

  # One worker of several ranks. Start it with --scale island=1.
  island:
    <<: *worker
    command: >
      torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node ${ISLAND_RANKS:-2} --max-restarts 10
      -m easgd.train easgd.island=${ISLAND:-ddp} exchange=server exchange.address=center:29600
      run.dir=/runs/${RUN:-job}-islands ${JOB:-+experiment=lstm}
    deploy:
      replicas: 0

  tensorboard:
    <<: *service
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
        EXTRAS: ${EXTRAS:-tables}
    command: python -m easgd.dashboard /runs --host 0.0.0.0
    restart: unless-stopped
    stop_grace_period: 5s
    ports:
      - 127.0.0.1:${TENSORBOARD_PORT:-6006}:6006
    volumes:
      - runs:/runs:ro
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:6006/data/runs', timeout=4)"]

secrets:
  token:
    file: secrets/token

volumes:
  runs:
  data:
