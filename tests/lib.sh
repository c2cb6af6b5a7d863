# shellcheck shell=bash
# What every suite starts from: strict mode, the root folder, and ways to install and run things.
# Helpers write only to standard error, apart from their results.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cache=${XDG_CACHE_HOME:-$HOME/.cache}/pinpool
target=${CARGO_TARGET_DIR:-$PWD/target}
PATH=$PATH:$cache/bin:/usr/sbin:/sbin

# With the default ones, these are all the features but rdma-sys, which has a suite of its own.
all_features=hwloc,ibverbs,cuda,allocator-api2,bytes,compio,global-allocator,serde,log,asan,testing,cli
all_features=pinpool/${all_features//,/,pinpool/}

# Arguments for cargo that select the crates which are published.
# shellcheck disable=SC2034
published=(--workspace --exclude={pinpool-{docs,models,sweep,test-support},queue-pair})

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# skip REASON: ends a suite that cannot run here. In CI that is a failure.
skip() {
    [[ -z ${CI:-} ]] || die "a suite may not be skipped in CI: $*"
    echo "${0##*/}: skipped: $*" >&2
    exit 77
}

# as_root COMMAND...
as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo -- "$@"
    else
        die "this needs root, and there is no sudo: $*"
    fi
}

# need_apt PACKAGE...: installs those that are missing on Debian, and names them all elsewhere.
need_apt() {
    if ! command -v apt-get >/dev/null; then
        echo "${0##*/} needs your system's equivalents of these Debian packages: $*" >&2
        return
    fi
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf ' ${db:Status-Status}' "$package" 2>/dev/null) == *" installed"* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "installing ${missing[*]}" >&2
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    mkdir -p "$cache"
    # Suites run side by side, and apt does not wait for all of its locks.
    {
        flock 7
        as_root "${apt[@]}" update || echo "could not update the package lists; trying the old ones"
        as_root "${apt[@]}" install -y --no-install-recommends "${missing[@]}" 7>&-
    } 7>"$cache/apt.lock" >&2
}

# features_but NAME...: prints the other features in the root manifest, as an argument for cargo.
features_but() {
    sed -n '/^\[features\]/,/^\[dep/s|^\([a-z0-9-]*\) = .*|pinpool/\1|p' Cargo.toml |
        grep -vxF "$(printf 'pinpool/%s\n' "$@")" | paste -sd,
}

# need_backends: the C libraries behind $all_features.
need_backends() {
    need_apt pkg-config libibverbs1 libhwloc-dev
}

# need_guest: what tests/guest/in-vm runs on.
need_guest() {
    need_apt qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers
}

# need_cargo_tool CRATE: builds the program of that name into the cache, unless it is on PATH.
need_cargo_tool() {
    command -v "$1" >/dev/null ||
        env -u CARGO_TARGET_DIR -u RUSTFLAGS cargo install --quiet --locked --debug --root "$cache" "$1" >&2
}

# conda_prefix NAME SPEC...: installs conda-forge packages in the cache, once, and prints where.
# It fails, saying why, where there is no conda client. Options such as --no-deps pass through.
conda_prefix() {
    local name=$1 client prefix
    shift
    prefix=$cache/conda/$name-$(cksum <<<"$*" | cut -d' ' -f1)
    mkdir -p "$cache/conda"
    {
        flock 7
        if [[ ! -e $prefix/.complete ]]; then
            client=$(type -P micromamba mamba conda | head -n 1) || :
            [[ $client ]] || { echo "conda-forge's $* needs micromamba, mamba or conda" >&2; return 1; }
            rm -rf "$prefix"
            "$client" create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >&2 || return 1
            touch "$prefix/.complete"
        fi
    } 7>"$prefix.lock"
    echo "$prefix"
}

# with_rust_src COMMAND...: runs it with a stable toolchain that takes -Zbuild-std and other -Z flags.
with_rust_src() {
    local sysroot version source copy library=lib/rustlib/src/rust/library
    sysroot=$(rustc --print sysroot)
    version=$(rustc --version | cut -d' ' -f2)
    copy=$cache/rust-$version
    if [[ ! -d $sysroot/$library && ! -d $copy ]] && ! timeout 120 rustup component add rust-src >&2; then
        # The toolchain's own folder may not be ours to change, so the source goes into a copy.
        source=$(conda_prefix rust-src --no-deps "rust-src=$version") ||
            die "install the source of Rust $version's standard library (rust-src)"
        local new
        new=$(mktemp -d "$copy.XXXXXX")
        mkdir -p "$new/bin" "$new/lib/rustlib"
        cp -a "$sysroot"/bin/{cargo,rustc,rustdoc}* "$new/bin"
        cp -a "$sysroot"/lib/{librustc_driver,libLLVM}* "$new/lib"
        cp -a "$sysroot"/lib/rustlib/*-* "$new/lib/rustlib"
        cp -aL "$source/lib/rustlib/src" "$new/lib/rustlib"
        mv -T "$new" "$copy" 2>/dev/null || rm -rf "$new"
    fi
    [[ -d $sysroot/$library ]] || sysroot=$copy
    PATH=$sysroot/bin:$PATH RUSTC_BOOTSTRAP=1 "$@"
}

host_triple() {
    rustc -vV | sed -n 's/^host: //p'
}

# must_test COMMAND...: runs a test command, and fails if its filter matched no test.
must_test() {
    local log status=0
    log=$(mktemp)
    "$@" | tee "$log" || status=$?
    ((status)) || grep -Eq 'test result: .* [1-9][0-9]* passed' "$log" || { echo "no test ran: $*" >&2; status=1; }
    rm -f "$log"
    return "$status"
}

# run_tests [ARGUMENT...]: `cargo test` on the one build that suites share.
run_tests() {
    need_backends
    must_test cargo test --workspace --features "$all_features" --no-fail-fast "$@"
}

# unless_all COMMAND...: leaves out of a full run what the lint, host, loom, fuzz or guest suite runs anyway.
unless_all() {
    [[ -n ${EVERY_SUITE:-} ]] || "$@"
}

# run_loom [FILTER]: the loom tests whose names contain FILTER.
run_loom() {
    RUSTFLAGS="--cfg loom" must_test cargo test --target-dir "$target/loom" --lib --no-fail-fast \
        --config profile.dev.package.loom.opt-level=2 --config profile.dev.package.generator.opt-level=2 \
        -p pinpool-core -p pinpool-posix -- "${1:-loom}"
}

# run_fuzz TARGET: fuzzes for FUZZ_SECONDS (3), under AddressSanitizer if FUZZ_ASAN is set.
run_fuzz() {
    need_apt g++
    need_cargo_tool cargo-fuzz
    local sanitizer=none features=()
    [[ -z ${FUZZ_ASAN:-} ]] || { sanitizer=address; features=(--features asan); }
    RUSTC_BOOTSTRAP=${FUZZ_ASAN:+1} cargo fuzz run --sanitizer "$sanitizer" "${features[@]}" \
        --target "$(host_triple)" --target-dir "$target/fuzz-$sanitizer" --codegen-units 16 "$1" -- \
        -max_total_time="${FUZZ_SECONDS:-3}" -timeout=60 -len_control=0 -verbosity=0 -print_final_stats=1 2>&1 |
        sed -u '/ # Uses: /d; /^###### /d'
}
