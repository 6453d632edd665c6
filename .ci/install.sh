# What the scripts here install with. Source it from the repository's root.
tools="${PARTICLE_CI_TOOLS:-$PWD/target/ci-tools}"

install_debian() {
    local sudo
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo apt-get install -qqy --no-install-recommends "$@"
}

# The newest that conda-forge has for these targets. It is older than `rust-version`, hence --ignore-rust-version.
install_cross_rust() {
    [ -d "$tools/rust" ] ||
        micromamba create -qy -p "$tools/rust" -c conda-forge rust=1.96 rust-std-aarch64-{apple-darwin,unknown-linux-gnu}=1.96
}
