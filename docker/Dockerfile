# One image for the CPU and for CUDA. Build it from the top of the checkout:
#
#   docker build -f docker/Dockerfile -t easgd .
#   docker build -f docker/Dockerfile -t easgd:cuda --build-arg TORCH_INDEX= --build-arg "PACKAGES=gcc libc6-dev" .
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
# If empty, torch comes from PyPI, whose Linux build brings the CUDA libraries with it.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=tables
ENV PATH=/opt/easgd/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /build
# Dependencies come first, so that a change to the source does not install them again.
# If docker/wheels/ has any wheels, they are the only source.
COPY pyproject.toml requirements.txt docker/wheel[s] ./
RUN python -m venv --system-site-packages /opt/easgd \
 && python -c "import sys, tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print('hatchling', *p['dependencies'], *(d for e in sys.argv[1].replace(',', ' ').split() for d in p['optional-dependencies'][e]), sep='\n')" \
    "${EXTRAS}" > wanted.txt \
 && if ls ./*.whl > /dev/null 2>&1; then index="--no-index --find-links ."; \
    else index="${TORCH_INDEX:+--extra-index-url ${TORCH_INDEX}}"; fi \
 && pip install ${index} --constraint requirements.txt --requirement wanted.txt

FROM ${BASE_IMAGE}
# Debian packages. On a GPU, Triton needs a C compiler, and torch.compile needs Triton.
ARG PACKAGES=
RUN if [ -n "${PACKAGES}" ]; then apt-get update && apt-get install --yes --no-install-recommends ${PACKAGES} \
 && rm -rf /var/lib/apt/lists/*; fi
ENV PATH=/opt/easgd/bin:$PATH XDG_CACHE_HOME=/runs/.cache
COPY --from=build /opt/easgd /opt/easgd
COPY pyproject.toml README.md /tmp/easgd/
COPY configs /tmp/easgd/configs
COPY src /tmp/easgd/src
RUN pip install --no-cache-dir --no-deps --no-build-isolation /tmp/easgd \
 && useradd --create-home --uid 10001 easgd \
 && install --directory --owner easgd /runs
USER easgd
WORKDIR /runs
CMD ["torchrun", "--standalone", "--nproc-per-node", "2", "-m", "easgd.train", "+experiment=lstm"]
