#!/bin/bash
# Installs what the test servers need. Run as root on Debian 12; running it again costs nothing.
set -euo pipefail
umask 022

# Outside the clone and outside /root, because the test users must be able to read it.
prefix=${GPUHOP_TEST_PREFIX:-/opt/gpuhop-test}
policy=/usr/sbin/policy-rc.d

debian_packages=(
    slurmctld slurmd slurmdbd slurm-client munge mariadb-server
    openssh-server openssh-client rsync git-lfs tcsh zsh fish
    docker.io containerd runc podman catatonit uidmap docker-registry containernetworking-plugins openssl
    busybox-static python3 python3-venv tini procps iproute2 curl chromium
)

# Keeps packages from starting their daemons, and puts the machine's own policy back at exit.
forbid_daemons() {
    if [ -e $policy ]; then
        mv $policy $policy.saved
        trap 'mv $policy.saved $policy' EXIT
    else
        trap 'rm -f $policy' EXIT
    fi
    printf '%s\n' '#!/bin/sh' 'exit 101' >$policy
    chmod 755 $policy
}

install_from_debian() {
    local package wanted=()
    for package in "$@"; do
        dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            wanted+=("$package")
    done
    [ ${#wanted[@]} -gt 0 ] || return 0
    forbid_daemons
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${wanted[@]}"
}

install_from_conda_forge() {
    local folder=$prefix/$1 specs=("${@:2}")
    [ ! -e "$folder/.complete" ] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "install.sh: micromamba must be on PATH to install ${specs[*]}" >&2
        exit 1
    fi
    rm -rf "$folder"
    micromamba create --quiet --yes --always-copy --prefix "$folder" --override-channels --channel conda-forge "${specs[@]}"
    chmod -R a+rX "$folder"
    touch "$folder/.complete"
}

# Unpacks Debian 13's Slurm and Environment Modules, with their libraries, and installs nothing.
unpack_from_debian_13() {
    local folder=$prefix/debian-13 state apt
    [ ! -e "$folder/.complete" ] || return 0
    rm -rf "$folder"
    state=$(mktemp -d)
    mkdir -p "$folder" "$state"/{sources,lists/partial,archives/partial,debs}
    touch "$state/status"
    sed '/^$/q' /etc/apt/sources.list.d/debian.sources | sed 's/^Suites:.*/Suites: trixie/' >"$state/sources/13.sources"
    apt=(-o Dir::Etc::sourcelist=/dev/null -o "Dir::Etc::sourceparts=$state/sources" -o "Dir::State=$state"
        -o "Dir::State::status=$state/status" -o "Dir::Cache=$state" -o APT::Sandbox::User=root)
    apt-get "${apt[@]}" update -qq
    (
        cd "$state/debs"
        # This machine's sshd refuses a newer OpenSSL, and Slurm needs none.
        apt-cache "${apt[@]}" depends --recurse --no-{recommends,suggests,conflicts,breaks,replaces,enhances} \
            slurmctld slurmd slurm-client environment-modules |
            grep -E '^(lib|zlib|slurm|tcl|environment-modules)' | grep -vE '^lib(ssl|pam|selinux|systemd)' |
            xargs apt-get "${apt[@]}" download -qq
        for package in *.deb; do dpkg-deb --extract "$package" "$folder"; done
    )
    for name in slurmctld slurmd slurmstepd; do ln -sf "$name-wlm" "$folder/usr/sbin/$name"; done
    rm -rf "$state"
    touch "$folder/.complete"
}

# Installing the package could upgrade the Python that is running the tests.
unpack_cpython_tests() {
    local folder=$prefix/cpython-tests
    [ ! -e "$folder/.complete" ] || return 0
    rm -rf "$folder"
    mkdir -p "$folder"
    apt-get update -qq
    (cd "$folder" && apt-get -o APT::Sandbox::User=root download -qq libpython3.11-testsuite)
    dpkg-deb --fsys-tarfile "$folder"/*.deb |
        tar --extract --directory "$folder" --strip-components 5 --wildcards '*/test/test_concurrent_futures.py'
    touch "$folder/.complete"
}

# For the Python of the test images, which is Debian's.
install_notebooks() {
    local folder=$prefix/notebooks
    [ ! -e "$folder/.complete" ] || return 0
    rm -rf "$folder"
    python3 -m pip install --quiet --target "$folder" --python-version 3.11 --only-binary :all: \
        --constraint "$(dirname "$0")/../../../constraints.txt" jupyterlab tensorboard
    sed -i '1s|.*|#!/usr/bin/env python3|' "$folder"/bin/{jupyter-lab,tensorboard}
    touch "$folder/.complete"
}

if [ "$(id -u)" != 0 ]; then
    echo "install.sh: run this as root" >&2
    exit 1
fi
install_from_debian "${debian_packages[@]}"
unpack_from_debian_13
unpack_cpython_tests
install_from_conda_forge apptainer apptainer
# Its packages are kept, since the tests make a channel of them.
CONDA_PKGS_DIRS=$prefix/conda-packages install_from_conda_forge conda conda python=3.12
install_from_conda_forge py36 python=3.6
install_from_conda_forge kubernetes kubernetes-{server,node,client}=1.34 etcd coredns
install_notebooks
