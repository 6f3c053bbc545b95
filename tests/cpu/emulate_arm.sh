#!/usr/bin/env bash
# Fills FOLDER with an arm64 Python and the wheels that the kernels need, for qemu-aarch64.
# Needs Debian 12 and micromamba.
#     bash tests/cpu/emulate_arm.sh FOLDER && export TRITWISE_TEST_ARM=FOLDER
set -euo pipefail
root=$(realpath -m "$1")
[ -e "$root/ready" ] && exit
mkdir -p "$root/lists/partial" "$root/debs"
apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
    -oDir::State::Lists="$root/lists" -oDir::Cache="$root/lists")
"${apt[@]}" update
(cd "$root/debs" && "${apt[@]}" download libc6)
dpkg -x "$root"/debs/libc6_*.deb "$root"
version=$(python3 -c 'import sysconfig; print(sysconfig.get_python_version())')
CONDA_OVERRIDE_GLIBC=2.36 micromamba create -qy -p "$root/python" -c conda-forge --platform linux-aarch64 \
    --no-pyc "python=$version" libstdcxx
python3 -m pip install -q --target "$root/site" --only-binary=:all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    numba ml_dtypes filelock platformdirs psutil huggingface_hub safetensors scipy
touch "$root/ready"
