# docker build -t aserve:0.1.0 .
# docker run --gpus all --shm-size 8g -p 8000:8000 -e ASERVE_API_KEY -v aserve:/cache aserve:0.1.0 MODEL
FROM python:3.12-slim

# Triton compiles its launchers with gcc. tini reaps the processes that a killed rank leaves.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*

# torch's wheel brings the CUDA libraries, and the container runtime mounts the driver.
# This release of it has the Triton that Hopper's kernels need.
COPY pyproject.toml README.md /src/
COPY aserve /src/aserve
RUN pip install --no-cache-dir torch==2.11.0 /src \
    && useradd --uid 1000 --create-home aserve \
    && install -d -o aserve /cache

USER 1000
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["tini", "--", "aserve", "serve", "--host", "0.0.0.0"]
