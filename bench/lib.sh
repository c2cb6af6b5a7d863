# shellcheck shell=bash
# What every group's `run` starts from. Standard output is for results alone.

# shellcheck source=tests/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../tests/lib.sh"

# Peers get their best build: the cc crate keeps frame pointers beside debug information, and
# snmalloc keeps its assertions.
export CFLAGS="${CFLAGS:-} -fomit-frame-pointer" CXXFLAGS="${CXXFLAGS:-} -fomit-frame-pointer -DNDEBUG"

bench_target=${CARGO_TARGET_DIR:-$PWD/bench/target}

# run_group GROUP [ARGUMENT...]: builds the package bench-GROUP and, short of --build, runs it.
run_group() {
    local package=bench-$1
    shift
    cargo build --release --manifest-path bench/Cargo.toml --target-dir "$bench_target" -p "$package" >&2
    [[ " $* " == *" --build "* ]] || "$bench_target/release/$package" "$@"
}

# build_iceoryx2 FOLDER: builds that peer's worker, and puts it there.
build_iceoryx2() {
    local built=${CARGO_TARGET_DIR:-bench/shm/iceoryx2/target}
    env -u CFLAGS -u CXXFLAGS cargo build --release --manifest-path bench/shm/iceoryx2/Cargo.toml --target-dir "$built" >&2
    cp "$built/release/iceoryx2-peer" "$1/iceoryx2"
}
