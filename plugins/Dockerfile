# surehand's built-in server, for the CPU. Build it from the root of a clone:
#   docker build -f plugins/Dockerfile -t REGISTRY/surehand:cpu .
FROM python:3.11-slim

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/surehand/bin:$PATH
WORKDIR /src

# torch gets its own layer, which stays cached when the code changes. torch's index may lack the
# pinned versions of its dependencies, so the next step installs those.
COPY constraints.txt ./
RUN python -m venv /opt/surehand \
    && pip install --no-cache-dir --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch

# The extras of pyproject.toml that your models need, separated by commas.
ARG EXTRAS=transformers
COPY pyproject.toml README.md LICENSE ./
COPY src src
# Classic archives need TorchServe's Python package, but not its Java front end. Removed in a later
# step, the jar would still be in this layer.
RUN pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && rm /opt/surehand/lib/python3.*/site-packages/ts/frontend/model-server.jar

# A cluster may run the image under any user id, with no home folder or name. Libraries need both.
ENV HOME=/tmp USER=surehand
USER 10001:10001
WORKDIR /tmp
EXPOSE 8080 8081
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
    com.amazonaws.sagemaker.capabilities.multi-models=true
# This runs `surehand serve`, and follows the command and variables of SageMaker and Vertex AI.
ENTRYPOINT ["python", "-P", "-m", "surehand.cli.container", "--host=0.0.0.0"]
CMD ["/mnt/models", "--host=0.0.0.0", "--port=8080", "--grpc-port=8081"]
