fn main() -> std::process::ExitCode {
    particle::main()
}
