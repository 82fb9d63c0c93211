fn main() -> std::process::ExitCode {
    tenuo_agent::cli::main()
}
