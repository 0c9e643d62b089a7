#!/usr/bin/env bash
# Builds Plait into .venv, skipping each step whose inputs have not changed.
#
#   --dev    Adds what the tests, benchmarks and linters need. Later runs remember it.
#   --tools  The same, but stops once the library without torch can be built.
#   TORCH    The torch to install. By default one already in .venv is kept.
#   PYTHON   The interpreter of a new .venv.
#   MLIR_ROOT  Where MLIR 22 is, if neither the system nor the active conda environment has it.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly default_torch=torch==2.13.0
readonly build_tools=('scikit-build-core>=1.1' 'pybind11>=3.0' 'cmake>=3.24' ninja)
readonly paddle=paddlepaddle==3.3.1
nvidia_wheels=(nvidia-nccl-cu13==2.32.7 nvidia-cuda-{runtime==13.0.96,cccl==13.0.85,{crt,nvrtc}==13.0.88})
[[ $(PATH=$PATH:/usr/local/cuda/bin nvcc --version 2>&1) == *'release 13'* ]] ||
  nvidia_wheels+=(nvidia-{cuda-nvcc,nvvm}==13.0.88)
readonly model=HuggingFaceTB/SmolLM2-135M-Instruct
readonly stamps=.venv/stamps
readonly log=build/setup.log
readonly compiler=${CXX:-c++}

