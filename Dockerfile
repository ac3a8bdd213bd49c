FROM python:3.15-slim-bookworm

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY agents agents
COPY envs envs
COPY service/rhostream service/rhostream
RUN pip install --no-cache-dir ".[postgres]"

RUN useradd --uid 10001 rhostream && install -d -o rhostream /data
USER rhostream
WORKDIR /data
# The installation is read-only for this user, so compiled kernels are kept with the data.
ENV RHOSTREAM_DATA=/data NUMBA_CACHE_DIR=/data/compiled PYTHONUNBUFFERED=1
ENTRYPOINT ["rhostream"]
