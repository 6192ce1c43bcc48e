fn main() -> std::process::ExitCode {
    gpudeploy::agent_main()
}
