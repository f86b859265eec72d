# From the repository's root:  docker build -f docker/Dockerfile --target cpu -t headrace-cpu .
# Targets: replay and actor (no torch), cpu, cuda and tensorboard. See docs/deployment.md.

# Debian 12, or an image built on it. Its Python 3.11 is the last that the `procgen` module has.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS common
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && python3 -m venv /opt/headrace \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp headrace \
    && install -d -o headrace -g headrace /runs /snapshots /tokens/learner /tokens/actor
# The root file system is read-only, so caches go to /tmp.
ENV PATH=/opt/headrace/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin \
    HOME=/tmp PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY docker/ready.py docker/make-tokens.py /usr/local/bin/
# tini passes signals on, and reaps the subprocesses of environments.
ENTRYPOINT ["tini", "--", "headrace"]

FROM common AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM common AS replay
COPY --from=wheel /wheel /wheel
RUN pip install /wheel/*.whl
USER 10001:10001
CMD ["replay", "--listen=0.0.0.0:50051"]

FROM common AS tensorboard
# TensorBoard imports pkg_resources, which later releases of setuptools lack.
RUN pip install tensorboard "setuptools<81"
USER 10001:10001
ENTRYPOINT ["tini", "--", "tensorboard"]
CMD ["--logdir=/runs", "--host=0.0.0.0"]

FROM common AS environments
# Procgen links against these.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgl1 libglib2.0-0 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
COPY constraints.txt /opt/headrace/
CMD ["--help"]

# For actors under central inference.
FROM environments AS actor
ARG ACTOR_EXTRAS=actor,procgen
COPY --from=wheel /wheel /wheel
RUN pip install -c /opt/headrace/constraints.txt "$(echo /wheel/*.whl)[$ACTOR_EXTRAS]"
USER 10001:10001

# In both targets below, torch comes before the wheel so that a change of code does not fetch it.

FROM environments AS cuda
# pip's default build of torch brings its own CUDA libraries; the runtime adds the driver.
ARG TORCH=torch
ARG TORCH_INDEX=
RUN pip install -c /opt/headrace/constraints.txt ${TORCH_INDEX:+--index-url $TORCH_INDEX} "$TORCH"
ARG EXTRAS=train,procgen,s3
COPY --from=wheel /wheel /wheel
RUN pip install -c /opt/headrace/constraints.txt "$(echo /wheel/*.whl)[$EXTRAS]"
# `utility` is NVML.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001:10001

FROM environments AS cpu
# pip's default build adds gigabytes of CUDA libraries. uv knows where the CPU builds are.
ARG TORCH=torch
ARG TORCH_INDEX=
RUN if [ -n "$TORCH_INDEX" ]; then \
        pip install -c /opt/headrace/constraints.txt --index-url "$TORCH_INDEX" "$TORCH"; \
    else \
        pip install uv \
        && UV_NATIVE_TLS=1 uv pip install --python /opt/headrace/bin/python --torch-backend cpu \
            --no-deps --no-cache --compile-bytecode -c /opt/headrace/constraints.txt "$TORCH" \
        && pip uninstall -y uv; \
    fi
ARG EXTRAS=train,procgen,s3
COPY --from=wheel /wheel /wheel
RUN pip install -c /opt/headrace/constraints.txt "$(echo /wheel/*.whl)[$EXTRAS]"
USER 10001:10001
