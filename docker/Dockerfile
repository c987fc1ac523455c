# From the repository's root:  docker build -f docker/Dockerfile -t serrate .
# docs/guides/deployment.md explains the arguments.
ARG BASE=debian:12.11-slim
ARG DEVICE=cuda

FROM ${BASE} AS system
# AOTInductor and Triton build code after a model loads, so the compiler and the headers stay in the image.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*

FROM system AS build
ARG DEVICE
ARG TORCH_INDEX
ENV PATH=/opt/serrate/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY constraints.txt ./
# torch's wheels bring CUDA's libraries, but not all the headers that AOTInductor's wrapper includes.
RUN python3 -m venv /opt/serrate \
    && pip install --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch \
    && if [ "$DEVICE" = cuda ]; then \
        pip install nvidia-cuda-cccl==13.0.85 nvidia-cuda-crt==13.0.88; \
    fi
COPY LICENSE README.md pyproject.toml setup.py ./
COPY service service
# pip would go on without the extension if it failed to build.
RUN pip install --constraint constraints.txt '.[arrow,grpc,otel,storage]' && python -c 'import serrate._native'

FROM system AS cpu

FROM system AS cuda
# GKE mounts the driver at /usr/local/nvidia, and runs no ldconfig. The loader and Triton look for libcuda in
# LD_LIBRARY_PATH, and AOTInductor's linker in LIBRARY_PATH.
ENV CUDA_HOME=/opt/serrate/lib/python3.11/site-packages/nvidia/cu13 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

FROM ${DEVICE}
# Group 0 may write the cache too, since that is the group of a container started with `--user UID`.
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home serrate \
    && install -d /models \
    && install -d -o serrate -g 0 -m 775 /cache
COPY --from=build /opt/serrate /opt/serrate
COPY --chmod=755 docker/entrypoint.sh docker/healthcheck.py /opt/serrate/bin/
# The drain has to end within the ten seconds that `docker stop` allows.
ENV PATH=/opt/serrate/bin:$PATH \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    TRITON_CACHE_DIR=/cache/triton \
    SERRATE_MODEL=/models \
    SERRATE_HOST=0.0.0.0 \
    SERRATE_LOG_FORMAT=json \
    SERRATE_DRAIN_SECONDS=7
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /cache
# The second is for `--grpc-port 8001`.
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=10s --start-period=5m CMD ["healthcheck.py", "1"]
# tini passes signals on, and reaps what a killed worker leaves behind.
ENTRYPOINT ["tini", "-s", "--", "entrypoint.sh"]
