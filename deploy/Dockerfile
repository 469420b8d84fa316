# From the repository's root:  docker build -f deploy/Dockerfile --target cpu -t sublet:0.2.0 .
# The targets are cpu, gpu and vllm. One image runs every role.
ARG PYTHON=python:3.11-slim-bookworm

FROM ${PYTHON} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
WORKDIR /source
COPY . .
RUN python -m venv /opt/sublet
RUN PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt \
    /opt/sublet/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .
RUN /opt/sublet/bin/pip install --no-cache-dir --constraint constraints.txt /wheels/*.whl

# The wheels of torch and vLLM bring CUDA's libraries, and the node brings the driver.
FROM build AS build-gpu
RUN /opt/sublet/bin/pip install --no-cache-dir --constraint constraints.txt \
    "$(echo /wheels/*.whl)[gpu]"

# vLLM needs other versions of some packages, so it has an environment and a lock of its own.
FROM build AS build-vllm
RUN python -m venv /opt/vllm \
    && /opt/vllm/bin/pip install --no-cache-dir --requirement deploy/vllm-requirements.txt

FROM ${PYTHON} AS base
RUN apt-get update && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home sublet \
    && install -d -o sublet -g sublet -m 700 /var/lib/sublet
ENV PATH=/opt/sublet/bin:$PATH SUBLET_DATA=/var/lib/sublet SUBLET_HOST=0.0.0.0
WORKDIR /var/lib/sublet
EXPOSE 8000
# tini reaps orphans, and signals only its child, which knows the order to stop in.
ENTRYPOINT ["tini", "--", "sublet"]
CMD ["serve"]

# Triton compiles a launcher in C when it first runs a kernel.
FROM base AS base-gpu
RUN apt-get update && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib

FROM base-gpu AS gpu
COPY --from=build-gpu /opt/sublet /opt/sublet
USER 10001:10001

FROM base-gpu AS vllm
COPY --from=build-vllm /opt/sublet /opt/sublet
COPY --from=build-vllm /opt/vllm /opt/vllm
ENV SUBLET_VLLM_COMMAND=/opt/vllm/bin/vllm
USER 10001:10001

FROM base AS cpu
COPY --from=build /opt/sublet /opt/sublet
USER 10001:10001
