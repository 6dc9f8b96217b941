fn main() -> std::process::ExitCode {
    matryoshka::main()
}