say() { printf '==> %s\n' "$*"; }
die() { printf '[setup] %s\n' "$*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

# --- System packages ---

# Each need's packages for apt, dnf and pacman.
declare -A packages=(
  [compiler]='g++ gcc-c++ gcc'
  [ccache]='ccache - ccache'
  [json]='nlohmann-json3-dev json-devel nlohmann-json'
  [xxhash]='libxxhash-dev xxhash-devel xxhash'
  [gtest]='libgtest-dev gtest-devel gtest'
  [sanitizers]='g++ libasan,libubsan,libtsan gcc'
  [ip]='iproute2 iproute iproute2'
  [nft]='nftables nftables nftables'
  [mpi]='libopenmpi-dev,openmpi-bin openmpi-devel openmpi'
  [opencl]='ocl-icd-opencl-dev,pocl-opencl-icd ocl-icd-devel,pocl opencl-headers,ocl-icd,pocl'
  [hip]='libamdhip64-dev,hipcc - -'
  [gloo]='libgloo-dev - -'
  [ucx]='libucx-dev ucx-devel openucx'
  [verbs]='libibverbs-dev rdma-core-devel rdma-core'
  [hwloc]='libhwloc-dev hwloc-devel hwloc'
  [mlir]='--no-install-recommends,libmlir-22-dev,mlir-22-tools,llvm-22-dev,llvm-22-tools - -'
  [python]='python3 python3 python'
)

install_system() {
  local column command name need names=() sudo=()
  if has apt-get; then column=1 command='apt-get update -qq && apt-get install -y -qq'
  elif has dnf; then column=2 command='dnf install -y'
  elif has pacman; then column=3 command='pacman -S --needed --noconfirm'
  else die "Install these with your package manager, then try again: $*."
  fi
  for need in "$@"; do
    name=$(cut -d' ' -f"$column" <<<"${packages[$need]}")
    [[ $name == - ]] || names+=("${name//,/ }")
  done
  command+=" ${names[*]}"
  if ((EUID != 0)); then
    sudo=(sudo -n)
    has sudo && sudo -n true 2>/dev/null ||
      die "System packages are missing. Run this, then try again:"$'\n'"  sudo sh -c '$command'"
  fi
  say "Installing ${names[*]}"
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive sh -c "$command" ||
    die "This failed; see above: $command"
}

has_header() {
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" | "$compiler" -E -x c++ - &>/dev/null
}

has_library() { "$compiler" -x c++ - -l"$1" -o /dev/null <<<'int main() {}' &>/dev/null; }
has_pocl() { [[ $(PATH=$PATH:/usr/sbin:/sbin ldconfig -p) == *libpocl* ]]; }
has_sanitizer() { "$compiler" -fsanitize="$1" -x c++ - -o /dev/null <<<'int main() {}' &>/dev/null; }

# Fedora keeps it off the PATH.
find_mpi() { PATH=$PATH:/usr/lib64/openmpi/bin command -v mpicc; }

# Looks where src/compiler/CMakeLists.txt does.
find_mlir() {
  local root
  for root in ${MLIR_ROOT:+"$MLIR_ROOT"} /usr/lib/llvm-22 /usr/lib{64,}/llvm22 ${CONDA_PREFIX:+"$CONDA_PREFIX"}; do
    if [[ -x $root/bin/mlir-tblgen && -e $root/include/mlir/IR/OpBase.td && -e $root/include/llvm/ADT ]] &&
      compgen -G "$root/lib*/libMLIR.so.22.1"; then
      return
    fi
  done
  return 1
}

apt_offers() {
  apt-cache show "$1" &>/dev/null && return
  { apt-get update -qq || sudo -n apt-get update -qq; } &>/dev/null || true
  apt-cache show "$1" &>/dev/null
}

# It takes a gigabyte, and only the fusion compiler needs it.
check_mlir() {
  local found
  found=$(find_mlir) || true
  [[ -z $found || ($found == /usr/lib/llvm-22/* && ! -x /usr/lib/llvm-22/bin/FileCheck) ]] || return 0
  if has apt-get && apt_offers libmlir-22-dev; then
    install_system mlir
  else
    say "Found no MLIR 22, so the compiler is not built and its tests will skip. Install conda-forge's" \
      "mlir=22, then activate that environment or name it in MLIR_ROOT."
  fi
}

find_python() {
  local candidate
  for candidate in "$@"; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      python=$candidate
      return
    fi
  done
  return 1
}

choose_python() {
  if [[ -e .venv/pyvenv.cfg ]]; then
    find_python .venv/bin/python || die "The Python in .venv is broken or older than 3.11. Delete .venv."
  elif [[ -n ${PYTHON:-} ]]; then
    find_python "$PYTHON" || die "PYTHON=$PYTHON is not Python 3.11 or newer."
  else
    has python3 || install_system python
    find_python python3 python3.{11..14} python ||
      die "Found no Python 3.11 or newer. Install one, then name it: make setup PYTHON=python3.12"
  fi
  release=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  packages[headers]="python$release-dev python$release-devel python"
  packages[venv]="python$release-venv python$release python"
}

check_system() {
  local missing=()
  has "$compiler" || missing+=(compiler)
  has_header nlohmann/json.hpp || missing+=(json)
  has_header xxhash.h || missing+=(xxhash)
  if [[ $dev == ON ]]; then
    has_header gtest/gtest.h || missing+=(gtest)
    { has_sanitizer address,undefined && has_sanitizer thread; } || missing+=(sanitizers)
    PATH=$PATH:/usr/sbin has ip || missing+=(ip)
    PATH=$PATH:/usr/sbin has nft || missing+=(nft)
    find_mpi >/dev/null || missing+=(mpi)
    { has_library OpenCL && has_pocl; } || missing+=(opencl)
    has_header ucp/api/ucp.h || missing+=(ucx)
    has_header infiniband/verbs.h || missing+=(verbs)
    has_header hwloc.h || missing+=(hwloc)
    if has apt-get; then # The others have no such packages.
      { has_header hip/hip_runtime_api.h && has hipcc; } || missing+=(hip)
      has_header gloo/allreduce.h || missing+=(gloo)
    fi
  fi
  [[ -e $("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    missing+=(headers)
  [[ -e .venv/pyvenv.cfg ]] || "$python" -c 'import ensurepip' 2>/dev/null || missing+=(venv)
  if ((${#missing[@]})); then
    has ccache || missing+=(ccache) # Optional, so never the only reason to install.
    install_system "${missing[@]}"
  fi
  printf '#if !defined(__clang__) && __GNUC__ < 12\n#error\n#endif\n' |
    "$compiler" -E -x c++ - &>/dev/null ||
    die "$compiler is older than g++ 12. Install a newer one, then name it: make setup CXX=g++-12"
}

# --- Python packages ---

pip_install() { .venv/bin/python -m pip install --disable-pip-version-check "$@"; }
installed() { find .venv/lib/*/site-packages -maxdepth 1 -name '*.dist-info' "$@" | sort; }

dependency_inputs() {
  echo "$dev ${TORCH:-} ${build_tools[*]}"
  cat requirements*.txt
  installed -not -name 'plait-*'
}

install_dependencies() {
  local lists=(-r requirements.txt) torch=${TORCH:-}
  [[ $dev == OFF ]] || lists+=(-r requirements-dev.txt)
  .venv/bin/python -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null ||
    torch=${torch:-$default_torch}
  if [[ -n $torch ]]; then
    say "Installing $torch"
    pip_install "$torch" | summarise_pip
  fi
  say "Installing the Python packages"
  pip_install "${build_tools[@]}" "${lists[@]}" | summarise_pip
}

summarise_pip() { sed -nuE '/^ *Downloading .* [MG]B\)/p; s/^(Installing collected packages).*/  \1/p'; }

header_inputs() { echo "${nvidia_wheels[*]}" .venv/nvidia/*; }

# For tests, into .venv/nvidia. They are not installed, since torch would then load their libraries.
fetch_headers() {
  say "Fetching NVIDIA's headers and compilers"
  rm -rf .venv/nvidia build/wheels
  .venv/bin/python -m pip download --disable-pip-version-check --no-deps --no-cache-dir \
    --dest build/wheels "${nvidia_wheels[@]}" | summarise_pip
  .venv/bin/python -c 'import re, sys, zipfile
wanted = re.compile(r"/(include|bin|libdevice)/|/libnvrtc(-builtins)?\.so").search
for wheel in map(zipfile.ZipFile, sys.argv[1:]):
    wheel.extractall(".venv", filter(wanted, wheel.namelist()))' build/wheels/*
  find .venv/nvidia -path '*/bin/*' -type f -exec chmod +x {} +
  rm -r build/wheels
}

paddle_inputs() { echo "$paddle" .venv/paddle/lib/*/site-packages/paddlepaddle-*; }

# For tests, in an environment without torch. The import compiles the few modules that are used.
install_paddle() {
  .venv/bin/python -m venv --clear --without-pip .venv/paddle
  .venv/bin/python -m pip --python .venv/paddle/bin/python install --disable-pip-version-check \
    --quiet --no-compile "$paddle" setuptools
  PYTHONDONTWRITEBYTECODE='' .venv/paddle/bin/python -W ignore -c 'import paddle'
}

model_inputs() {
  local files=("${HF_HUB_CACHE:-${HF_HOME:-$HOME/.cache/huggingface}/hub}/models--${model/\//--}"/snapshots/*/*)
  echo "${files[*]}"
  [[ ${files[*]} == */model.safetensors* ]] || date +%F-%H # A failed fetch is tried again each hour.
}

# The tests themselves stay offline.
fetch_model() {
  say "Fetching $model"
  timeout 600 .venv/bin/python -c 'import sys, huggingface_hub as hub
hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "model.safetensors"])' "$model" &>/dev/null ||
    say "Could not fetch $model, so the test that needs it will skip."
}

# --- Plait itself ---

# Python files are used where they lie, so only their names matter.
source_inputs() {
  local folders=(cmake include src)
  [[ ! -d integrations ]] || folders+=(integrations)
  [[ $dev == OFF ]] || folders+=(tests benchmarks examples)
  find CMakeLists.txt pyproject.toml requirements.txt "${folders[@]}" -type f -not -name '*.pyc' \
    -not -regex '\(tests\|benchmarks\|examples\)/.*\.\(py\|yaml\)' -print0 | sort -z | xargs -0 sha256sum
  find python -name '*.py' | sort
}

build_inputs() {
  local header
  echo "$dev $PWD $mpi $sources"
  for header in CL/cl.h gloo/allreduce.h hwloc.h infiniband/verbs.h ucp/api/ucp.h; do
    ! has_header $header || echo $header # Each adds a plugin.
  done
  ! has_library OpenCL || echo OpenCL
  find_mlir || true
  header_inputs
  installed \( -name 'torch-*' -o -name 'plait-*' -o -name 'pybind11-*' \) -printf '%p %T@\n'
  ls .venv/build/build.ninja 2>&1 || true
}

# A compiler that has read torch's headers can take 2 GiB.
count_jobs() {
  awk -v cores="$(nproc)" '/^MemAvailable/ { jobs = int($2 / 2097152) }
    END { print (jobs < 1 ? 1 : jobs < cores ? jobs : cores) }' /proc/meminfo
}

build() {
  say "Building Plait. The first build takes a few minutes; $log has the details."
  mkdir -p build
  if ! PATH=$PWD/.venv/bin:$PATH${mpi:+:${mpi%/*}} \
    CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(count_jobs)} \
    pip_install -v --no-build-isolation --no-deps --config-settings "cmake.define.PLAIT_TESTS=$dev" -e . 2>&1 |
    tee "$log" | sed -nuE 's#^ *(\[[0-9]+/[0-9]+\] (Building|Linking)) .*[ /]([^ /]+)$#  \1 \3#p'; then
    grep -m 8 -E -A 6 'error:|CMake Error|undefined reference' "$log" >&2 || tail -n 30 "$log" >&2
    die "The build failed. All of its output is in $log."
  fi
  local folders=(build/cp"${release/./}"-*)
  ln -sfn "../${folders[0]}" .venv/build
}

# Runs the second function unless the first prints what it printed after the last success.
when_changed() {
  [[ -e $stamps/$2 && $("$1" | sha256sum) == "$(<"$stamps/$2")" ]] && return
  rm -f "$stamps/$2"
  "$2"
  "$1" | sha256sum >"$stamps/$2"
}

[[ $(uname) == Linux ]] || die "Plait runs on Linux, not $(uname)."
dev=OFF
[[ ${1:-} != --dev && ${1:-} != --tools && ! -e $stamps/dev ]] || dev=ON
choose_python
check_system
if [[ ! -e .venv/pyvenv.cfg ]]; then
  say "Creating .venv with Python $release"
  "$python" -m venv .venv
fi
mkdir -p "$stamps"
[[ $dev == OFF ]] || touch "$stamps/dev"
.venv/bin/python -c 'import pip' 2>/dev/null || .venv/bin/python -m ensurepip >/dev/null
if [[ ${1:-} == --tools ]]; then
  pip_install "${build_tools[@]}" | summarise_pip
  exit
fi
[[ $dev == OFF ]] || check_mlir
when_changed dependency_inputs install_dependencies
[[ $dev == OFF ]] || when_changed header_inputs fetch_headers
[[ $dev == OFF ]] || when_changed model_inputs fetch_model
[[ $dev == OFF ]] || when_changed paddle_inputs install_paddle & # Only tests and linters need it.
paddle_job=$!
mpi=$(find_mpi) || true
sources=$(source_inputs) # Read before the build, so that an edit made during it is not missed.
when_changed build_inputs build
if ! wait "$paddle_job"; then
  [[ $(uname -m) != x86_64 || $release != 3.1[123] ]] || die "Could not install $paddle; see above."
  say "Could not install $paddle on this platform, so its tests and its plugin's lint will skip."
fi
