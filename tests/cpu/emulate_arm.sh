#!/usr/bin/env bash
# Fills FOLDER with an arm64 Python and the wheels that the kernels need, for qemu-aarch64. Needs Debian 12.
#     bash tests/cpu/emulate_arm.sh FOLDER && export TRITWISE_TEST_ARM=FOLDER
set -euo pipefail
root=$(realpath -m "$1")
[ -e "$root/ready" ] && exit
mkdir -p "$root/lists/partial" "$root/debs"
cd "$root/debs"
apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
    -oDir::State::Lists="$root/lists" -oDir::Cache="$root/lists")
"${apt[@]}" update
"${apt[@]}" download python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libc6 libgcc-s1 libstdc++6 \
    zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1 libsqlite3-0
for package in *.deb; do dpkg -x "$package" "$root"; done
python -m pip install -q --target "$root/site" --only-binary=:all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    numba 'ml_dtypes!=0.7.0' filelock platformdirs psutil huggingface_hub safetensors scipy
touch "$root/ready"
