# One image for the learner, the critic and the actors. PyPI's torch brings CUDA along, and runs without a GPU too.
FROM python:3.14.8-slim-trixie

ENV PATH=/opt/vsmm/venv/bin:$PATH
WORKDIR /opt/vsmm/source
COPY requirements.txt .
# memory-gym pins versions of Gymnasium and pygame that MiniGrid cannot use, and works with MiniGrid's.
RUN python -m venv /opt/vsmm/venv \
    && /opt/vsmm/venv/bin/pip install --no-cache-dir -r requirements.txt \
    && /opt/vsmm/venv/bin/pip install --no-cache-dir --no-deps memory-gym==1.0.2
# Requirements of your tasks, separated by spaces: "vizdoom ale-py".
ARG VSMM_PACKAGES=""
RUN if [ -n "$VSMM_PACKAGES" ]; then set -f; pip install --no-cache-dir -c requirements.txt $VSMM_PACKAGES; fi
COPY . .
RUN pip install --no-cache-dir --no-deps .

# Compose may choose any user id, which then has no name and no home of its own.
ENV HOME=/tmp USER=vsmm PYTHONUNBUFFERED=1 OPENBLAS_NUM_THREADS=1
USER 1000:1000
# A task or a part given as module:Name is looked for in the working directory.
WORKDIR /opt/vsmm/tasks
CMD ["vsmm", "--help"]
