# The same on every GPU:  docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
services:
  serrate:
    build:
      args:
        DEVICE: cuda
        TORCH_INDEX: ""
    environment:
      SERRATE_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
