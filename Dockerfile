FROM python:3.14-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /app
COPY pyproject.toml README.md ./
COPY router router
RUN pip install .

FROM base AS loadtests
RUN pip install '.[loadtests]'
COPY loadtests loadtests
USER nobody
ENTRYPOINT ["locust", "--locustfile", "loadtests/locustfile.py"]

FROM base AS router
USER nobody
EXPOSE 8080 9080
ENTRYPOINT ["prefix-router"]
CMD ["serve", "--config", "/etc/prefix-router/router.yaml"]
