# Gives the trainers GPUs, and builds the image with CUDA. It needs the NVIDIA Container Toolkit, and driver 580 or
# later, since its torch is built for CUDA 13.
#
#   docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml --profile allreduce up --build
x-image: &image
  image: ${IMAGE:-easgd:cuda}

# A trainer that cannot use its GPU stops with an error. Under backend=auto it would go on, on the CPU.
x-node: &node
  <<: *image
  command: >
    torchrun --nnodes ${NODES:-2} --nproc-per-node ${WORKERS_PER_NODE:-1} --max-restarts 10
    --rdzv-backend c10d --rdzv-endpoint rendezvous:29400 --rdzv-conf last_call_timeout=5
    -m easgd.train backend=cuda run.dir=/runs/${RUN:-job}-allreduce ${JOB:-+experiment=lstm}
  ulimits:
    memlock: -1

services:
  # NCCL refuses two ranks on one GPU, so each node has its own.
  rendezvous:
    <<: *node
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${FIRST_GPU:-0}"]}]
  node:
    <<: *node
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${SECOND_GPU:-1}"]}]
  # Replicas of one service get the same device, which a center's workers can share.
  worker:
    <<: *image
    command: >
      python -m easgd.train backend=cuda exchange=server exchange.address=center:29600
      run.dir=/runs/${RUN:-job}-workers ${JOB:-+experiment=lstm}
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${FIRST_GPU:-0}"]}]
  island:
    <<: *image
    command: >
      torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node ${ISLAND_RANKS:-gpu} --max-restarts 10
      -m easgd.train backend=cuda easgd.island=${ISLAND:-ddp} exchange=server exchange.address=center:29600
      run.dir=/runs/${RUN:-job}-islands ${JOB:-+experiment=lstm}
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], count: all}]
  center: *image
  tensorboard:
    <<: *image
    build:
      args:
        TORCH_INDEX: ""
        PACKAGES: gcc libc6-dev
