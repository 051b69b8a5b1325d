# CUDA, uv, sshd and rsync, with a user who has your ids on the target. Build it with:
#   gpuhop image build --on TARGET --tag REGISTRY/YOU/NAME:TAG
# Your code is not in it: gpuhop sends that with each job.

# The target's driver must support this CUDA. `runtime` in place of `devel` is smaller, and has no nvcc.
ARG BASE=docker.io/nvidia/cuda:12.8.1-cudnn-devel-ubuntu24.04
ARG UV=ghcr.io/astral-sh/uv:0.8

FROM ${UV} AS uv
FROM ${BASE}
USER root

# python3 is for gpuhop's runner. The host keys go, or all who pull the image would share them.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates curl git less openssh-client openssh-server openssh-sftp-server \
        procps python3 python3-dev python3-venv rsync \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && mkdir -p /run/sshd

COPY --from=uv /uv /uvx /usr/local/bin/
# uv's cache is often on another disk than the project, where it cannot make links.
ENV LANG=C.UTF-8 UV_LINK_MODE=copy

# Add your own packages here, so that these layers are shared by the images for all targets.

# The base may have these ids already: Ubuntu has a user 1000, and a group 20. The user gives way, and the group
# is used. The password is `*`, since sshd refuses even a key for useradd's `!`. No useradd also means no
# /var/log/lastlog, which a large UID would swell to gigabytes.
ARG UID=1000
ARG GID=1000
RUN set -eu; \
    grep -q "^[^:]*:[^:]*:${GID}:" /etc/group || echo "group${GID}:x:${GID}:" >>/etc/group; \
    if [ "${UID}" != 0 ]; then \
        sed -i -e "/^[^:]*:[^:]*:${UID}:/d" -e '/^user:/d' /etc/passwd; \
        echo "user:*:${UID}:${GID}::/home/user:/bin/bash" >>/etc/passwd; \
        [ ! -f /etc/shadow ] || { sed -i '/^user:/d' /etc/shadow; echo 'user:*:::::::' >>/etc/shadow; }; \
        mkdir -p /home/user; \
        chown -R "${UID}:${GID}" /home/user; \
    fi

USER ${UID}:${GID}
ENTRYPOINT []
CMD ["bash"]
