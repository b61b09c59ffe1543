fn main() -> std::process::ExitCode {
    kpush::main()
}
