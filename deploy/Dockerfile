# The plain install, for `export`, `record` and `relay`. From the repository's root:
#
#     docker build -f deploy/Dockerfile -t vllm-kvevents .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY vllm_kvevents vllm_kvevents
RUN python -m venv /opt/kvevents \
    && /opt/kvevents/bin/pip install --no-cache-dir --constraint constraints.txt '.[export]'

FROM python:3.11-slim
COPY --from=build /opt/kvevents /opt/kvevents
ENV PATH=/opt/kvevents/bin:$PATH
USER 65532:65532
ENTRYPOINT ["vllm-kvevents"]
CMD ["--help"]
