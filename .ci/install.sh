# What the scripts here install with. Source it from the repository's root.
tools="${PARTICLE_CI_TOOLS:-$PWD/target/ci-tools}"

install_debian() {
    local sudo
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo apt-get install -qqy --no-install-recommends "$@"
}

install_clang() {
    hash clang clang++ 2>/dev/null || install_debian clang
}

# The newest Rust that conda-forge has for both targets is older than `rust-version`. So cargo gets
# --ignore-rust-version, and the features that have become stable since are turned on.
use_cross_rust() {
    [ -d "$tools/rust" ] ||
        micromamba create -qy -p "$tools/rust" -c conda-forge rust=1.94 rust-std-aarch64-{apple-darwin,unknown-linux-gnu}=1.94
    export PATH="$tools/rust/bin:$PATH" CARGO_TARGET_DIR=target/cross
    export RUSTC_BOOTSTRAP=1 RUSTFLAGS='-Zcrate-attr=feature(atomic_try_update,cfg_select,if_let_guard,result_option_map_or_default)'
}
