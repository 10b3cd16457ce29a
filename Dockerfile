# docker build -t tilewire:rocm .
# docker build -t tilewire:cuda --build-arg DEVICE=cuda .
# docker build -t tilewire:cpu --build-arg DEVICE=cpu .
#
# PyTorch's wheels bring the ROCm or CUDA runtime, so the image needs neither vendor's toolkit, nor its compilers.

ARG DEVICE
ARG BASE_IMAGE=docker.io/library/python:3.14-slim-trixie
ARG ROCM_IMAGE=docker.io/rocm/dev-ubuntu-24.04:7.2.4

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/venv/bin:$PATH \
    TILEWIRE_PACK_DIR=/opt/tilewire/packs


# Per-device stages. Each sets TILEWIRE_DEVICE, so a container that cannot access its GPU exits with an error.

FROM ${ROCM_IMAGE} AS rocm-release

FROM base AS for-rocm
ARG TORCH_INDEX=https://download.pytorch.org/whl/rocm7.14
ARG TARGETS="gfx90a gfx942 gfx950 gfx1100 gfx1201"
ENV TILEWIRE_DEVICE=rocm BUILD_TORCH_INDEX=${TORCH_INDEX} BUILD_TARGETS=${TARGETS}
# torch links libatomic. amdsmi, which reads the GPU's utilization and power, opens libdrm.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libatomic1 libdrm-amdgpu1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=rocm-release /opt/rocm/share/amd_smi/amdsmi /opt/rocm/share/amd_smi/amdsmi
COPY --from=rocm-release /opt/rocm/lib/libamd_smi.so /opt/rocm/lib/libamd_smi.so
RUN PYTHONPATH=/opt/rocm/share/amd_smi python3 -c "import amdsmi"

FROM base AS for-cuda
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu132
ARG TARGETS="sm_80 sm_90"
ENV TILEWIRE_DEVICE=cuda BUILD_TORCH_INDEX=${TORCH_INDEX} BUILD_TARGETS=${TARGETS} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS for-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV TILEWIRE_DEVICE=cpu BUILD_TORCH_INDEX=${TORCH_INDEX} BUILD_TARGETS=""

# hadolint ignore=DL3006
FROM for-${DEVICE:-rocm} AS device


FROM device AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# hadolint ignore=DL3013
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --index-url "$BUILD_TORCH_INDEX" "torch>=2.15"
COPY . /source
# A GPU build of torch brings a Triton of its own, which nothing here uses.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir /source \
    && pip uninstall -y triton triton-rocm \
    && python -c "import torch"
# hadolint ignore=SC2046,SC2086
RUN mkdir -p "$TILEWIRE_PACK_DIR" \
    && if [ -n "$BUILD_TARGETS" ]; then \
        version=$(python -c "from tilewire_kernels.pack.store import TRITON_VERSION; print(TRITON_VERSION)") \
        && pip install --no-cache-dir --no-compile --target /compiler "triton==$version" \
        && PYTHONPATH=/compiler tilewire build $(printf -- '--target %s ' $BUILD_TARGETS); \
    fi


FROM device
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp tilewire
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/tilewire /opt/tilewire
COPY deploy/healthcheck.py /opt/tilewire/
ENV TILEWIRE_HOST=0.0.0.0 TILEWIRE_PORT=8000
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s CMD ["python", "/opt/tilewire/healthcheck.py"]
ENTRYPOINT ["tilewire"]
CMD ["serve"]
