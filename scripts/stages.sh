# stages.sh: what each stage of scripts/test needs and does. Sourced from the repository's root.
# shellcheck shell=bash disable=SC2034

# Longest first, so that the cores finish together.
STAGES=(pytest pytest-sanitizers tidy unit-sanitizers unit fuzz cuda portable python format shell)
declare -A NEEDS=(
    [pytest]='packages venv grpcurl kubernetes llama-cpp build-release'
    [pytest-sanitizers]='packages venv grpcurl build-sanitizers'
    [tidy]='packages build-release build-aarch64'
    [unit-sanitizers]='packages build-sanitizers'
    [unit]='packages build-release'
    [fuzz]='packages'
    [cuda]='packages venv cuda-tools build-release'
    [portable]='packages build-bare build-aarch64'
    [python]='packages venv'
    [format]='packages'
    [shell]='packages'
)

CORES=$(nproc)
SKIPPED=77
CLANG_VERSION=14 # Other versions lay code out differently and have other checks.

export PATH=$PWD/.venv/bin:$PWD/.tools/bin:$PWD/.tools-kubernetes/bin:$PATH
PATH+=:$PWD/.tools-cuda/nvidia/cu13/bin:$PWD/.tools-llama-cpp/bin
# A sanitizer's report must not pass for the exit status 1 that a test expects.
export ASAN_OPTIONS=exitcode=99 UBSAN_OPTIONS=exitcode=99:print_stacktrace=1

skip() {
    say "Skipped: $*"
    exit $SKIPPED
}

# Source files that match any of the patterns, committed or not.
sources() {
    git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
        [[ ! -f $file ]] || echo "$file"
    done
}

require_clang_tool() {
    has_command "$1-$CLANG_VERSION" && return
    [[ -z ${CI:-} ]] || die "$1-$CLANG_VERSION is missing; run CI on Debian 12 or Ubuntu 24.04"
    skip "this distribution has no $1-$CLANG_VERSION"
}

prepare_packages() {
    local packages=(check etcd-server git libsimde-dev openssl python3-venv qemu-user shellcheck)
    packages+=(bubblewrap iproute2 libseccomp2 systemd) # For tests/deploy.
    [[ $(uname -m) == aarch64 ]] || packages+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
    install_build_packages
    install_packages "${packages[@]}"
    install_if_offered "clang-format-$CLANG_VERSION"
    install_if_offered "clang-tidy-$CLANG_VERSION"
    if [[ ${SHOAL_TEST_FULL:-} == 1 ]]; then
        install_if_offered "clang-$CLANG_VERSION"
        install_if_offered "libclang-rt-$CLANG_VERSION-dev" # libFuzzer.
    fi
}

prepare_venv() {
    local requirements=tests/requirements.txt
    [[ ${SHOAL_TEST_FULL:-} != 1 ]] || requirements=tests/requirements-full.txt
    [[ -x .venv/bin/pip ]] || python3 -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check -r "$requirements"
}

has_nvcc() {
    has_command nvcc || [[ -x /usr/local/cuda/bin/nvcc ]]
}

# cuobjdump and nvdisasm, which a toolkit that was installed in parts may lack.
prepare_cuda_tools() {
    has_nvcc || return 0
    type cuobjdump nvdisasm &>/dev/null && return
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --upgrade \
        --target .tools-cuda -r tests/requirements-cuda.txt
}

prepare_grpcurl() {
    has_command grpcurl && return
    if has_command micromamba; then
        micromamba create --quiet --yes --prefix "$PWD/.tools" --channel conda-forge grpcurl
    else
        install_if_offered grpcurl
    fi
    has_command grpcurl || skip "no micromamba and no grpcurl package: tests that use grpcurl skip"
}

# helm, and for --full an API server to install the chart on.
prepare_kubernetes() {
    local packages=(kubernetes-helm) programs=(helm)
    if [[ ${SHOAL_TEST_FULL:-} == 1 ]]; then
        packages+=(kubernetes-client kubernetes-server)
        programs+=(kubectl kube-apiserver)
    fi
    type "${programs[@]}" &>/dev/null && return
    has_command micromamba || skip "no micromamba: tests that use ${programs[*]} skip"
    rm -rf .tools-kubernetes
    micromamba create --quiet --yes --prefix "$PWD/.tools-kubernetes" --channel conda-forge \
        "${packages[@]}"
}

# For --full: the programs that GGUF files and perplexities are compared with.
prepare_llama_cpp() {
    [[ ${SHOAL_TEST_FULL:-} == 1 ]] || return 0
    type llama-quantize llama-perplexity &>/dev/null && return
    has_command micromamba || skip "no micromamba: tests that use llama.cpp skip"
    rm -rf .tools-llama-cpp
    micromamba create --quiet --yes --prefix "$PWD/.tools-llama-cpp" --channel conda-forge \
        'llama.cpp=9222=cpu*'
}

