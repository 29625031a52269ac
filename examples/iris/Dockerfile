# Batchyard's image with one more package:  docker build -t batchyard-sklearn:0.1.0 examples/iris
ARG BATCHYARD_IMAGE=batchyard:0.1.0
FROM ${BATCHYARD_IMAGE}
USER root
RUN /opt/batchyard/bin/pip install --quiet --no-cache-dir scikit-learn
USER 10001:10001
