# BASE needs python3 (3.11 or later) with venv, and CA certificates.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
# "extras" has Redis, OpenTelemetry and the clouds' credentials; "runtime" leaves them out.
ARG LOCK=extras
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY locks/${LOCK}.txt requirements.txt
RUN python3 -m venv /opt/unbroken \
 && /opt/unbroken/bin/pip install --quiet --require-hashes --requirement requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY proxy proxy
RUN /opt/unbroken/bin/pip install --quiet --no-deps . \
 && /opt/unbroken/bin/pip uninstall --quiet --yes pip

FROM ${BASE}
LABEL org.opencontainers.image.title="unbroken" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/unbroken /opt/unbroken
# The journal is all that the proxy writes. Group 0 is for platforms that choose the user themselves.
RUN install -d -o 10001 -g 0 -m 770 /var/lib/unbroken
VOLUME /var/lib/unbroken
ENV PATH=/opt/unbroken/bin:$PATH \
    XDG_STATE_HOME=/var/lib \
    UNBROKEN_LISTEN=*:8741 \
    UNBROKEN_ADMIN_LISTEN=*:9741
USER 10001:10001
EXPOSE 8741 9741
HEALTHCHECK --interval=15s --timeout=5s --start-period=15s CMD ["python3", "-c", "import http.client, os, socket, sys; port = int(os.environ['UNBROKEN_ADMIN_LISTEN'].split(':')[-1]); c = http.client.HTTPConnection('::1' if socket.socket().connect_ex(('127.0.0.1', port)) else '127.0.0.1', port); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["unbroken"]
CMD ["serve"]