build_preset() {
    cmake --preset "$1" >/dev/null
    cmake --build --preset "$1" --parallel "$CORES" | { grep -v '^\[[0-9]*/[0-9]*\]' || true; }
}

prepare_build_release() { build_preset release; }
prepare_build_sanitizers() { build_preset sanitizers; }
prepare_build_bare() { build_preset bare; }
prepare_build_aarch64() { build_preset aarch64; }

stage_format() {
    require_clang_tool clang-format
    sources '*.c' '*.h' '*.inc' '*.cu' '*.cuh' '*.cc' |
        xargs "clang-format-$CLANG_VERSION" --dry-run --Werror
}

# Lints the files named on standard input, as the build folder $1 compiles them.
tidy_files() {
    # Following paths is nine tenths of the work, so only --full follows them to the usual depth.
    local depth=(--extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=25000})
    [[ ${SHOAL_TEST_FULL:-} != 1 ]] || depth=()
    xargs -n 1 -P "$CORES" "clang-tidy-$CLANG_VERSION" --quiet -p "$1" "${depth[@]}" 2>&1 |
        { grep -Ev '^[0-9]+ warnings? generated\.$' || true; }
}

stage_tidy() {
    require_clang_tool clang-tidy
    local status=0 unbuilt=(':!*neon*' ':!tests/fuzz/entry.c')
    [[ -x build/nccl-probe ]] || unbuilt+=(':!tests/nccl')
    sources '*.c' "${unbuilt[@]}" | tidy_files build || status=1
    sources '*neon*.c' | tidy_files build-aarch64 || status=1
    return $status
}

stage_python() {
    ruff check .
    ruff format --check .
    # The types of the messages, which the Python compiles only as it starts.
    mkdir -p build/python-types
    python -m grpc_tools.protoc -Iproto --pyi_out=build/python-types proto/shoal/v1/*.proto
    mypy
}

stage_shell() {
    shellcheck --external-sources scripts/* .ci/run
}

run_unit_tests() {
    ctest --test-dir "$1" --parallel "$CORES" --output-on-failure --no-tests=error
}

stage_unit() { run_unit_tests build; }
# --full's extra seeds run in the release build alone: sanitizers make them too slow.
stage_unit_sanitizers() { (unset SHOAL_TEST_FULL && run_unit_tests build-sanitizers); }

stage_fuzz() {
    [[ ${SHOAL_TEST_FULL:-} == 1 ]] || skip "fuzzing runs only with --full"
    require_clang_tool clang
    scripts/fuzz 5
}

# Cluster tests spend most of their time waiting for leases and timeouts, so several share a core.
run_pytest() {
    pytest -q --durations=5 --numprocesses 3 --dist loadfile "$@"
}

stage_pytest() {
    SHOAL_BINARY=build/shoal run_pytest
}

stage_pytest_sanitizers() {
    # Sanitizers make these files' 32 streams take minutes. The release build always runs them.
    local slow=(--ignore=tests/cluster/test_faults_{etcd,network,processes}.py)
    [[ ${SHOAL_TEST_FULL:-} != 1 ]] || slow=()
    SHOAL_BINARY=build-sanitizers/shoal \
        run_pytest -p no:cacheprovider -m 'not full' "${slow[@]}" tests/cli tests/cluster
}

stage_cuda() {
    has_nvcc || skip "no nvcc, so this build has no GPU code"
    scripts/check-gpu-code build/shoal 80 89 90 100
    if [[ ! -x build/nccl-probe ]]; then
        [[ -z ${CI:-} ]] || die "there is nvcc but no NCCL to link against; install libnccl-dev"
        skip "the GPU code is right, but there is no NCCL to link against"
    fi
    build/nccl-probe
}

# The build with libc alone works, says that it has no CUDA, and gives the same bits on Arm.
stage_portable() {
    local native arm refusal
    refusal=$(build-bare/shoal selftest --device cuda:0 2>&1) && die "the bare build used a GPU"
    [[ $refusal == *'has no CUDA backend'* ]] || die "asked for a GPU, it said '$refusal'"
    build-bare/shoal selftest | tee build-bare/selftest.txt
    qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu build-aarch64/shoal selftest |
        tee build-aarch64/selftest.txt
    grep -q '^ok  *neon' build-aarch64/selftest.txt || die "the Arm self-test ran no NEON kernel"
    native=$(tail -n 1 build-bare/selftest.txt)
    arm=$(tail -n 1 build-aarch64/selftest.txt)
    [[ $native =~ ^digest(\ [0-9a-f]+){3}$ ]] || die "the self-test ended with '$native'"
    [[ $arm == "$native" ]] || die "Arm gives '$arm' where this machine gives '$native'"
}
