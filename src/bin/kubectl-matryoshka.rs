//! The same command line, under the name by which kubectl finds a plugin.

fn main() -> std::process::ExitCode {
    matryoshka::main()
}
